import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import can_be_cold, run_python

HERE = Path(__file__).parent


@pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD")
def test_the_reader_under_injected_faults(tmp_path):
    library = tmp_path / "faults.so"
    compiler = os.environ.get("CXX", "c++")
    build = [compiler, "-std=c++17", "-shared", "-fPIC", HERE / "faults.cpp", "-o", library, "-ldl"]
    subprocess.run(build, check=True)
    printed = run_python(
        """
        import signal, sys, pytest, weight_loader
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        sys.exit(pytest.main(["-q", "--capture=sys", "-p", "no:cacheprovider", sys.argv[1]]))
        """,
        HERE / "under_faults.py",
        LD_PRELOAD=f"{os.environ.get('LD_PRELOAD', '')} {library}",
    )
    assert "passed" in printed and ("skipped" not in printed or not can_be_cold(library))
