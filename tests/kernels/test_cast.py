import numpy as np
import pytest
import torch

from tests.floats import hard_values
from tests.support import FLOATS, assert_same, bits, random_bits
from weight_loader.dtypes import CASTABLE
from weight_loader.kernels import cast
from weight_loader.plan.reads import SEGMENT

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in the interpreter

PAIRS = [(source, target) for source in FLOATS for target in FLOATS if source != target]


def with_triton(sources, dtype, place, skew=0):
    """Casts several tensors in one go, from `skew` bytes past an aligned address."""
    staged = [torch.cat([torch.zeros(skew, dtype=torch.uint8), bits(s)]).to(place) for s in sources]
    targets = [torch.full((len(s) + 1,), 7, dtype=dtype, device=place) for s in sources]
    segments = np.zeros(len(sources), SEGMENT)
    segments["tensor"], segments["target"] = range(len(sources)), [t.data_ptr() for t in targets]
    segments["source_type"] = CASTABLE.get(sources[0].dtype, 0)
    segments["target_type"] = CASTABLE.get(dtype, 0)
    addresses = np.array([tensor.data_ptr() + skew for tensor in staged])
    sizes = np.array([source.nbytes for source in sources])
    table, launches = cast.make_tables(segments, addresses, sizes, np.zeros_like(sizes))[0]
    flags = torch.zeros(len(sources), dtype=torch.int32, device=place)
    cast.launch(torch.from_numpy(table).to(place), launches, flags)
    assert [target[-1].item() for target in targets] == [7] * len(sources)
    return [target[:-1] for target in targets], flags.tolist()


def with_torch(sources, dtype, place, skew=0):
    targets = [torch.empty(len(source), dtype=dtype, device=place) for source in sources]
    flags = torch.zeros(len(sources), dtype=torch.int32, device=place)
    for source, target, flag in zip(sources, targets, flags, strict=True):
        cast.reference(source.to(place), target, flag)
    return targets, flags.tolist()


@pytest.mark.parametrize(("run", "skew"), [(with_triton, 0), (with_triton, 3), (with_torch, 0)])
@pytest.mark.parametrize(("source", "target"), PAIRS, ids=str)
def test_casts_give_torchs_bits_and_flag_overflow(place, run, skew, source, target, monkeypatch):
    if place.type == "cpu":
        monkeypatch.setattr(cast, "BLOCK", 1 << 16)  # the interpreter pays by the block
    harmless = torch.tensor([1.5, float("inf"), float("nan"), -65280], dtype=source)
    sources = [harmless, hard_values(source)]
    results, flags = run(sources, target, place, skew)
    for result, stored, flag in zip(results, sources, flags, strict=True):
        assert_same(result, stored.to(target), any_nan=True)
        assert flag == (stored.isfinite() & stored.to(target).isinf()).any()


@pytest.mark.parametrize("skew", [0, 1])
def test_bytes_are_copied_as_they_are(place, skew):
    sizes = [1, 16, cast.BLOCK, cast.BLOCK + 1, 3 * cast.BLOCK - 16, 17 * cast.BLOCK + 16]
    sources = [random_bits((size,), torch.uint8, size) for size in sizes]
    for result, source in zip(
        with_triton(sources, torch.uint8, place, skew)[0], sources, strict=True
    ):
        assert_same(result, source)
