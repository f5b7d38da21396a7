"""The CPU: reader threads cast and fuse straight into tensors on huge pages."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from .._core import NativeAllocator, map_capsules
from ..bits import row_major_strides
from ..box import Shape
from ..delta import Delta
from ..devices import HOST
from ..dtypes import DTYPES
from ..errors import DeviceError
from ..plan.load_plan import LoadPlan
from ..plan.reads import Integers
from ..sources import LocalFile
from .reader import FUSION, Batch, Reader
from .work import Pending, Work

_DLPACK = {dtype.torch: dtype.dlpack for dtype in DTYPES if dtype.dlpack}
# The public torch.from_dlpack ends in this call, and takes twice as long to get there.
_from_dlpack: Callable[[object], torch.Tensor] = torch._C._from_dlpack

# Small loads, such as one layer after another, go on filling the same huge pages. Alone, each
# would end in ordinary pages, which cost far more to fault in. Streams use it too, as it maps a
# little at a time.
_SMALL_LOAD_BYTES = 64 << 20
_SHARED = NativeAllocator(0, 0)


class Allocator:
    """Tensors on huge pages. Each has a storage of its own, though neighbours may share a page."""

    def __init__(self, expected_bytes: int = 0, expected_tensors: int = 0) -> None:
        is_small = expected_bytes < _SMALL_LOAD_BYTES
        self._native = _SHARED if is_small else NativeAllocator(expected_bytes, expected_tensors)

    def allocate(
        self, shapes: list[Shape], dtypes: list[torch.dtype]
    ) -> tuple[list[torch.Tensor], Integers]:
        try:
            capsules, addresses = self._native.allocate(*_describe(shapes, dtypes))
        except MemoryError:
            raise DeviceError(
                "The system refused memory for the tensors. Raise the process's limit (ulimit -v), "
                "or load a part at a time with prefix= or stream()."
            ) from None
        return _to_tensors(capsules, shapes, dtypes), addresses


@dataclass(frozen=True)
class _Reading:
    work: Work
    batches: list[Batch]
    overflowed: list[int]  # the backend's

    @property
    def bytes_done(self) -> int:
        return sum(batch.bytes_done for batch in self.batches)

    def wait(self, seconds: float) -> bool:
        if not all(batch.wait(seconds) for batch in self.batches):
            return False
        self.overflowed.extend(self.work.first + n for b in self.batches for n in b.overflowed())
        if self.work.last_step:
            self.work.last_step()
        return True


class CpuBackend(Allocator):
    place = HOST

    def __init__(self, place: torch.device, reader: Reader, plan: LoadPlan) -> None:
        is_kept = not (plan.streaming or plan.moves.views) and place == HOST
        size = sum(window.nbytes for window in plan.windows[place]) if is_kept else 0
        super().__init__(size, len(plan.moves))
        self._reader = reader
        self._overflowed: list[int] = []

    def start(self, work: Work) -> Pending:
        fusions = np.zeros(len(work.targets) if work.deltas else 0, FUSION)
        for number, delta in work.deltas.items():
            fusions[number] = fusion_of(delta)
        batches = [self._reader.submit(reads, fusions) for reads in work.reads if len(reads.reads)]
        return _Reading(work, batches, self._overflowed)

    def overflowed(self) -> list[int]:
        found, self._overflowed[:] = self._overflowed[:], []
        return found

    def close(self) -> None:
        self._reader.close()


def map_tensors(
    file: LocalFile, offsets: list[int], shapes: list[Shape], dtypes: list[torch.dtype]
) -> list[torch.Tensor]:
    """Tensors over a private mapping of the file, which lives as long as any of them."""
    with file.descriptor() as descriptor:
        capsules = map_capsules(descriptor, file.size, offsets, *_describe(shapes, dtypes))
    return _to_tensors(capsules, shapes, dtypes)


def _describe(shapes: list[Shape], dtypes: list[torch.dtype]) -> tuple[list[Shape], list[int]]:
    """Shapes and types for DLPack. A dtype that it may not know travels as bytes."""
    if _DLPACK.keys() >= set(dtypes):
        return shapes, [_DLPACK[dtype] for dtype in dtypes]
    described = [
        shape if dtype in _DLPACK else (math.prod(shape) * dtype.itemsize,)
        for shape, dtype in zip(shapes, dtypes, strict=True)
    ]
    return described, [_DLPACK.get(dtype, _DLPACK[torch.uint8]) for dtype in dtypes]


def _to_tensors(
    capsules: list[object], shapes: list[Shape], dtypes: list[torch.dtype]
) -> list[torch.Tensor]:
    tensors = list(map(_from_dlpack, capsules))
    if _DLPACK.keys() >= set(dtypes):
        return tensors
    return [
        tensor if dtype in _DLPACK else reinterpret(tensor, dtype, shape)
        for tensor, shape, dtype in zip(tensors, shapes, dtypes, strict=True)
    ]


def reinterpret(data: torch.Tensor, dtype: torch.dtype, shape: Shape) -> torch.Tensor:
    """A tensor over the same storage. Unlike a view, it can be empty or have no dimension."""
    tensor = torch.empty(0, dtype=dtype, device=HOST)
    return tensor.set_(data.untyped_storage(), 0, shape, row_major_strides(shape))


def fusion_of(delta: Delta) -> tuple[int, ...]:
    assert delta.up is not None and delta.down is not None
    factors = delta.up, delta.down, delta.row_scale, delta.column_scale
    addresses = (0 if factor is None else factor.data_ptr() for factor in factors)
    return (*addresses, *delta.down.shape[-2:], delta.up.shape[-2])
