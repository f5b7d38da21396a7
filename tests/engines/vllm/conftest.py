import os
from importlib.util import find_spec

import pytest

from tests.engines.vllm.serving import ENVIRONMENT
from tests.support import ON_DOUBLE

if find_spec("vllm") is None:
    collect_ignore = [
        "test_llm.py",
        "test_official_updates.py",
        "test_parallel.py",
        "test_parameters.py",
        "test_reloaded_swaps.py",
        "test_server.py",
        "test_updates.py",
        "test_routes.py",
    ]
else:
    os.environ.update(ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ["OMP_NUM_THREADS"] = "1"  # several engines share the cores, and OpenMP spins
    if ON_DOUBLE:
        os.environ.update(HF_HUB_OFFLINE="1", FLASHINFER_NO_DOWNLOAD="1")
    else:
        os.environ.pop("TRITON_INTERPRET", None)
    os.environ.pop("WEIGHT_LOADER_ADAPTERS", None)
    os.environ.pop("WEIGHT_LOADER_CHECKPOINTS", None)


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """A file for the ranks to meet in."""
    return tmp_path_factory.mktemp("ranks") / "store"
