import pytest

import weight_loader as wl
from tests.support import layers, write_shards


@pytest.fixture
def checkpoint(tmp_path):
    """`layers(12)`, in two shards."""
    return wl.open(write_shards(tmp_path / "model", layers(12)))
