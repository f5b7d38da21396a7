"""For any layout, selection, slice, dtype and io mode, the result equals the reference."""

import random

import pytest
import torch
from safetensors.torch import load_file

import weight_loader as wl
from tests.support import FLOATS, assert_same, misalign, random_bits, write_shards

STORED = [*FLOATS, torch.int64, torch.uint8, torch.bool, torch.float8_e4m3fn, torch.complex64]
LENGTHS = [0, 1, 1, 2, 3, 7, 16, 33, 64]


def random_tensor(rng):
    shape = rng.choices(LENGTHS, k=rng.randint(0, 3))
    if rng.random() < 0.15:
        shape = rng.choice([[3, 40_001], [300, 257], [2, 5, 9000]])
    dtype = rng.choice(STORED)
    return random_bits(shape, dtype, rng.getrandbits(30))


def random_slices(rng, shape):
    def one(length):
        ends = sorted(rng.randint(0, length) for _ in range(2))
        return rng.choice(
            [slice(None), slice(*ends), slice(*ends), slice(-3, None), slice(ends[0], None, 2)]
        )

    return tuple(map(one, shape[: rng.randint(0, len(shape))])) if rng.random() < 0.5 else None


def as_pytorch_views(rng, tensors, path):
    def view(tensor):
        order = rng.sample(range(tensor.dim()), tensor.dim())
        stored = torch.cat([tensor, tensor], -1) if tensor.dim() and tensor.itemsize > 1 else tensor
        stored = (
            stored.permute(order).contiguous().permute([order.index(a) for a in range(len(order))])
        )
        return stored[..., stored.shape[-1] - tensor.shape[-1] :] if tensor.dim() else stored

    torch.save({name: view(tensor) for name, tensor in tensors.items()}, path)
    return path, torch.load(path, weights_only=True)


@pytest.mark.filterwarnings("ignore::weight_loader.CastOverflowWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", range(60))
def test_any_load_equals_the_reference(tmp_path, device, seed):
    rng = random.Random(seed)
    tensors = {f"g{rng.randrange(3)}.t{n}": random_tensor(rng) for n in range(rng.randint(3, 14))}
    if seed % 3 == 0:
        source, stored = as_pytorch_views(rng, tensors, tmp_path / "model.pt")
    else:
        source, stored = write_shards(tmp_path, tensors, rng.randint(1, 3)), {}
        for shard in sorted(tmp_path.glob("*.safetensors")):
            stored |= load_file(misalign(shard) if rng.random() < 0.5 else shard)

    prefixes = sorted({name[:2] for name in rng.sample(list(tensors), 3)})
    slices = {name: random_slices(rng, tensor.shape) for name, tensor in tensors.items()}
    dtype = rng.choice([None, *FLOATS])
    expected = {
        name: tensor[slices[name] or ...].to(
            dtype if dtype and tensor.dtype in FLOATS else tensor.dtype
        )
        for name, tensor in stored.items()
        if name[:2] in prefixes
    }
    options = {
        "prefix": prefixes,
        "slices": slices,
        "io": rng.choice(["auto", "direct", "buffered", "mmap"]),
        "threads": rng.choice([None, 1, 3]),
        "staging_bytes": rng.choice([None, 1, 1 << 19, 1 << 22]),
    }
    checkpoint = wl.open(source)
    assert_same(checkpoint.load(device=device, dtype=dtype, **options), expected, any_nan=True)
    assert_same(
        dict(checkpoint.stream(device=device, dtype=dtype, **options)), expected, any_nan=True
    )
    model = {
        name: torch.empty(t.shape[::-1], dtype=t.dtype, device=device).permute(
            *range(t.dim())[::-1]
        )
        if t.dim() > 1 and rng.random() < 0.5
        else torch.empty(t.shape, dtype=t.dtype, device=device)
        for name, t in expected.items()
    }
    checkpoint.load_into(model, **options)
    assert_same(model, expected, any_nan=True)
    output_bytes = checkpoint.plan(dtype=dtype, **options).output_bytes
    assert output_bytes == sum(tensor.nbytes for tensor in expected.values())
