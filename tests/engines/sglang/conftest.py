import os
from importlib.util import find_spec

from tests.engines.sglang.serving import ENVIRONMENT

if find_spec("sglang") is None:
    collect_ignore_glob = ["test_*.py"]
else:
    os.environ.update(ENVIRONMENT)
    os.environ["OMP_NUM_THREADS"] = "1"  # several servers share the cores, and OpenMP spins
    for name in ("TRITON_INTERPRET", "WEIGHT_LOADER_ADAPTERS", "WEIGHT_LOADER_CHECKPOINTS"):
        os.environ.pop(name, None)
