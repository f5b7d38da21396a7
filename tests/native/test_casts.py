import warnings

import pytest
import torch

import weight_loader as wl
from tests.floats import hard_values
from tests.support import FLOATS, assert_same, misalign, randn, write_file


@pytest.fixture(scope="module")
def hard(tmp_path_factory):
    tensors = {str(dtype): hard_values(dtype) for dtype in FLOATS}
    tensors |= {f"{dtype}.{n}": randn(n, dtype=dtype) for dtype in FLOATS for n in range(1, 35)}
    return tensors, misalign(write_file(tmp_path_factory.mktemp("hard") / "m.safetensors", tensors))


@pytest.mark.filterwarnings("ignore::weight_loader.CastOverflowWarning")
@pytest.mark.parametrize("io", ["buffered", "direct"])
@pytest.mark.parametrize("target", FLOATS, ids=str)
def test_casts_give_torchs_bits(hard, simd, target, io):
    tensors, path = hard
    expected = {name: tensor.to(target) for name, tensor in tensors.items()}
    assert_same(wl.load(path, dtype=target, io=io), expected, any_nan=True)


@pytest.mark.filterwarnings("ignore::weight_loader.CastOverflowWarning")
def test_subnormals_survive_a_caller_that_flushes_them(hard, simd):
    tensors, path = hard
    expected = {name: tensor.to(torch.float32) for name, tensor in tensors.items()}
    torch.set_flush_denormal(True)
    try:
        loaded = wl.load(path, dtype=torch.float32)
    finally:
        torch.set_flush_denormal(False)
    assert_same(loaded, expected, any_nan=True)


@pytest.mark.parametrize("target", FLOATS, ids=str)
def test_overflow_warns_exactly_where_torch_turns_finite_to_infinite(tmp_path, simd, target):
    values = [65519, 65520, -7e4, 3.396e38, 3.3962e38, 1e39, -1e300, float("inf"), float("nan")]
    tensors = {}
    for dtype in FLOATS:
        for value in values:
            for at in (0, 36):  # in a whole vector, and in the tail
                tensor = torch.ones(37, dtype=torch.float64)
                tensor[at] = value
                tensors[f"{dtype}/{value}/{at}"] = tensor.to(dtype)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", wl.CastOverflowWarning)
        wl.load(write_file(tmp_path / "m.safetensors", tensors), dtype=target)
    expected = [name for name, t in tensors.items() if (t.isfinite() & t.to(target).isinf()).any()]
    assert sorted(str(warning.message).split("'")[1] for warning in caught) == sorted(expected)
    assert bool(expected) == (target != torch.float64)
