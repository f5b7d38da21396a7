from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from tests.floats import assert_fused, exactly_fused, hard_values, low_rank
from tests.support import FLOATS, assert_same, randn
from weight_loader.kernels import fuse

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # numpy's, in the interpreter
    pytest.mark.parametrize("run", [fuse.launch, fuse.reference], ids=["triton", "torch"]),
]


def fused(run, place, weight, delta, dtype=None, cuts=()):
    source = weight.to(place, copy=True).view(-1)
    target = source if dtype is None else torch.empty(len(source), dtype=dtype, device=place)
    flag, uploaded = torch.zeros((), dtype=torch.int32, device=place), fuse.upload(delta, place)
    for start, end in pairwise([0, *cuts, len(source)]):
        for piece in fuse.pieces(source[start:end], target[start:end], start, uploaded):
            run(piece, flag)
    return target.view(weight.shape), flag.item()


@pytest.mark.parametrize("source", FLOATS, ids=str)
@pytest.mark.parametrize("target", FLOATS, ids=str)
def test_fusion_rounds_once(run, place, source, target):
    weight, delta = randn(70, 144, dtype=source), low_rank((70, 144), 16)
    result, overflowed = fused(run, place, weight, delta, target)
    assert_fused(result, *exactly_fused(weight, delta))
    assert not overflowed


@pytest.mark.parametrize(
    ("shape", "rank", "experts"),
    [((37,), 1, False), ((9, 3, 5, 5), 3, False), ((3, 6, 70), 40, True), ((130, 257), 17, False)],
)
def test_fusion_in_place_takes_any_shape_rank_and_cuts(run, place, shape, rank, experts):
    weight, delta = randn(*shape, dtype=torch.bfloat16), low_rank(shape, rank, experts)
    whole, _ = fused(run, place, weight, delta)
    assert_fused(whole, *exactly_fused(weight, delta))
    assert_same(fused(run, place, weight, delta, cuts=(5, 6, weight.numel() * 2 // 3))[0], whole)


@pytest.mark.parametrize("scale", [{"row_scale": randn(70)}, {"column_scale": randn(150)}])
def test_scales_apply_before_rounding(run, place, scale):
    weight, delta = randn(70, 150, dtype=torch.float16), replace(low_rank((70, 150), 4), **scale)
    assert_fused(fused(run, place, weight, delta, cuts=(999,))[0], *exactly_fused(weight, delta))


@pytest.mark.parametrize("source", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("target", [torch.float16, torch.bfloat16], ids=str)
def test_all_16_bit_inputs_give_torchs_bits(run, place, source, target):
    weight = hard_values(source).view(512, 128)
    delta = low_rank((512, 128), 1)  # at rank 1 there is no order of summing to disagree on
    delta.up[::2] = 0
    expected = (weight.float() + (delta.up * delta.down + 0.0)).to(target)
    result, overflowed = fused(run, place, weight, delta, target)
    assert_same(result, expected, any_nan=True)
    assert overflowed == (weight.isfinite() & expected.isinf()).any()
