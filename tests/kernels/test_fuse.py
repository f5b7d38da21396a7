from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from tests.floats import assert_fused, exactly_fused, hard_values, low_rank
from tests.support import FLOATS, assert_same, randn
from weight_loader.delta import Delta
from weight_loader.dtypes import CASTABLE
from weight_loader.execute.factors import Uploads
from weight_loader.kernels import fuse
from weight_loader.plan.reads import SEGMENT


def with_triton(runs, deltas, flags):
    """Each run is the number of its delta, its source, its target and its first element."""
    segments = np.zeros(len(runs), SEGMENT)
    for segment, (number, source, target, first) in zip(segments, runs, strict=True):
        segment["tensor"], segment["position"] = number, first * source.itemsize
        segment["source_type"], segment["target_type"] = (
            CASTABLE[t.dtype] for t in (source, target)
        )
        segment["target"] = target.data_ptr()
    sources, sizes = np.array([(source.data_ptr(), source.nbytes) for _, source, *_ in runs]).T
    table = fuse.make_table(segments, sources, sizes, np.zeros_like(sizes), deltas)
    words = torch.from_numpy(table.words()).to(flags.device)
    fuse.launch(words, table.ranges[0], table.strength, flags)


def with_torch(runs, deltas, flags):
    for number, *run in runs:
        fuse.reference(*run, deltas[number], flags[number])


pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # numpy's, in the interpreter
    pytest.mark.parametrize("run", [with_triton, with_torch]),
]


def fuse_all(run, place, weights, deltas, dtype=None, cuts=()):
    runs, targets = [], []
    for number, weight in enumerate(weights):
        source = weight.to(place, copy=True).view(-1)
        target = source if dtype is None else torch.empty(len(source), dtype=dtype, device=place)
        runs += [
            (number, source[a:b], target[a:b], a) for a, b in pairwise([0, *cuts, len(source)])
        ]
        targets.append(target.view(weight.shape))
    flags = torch.zeros(len(weights), dtype=torch.int32, device=place)
    uploaded = {n: Uploads().delta(delta, place, keep=False) for n, delta in enumerate(deltas)}
    run(runs, uploaded, flags)
    return targets, flags.tolist()


def fused(run, place, weight, delta, dtype=None, cuts=()):
    [target], [flag] = fuse_all(run, place, [weight], [delta], dtype, cuts)
    return target, flag


def at(strength, *deltas):
    return Delta(tuple((replace(d.terms[0][0], scale=1.7), strength) for d in deltas))


@pytest.mark.parametrize("saved", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rank", [1, 7, 16, 17, 64, 255, 256])
def test_factors_keep_their_dtype_at_any_rank(run, place, saved, rank):
    weight, delta = randn(40, 72, dtype=torch.bfloat16), low_rank((40, 72), rank, dtype=saved)
    assert Uploads().delta(delta, place, keep=False).terms[0][0].dtype is saved
    assert_fused(fused(run, place, weight, delta)[0], *exactly_fused(weight, delta))


def test_one_table_takes_weights_of_any_shapes_mixes_and_strengths(run, place):
    shapes = [(70, 16), (3, 200), (33, 40), (8, 8)]
    weights = [randn(*shape, dtype=torch.bfloat16) for shape in shapes]
    a, b, c, d = (low_rank(shape, 5, dtype=torch.bfloat16) for shape in shapes)
    mix = Delta(at(0.3, c).terms + at(-2, low_rank(shapes[2], 20, seed=9)).terms)
    deltas = [at(0.3, a), at(1.1, b), mix, at(0.3, d, low_rank(shapes[3], 3, seed=5))]
    together, flags = fuse_all(run, place, weights, deltas)
    for result, weight, delta in zip(together, weights, deltas, strict=True):
        assert_fused(result, *exactly_fused(weight, delta))
        # Alone, its strength is the kernel's argument, and not in the table.
        assert_same(fused(run, place, weight, delta)[0], result)
    assert not any(flags)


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
    # At rank 1 there is no order of summing to disagree on.
    delta = low_rank((512, 128), 1, dtype=torch.bfloat16)
    delta.up[::2] = 0
    expected = (weight.float() + (delta.up * delta.down + 0.0)).to(target)
    result, overflowed = fused(run, place, weight, delta, target)
    assert_same(result, expected, any_nan=True)
    assert overflowed == (weight.isfinite() & expected.isinf()).any()
