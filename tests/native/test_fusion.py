from dataclasses import replace

import pytest
import torch

import weight_loader as wl
from tests.floats import assert_fused, exactly_fused, low_rank
from tests.support import FLOATS, assert_same, misalign, randn, write_file
from weight_loader.box import Box
from weight_loader.catalog import in_memory
from weight_loader.delta import Delta
from weight_loader.execute import Executor
from weight_loader.plan.moves import make_move
from weight_loader.plan.options import parse_options


def fuse(info, delta, move=None, **options):
    moves = [make_move("w", info, delta=delta, **move or {})]
    return Executor().load(moves, parse_options(None, options))["w"]


@pytest.mark.parametrize("source", FLOATS, ids=str)
@pytest.mark.parametrize("target", FLOATS, ids=str)
def test_fusion_rounds_once(simd, source, target):
    weight, delta = randn(131, 333, dtype=source), low_rank((131, 333), 16)
    assert_fused(
        fuse(in_memory("w", weight), delta, {"dtype": target}), *exactly_fused(weight, delta)
    )


@pytest.mark.parametrize(
    ("shape", "rank", "experts"),
    [((1, 1), 1, False), ((37,), 1, False), ((9, 3, 5, 5), 3, False), ((3, 6, 70), 130, True)],
)
def test_fusion_takes_any_shape_and_rank(simd, shape, rank, experts):
    weight, delta = randn(*shape, dtype=torch.bfloat16), low_rank(shape, rank, experts)
    assert_fused(fuse(in_memory("w", weight), delta), *exactly_fused(weight, delta))


@pytest.mark.parametrize("axis", [0, 1])
def test_dora_scales_rows_or_columns(simd, axis):
    weight = randn(70, 300, dtype=torch.bfloat16)
    delta = replace(
        low_rank((70, 300), 8), magnitude=randn(weight.shape[axis]), magnitude_axis=axis
    )
    assert_fused(fuse(in_memory("w", weight), delta), *exactly_fused(weight, delta))


def test_bits_do_not_depend_on_how_the_tensor_was_read(tmp_path, simd):
    weight, delta = randn(403, 1001), low_rank((403, 1001), 16)
    info = wl.open(misalign(write_file(tmp_path / "m.safetensors", {"w": weight})))["w"]
    whole = fuse(in_memory("w", weight), delta)
    assert_fused(whole, *exactly_fused(weight, delta))
    for io in ("buffered", "direct"):
        assert_same(fuse(info, delta, io=io), whole)
        assert_same(fuse(info, delta, io=io, staging_bytes=1 << 18), whole)
        part = Box.at((5, 100), (395, 511))
        assert_same(fuse(info, delta, {"part": part}, io=io), whole[part])
    assert_same(fuse(in_memory("w", weight), delta, {"into": weight}), whole)


def test_a_delta_that_overflows_warns(simd):
    delta = Delta.of(torch.full((2, 1), 300.0), torch.full((1, 2), 300.0))
    with pytest.warns(wl.CastOverflowWarning, match="'w'"):
        fuse(in_memory("w", torch.ones(2, 2, dtype=torch.float16)), delta)
