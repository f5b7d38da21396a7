"""A job is one tensor to deliver: from where, which part, in which dtype, and to where."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from .._core import make_records
from ..box import Box, Shape
from ..catalog import TensorInfo, Unloadable, in_memory
from ..delta import Delta
from ..devices import HOST
from ..dtypes import CASTABLE, dtype_name
from ..errors import AdapterError, CheckpointError, MismatchError, quote
from .options import Options
from .selection import part_for


@dataclass(frozen=True, slots=True, eq=False)
class Job:
    name: str  # of the result
    info: TensorInfo
    part: Box | None
    delta: Delta | None  # of the whole tensor, not of the part
    shape: Shape
    dtype: torch.dtype
    nbytes: int  # of the result
    device: torch.device
    into: torch.Tensor | None  # a view to fill; None asks for a new tensor

    @property
    def needs_norm(self) -> bool:
        """Whether it is under a DoRA, whose norm takes the whole weight."""
        return self.delta is not None and self.delta.magnitude is not None

    @property
    def stored_bytes(self) -> int:
        return self.nbytes // self.dtype.itemsize * stored_dtype(self.info).itemsize


def stored_dtype(info: TensorInfo) -> torch.dtype:
    if isinstance(info._layout, Unloadable):
        raise CheckpointError(info._layout.reason)
    if info.dtype is None:
        raise CheckpointError(
            f"{quote(info.name)} in {info.file} is a 6-bit float, which torch has no dtype for. "
            "Leave it out with names= or prefix=."
        )
    return info.dtype


def make_job(
    name: str,
    info: TensorInfo,
    *,
    part: Box | None = None,
    delta: Delta | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device = HOST,
    into: torch.Tensor | None = None,
) -> Job:
    """`into` decides the dtype and the device, where it is given. No dtype means as stored."""
    if into is not None:
        dtype, device = into.dtype, into.device
    dtype = dtype or stored_dtype(info)
    if delta is not None and delta.base is not None:
        info = in_memory(info.name, delta.base)
    shape = info.shape if part is None else part.shape
    if into is not None and into.shape != shape:
        raise MismatchError(
            f"{quote(info.name)} in {info.file} has shape {list(shape)}, but its destination has "
            f"{list(into.shape)}."
        )
    stored = stored_dtype(info)
    if dtype is not stored and torch.float4_e2m1fn_x2 in (dtype, stored):
        raise MismatchError(
            f"{quote(info.name)} in {info.file} cannot be cast from {dtype_name(stored)} to "
            f"{dtype_name(dtype)}: torch does not convert 4-bit floats."
        )
    if delta is not None and delta.up is not None and not CASTABLE.keys() >= {stored, dtype}:
        raise AdapterError(
            f"An adapter cannot be fused into {quote(info.name)}, which is quantised "
            f"({dtype_name(dtype if stored in CASTABLE else stored)}). Use the unquantised model."
        )
    nbytes = math.prod(shape) * dtype.itemsize
    return Job(name, info, part, delta, shape, dtype, nbytes, device, into)


def new_tensor_jobs(
    infos: Sequence[TensorInfo],
    names: list[str],
    options: Options,
    deltas: Mapping[str, Delta] | None = None,
) -> list[Job]:
    """Jobs that deliver new tensors. `deltas` goes by checkpoint name."""
    device = options.device or HOST
    if deltas or options.slices is not None or callable(options.dtype):
        return [
            make_job(
                name,
                info,
                part=part_for(info, options),
                delta=deltas.get(info.name) if deltas else None,
                dtype=options.dtype_for(info, stored_dtype(info)),
                device=device,
            )
            for name, info in zip(names, infos, strict=True)
        ]

    # The same for whole tensors, a column at a time: with 30,000 of them, this is the hot path.
    dtypes = [info.dtype or stored_dtype(info) for info in infos]
    sizes = [info.nbytes for info in infos]
    if options.dtype is not None:
        stored, dtypes = dtypes, list(map(options.dtype_for, infos, dtypes))
        columns = zip(sizes, stored, dtypes, strict=True)
        sizes = [size // old.itemsize * new.itemsize for size, old, new in columns]
    nothing = [None] * len(infos)
    return make_records(
        Job,
        {
            "name": names,
            "info": list(infos),
            "part": nothing,
            "delta": nothing,
            "shape": [info.shape for info in infos],
            "dtype": dtypes,
            "nbytes": sizes,
            "device": [device] * len(infos),
            "into": nothing,
        },
    )
