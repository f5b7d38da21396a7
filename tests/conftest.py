import os

import pytest
import torch

from tests.sources.s3_server import s3_endpoint, s3_options  # noqa: F401
from tests.support import SHARED

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

try:
    from hypothesis import HealthCheck, settings
except ImportError:
    pass
else:
    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")

ALL_DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)]


@pytest.fixture(params=ALL_DEVICES)
def device(request):
    """Runs a test on the CPU, and on a GPU or its double where there is one."""
    return torch.device(request.param)


@pytest.fixture(scope="session")
def samples():
    """Files that other people's software wrote. They are not part of the repository."""
    if not (SHARED / "samples").is_dir():
        pytest.skip("../shared/samples is absent")
    return SHARED / "samples"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs CUDA; `make test-cuda` runs it on the double")
    if item.get_closest_marker("hub") and os.environ.get("HF_HUB_OFFLINE") == "1":
        pytest.skip("needs the Hugging Face hub, and HF_HUB_OFFLINE is set")
