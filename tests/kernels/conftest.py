import os

import pytest


@pytest.fixture
def place(device):
    """Where Triton runs: on the CPU that is its plain interpreter."""
    pytest.importorskip("triton")
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("Triton is compiling for a GPU in this process")
    return device
