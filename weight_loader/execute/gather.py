"""Puts together the values of a move that no span of a file holds as they are wanted."""

from dataclasses import dataclass

import torch

from ..bits import is_dense
from ..box import Box
from ..catalog import TensorInfo
from ..delta import Delta
from ..devices import HOST
from ..plan.load_plan import has_kernel
from ..plan.moves import Move, stored_dtype
from ..plan.reads import chunks_of, spans_of
from .cpu import reinterpret


@dataclass(frozen=True)
class Gathered:
    values: torch.Tensor  # dense, on the host or the destination's GPU, in a dtype with a kernel
    delta: Delta | None  # with DoRA turned into a scale
    overflowed: bool


def gather(move: Move, fetched: list[torch.Tensor], place: torch.device) -> Gathered:
    """`fetched` has the bytes of each span that the plan lists for the move."""
    delta, overflowed = move.delta, False
    if delta is not None and move.needs_norm:
        whole = arrange(move.info, None, fetched)
        values, delta = whole if move.part is None else whole[move.part], delta.normalised(whole)
    else:
        values = arrange(move.info, move.part, fetched)
    if not has_kernel(values.dtype, move.dtype):
        stored, values = values, values.to(move.dtype)
        overflowed = lost_range(stored, values)
    if values.device != place:
        values = values.to(HOST)
    if not is_dense(values):
        values = values.resolve_conj().resolve_neg().contiguous()
    return Gathered(values, delta, overflowed)


def arrange(info: TensorInfo, part: Box | None, fetched: list[torch.Tensor]) -> torch.Tensor:
    """The stored values of a part, perhaps as a strided view."""
    dtype, shape = stored_dtype(info), info.shape if part is None else part.shape
    if callable(info._layout):
        whole = info._layout()
        assert (whole.dtype, whole.shape) == (info.dtype, info.shape), "a format's decoder is wrong"
        return whole if part is None else whole[part]
    chunks = chunks_of(info, part)
    pairs = zip(fetched, chunks, strict=True)
    if spans_of(info, part) is None:
        views = [data.view(dtype).as_strided(c.box.shape, c.strides) for data, c in pairs]
    else:
        views = [reinterpret(data, dtype, chunk.box.shape) for data, chunk in pairs]
    if len(views) == 1:
        return views[0]
    whole = torch.empty(shape, dtype=dtype, device=HOST)
    for view, chunk in zip(views, chunks, strict=True):
        whole[chunk.box] = view
    return whole


def lost_range(stored: torch.Tensor, result: torch.Tensor) -> bool:
    if stored.is_complex() or result.is_complex() or result.dtype is torch.bool:
        return False
    if not result.is_floating_point():
        bounds, whole = torch.iinfo(result.dtype), stored.double().trunc()
        return not bool(((whole >= float(bounds.min)) & (whole <= float(bounds.max))).all())
    # Not by the result alone: some 8-bit floats have no infinity, and are clipped instead.
    limits, values = torch.finfo(result.dtype), stored.float()
    lost = ~result.float().isfinite() | (values.abs() > limits.max * (1 + limits.eps / 2))
    return bool((values.isfinite() & lost).any())
