"""The values on which casts go wrong, and the exact answers for fusion."""

import torch

from tests.support import randn, random_bits
from weight_loader.delta import Delta


def hard_values(dtype):
    """All 65,536 of a 16-bit type. Of a wider one: seeded bits, every tie, and their neighbours."""
    every = torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16)
    if dtype.itemsize == 2:
        return every.view(dtype)
    parts = [random_bits((20_001,), dtype), randn(5000, dtype=dtype)]
    for narrow in (torch.float16, torch.bfloat16):
        ties = (every[:-1].view(narrow).double() + every[1:].view(narrow).double()) / 2
        ties = ties.to(dtype)
        # In f64, a neighbour rounds to the tie in f32 and then to even: torch rounds twice.
        parts += [ties, *(ties.nextafter(ties * scale) for scale in (0, 2))]
    edges = [
        65519.99,
        65520,
        3.3961e38,
        3.39617753e38,
        3.4028235e38,
        3.5e38,
        1e300,
        1e-40,
        7e-46,
        1e-320,
    ]
    parts.append(
        torch.tensor([*edges, float("inf"), float("nan"), 0], dtype=torch.float64).to(dtype)
    )
    return torch.cat([*parts, -parts[-1]])


def low_rank(shape, rank, experts=False, seed=0, dtype=torch.float32):
    """`dtype` is the one that its factors were saved in."""
    lead = shape[:2] if experts else shape[:1] if len(shape) > 1 else (1,)
    columns = torch.Size(shape).numel() // torch.Size(lead).numel()
    up, down = (
        randn(*lead, rank, seed=seed + 1) / 8,
        randn(*lead[:-1], rank, columns, seed=seed + 2),
    )
    return Delta.of(up.to(dtype).float(), down.to(dtype).float())


def exactly_fused(weight, delta):
    """The answer in f64, and how far fp32's own error may move it where terms cancel."""
    up, down = delta.up.double(), delta.down.double()
    total = weight.double().reshape((up @ down).shape) + up @ down
    slack = (weight.double().abs().reshape(total.shape) + up.abs() @ down.abs()) * 2**-21
    scale = torch.ones(())
    if delta.magnitude is not None:
        norm = total.norm(dim=1 - delta.magnitude_axis, keepdim=True)
        scale = delta.magnitude.double().view(norm.shape) / norm
    if delta.row_scale is not None:
        scale = delta.row_scale.double()[:, None]
    if delta.column_scale is not None:
        scale = delta.column_scale.double()
    return (total * scale).reshape(weight.shape), (slack * scale.abs()).reshape(weight.shape)


def assert_fused(actual, exact, slack):
    actual = actual.cpu()
    limits = torch.finfo(torch.float32 if actual.dtype == torch.float64 else actual.dtype)
    last_place = limits.eps * 2 ** exact.abs().clamp(min=limits.tiny).log2().floor()
    assert actual.shape == exact.shape
    assert ((actual.double() - exact).abs() <= last_place + slack).all()
    if actual.itemsize == 2:
        misses = (actual != exact.to(actual.dtype)).sum().item()
        assert misses <= max(1, actual.numel() // 1000)
