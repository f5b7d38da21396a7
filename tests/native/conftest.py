import os

import pytest

from weight_loader import _core

# A sanitizer run that picked up the plain build would pass without checking anything.
if "WEIGHT_LOADER_SANITIZE" in os.environ:
    assert "san/weight_loader/" in _core.__file__


@pytest.fixture(params=_core.simd_levels())
def simd(request):
    _core.use_simd_level(request.param)
    yield request.param
    _core.use_simd_level(_core.simd_levels()[0])
