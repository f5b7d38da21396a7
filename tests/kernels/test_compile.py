import pytest

from tests.support import run_python


def test_kernels_compile_once_for_sm_80_and_sm_90_with_16_byte_accesses(tmp_path):
    pytest.importorskip("triton")
    printed = run_python(
        "import tests.kernels.compile_for_gpus",
        TRITON_INTERPRET="0",
        TRITON_CACHE_DIR=str(tmp_path),
    )
    assert printed.splitlines() == ["compiled for 80", "compiled for 90"]
