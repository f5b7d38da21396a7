"""Many views that interleave in one storage, such as a matrix's columns.

Each spans nearly all of the storage, so reading them one by one would take quadratic time. Instead
the storage is read once, and held until each view has been taken from it.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import torch

from ..bits import as_words, row_major_strides
from ..catalog import Decoder, TensorInfo
from .regions import Region, View, as_view, covered_by, read_data

# Up to this many times the storage's size, or these bytes, may be read only to be skipped.
_MOST_REREADS, _FREE_BYTES = 8, 16 << 20


@dataclass(eq=False)
class _SharedStorage:
    region: Region
    count: int  # of its views
    held: dict["_SharedStorage", torch.Tensor]  # at most one storage of a file
    taken: int = 0

    def take(self, span: Region, view: View, strides: tuple[int, ...]) -> torch.Tensor:
        """Threads that race only repeat a read."""
        if (data := self.held.get(self)) is None:
            self.held.clear()
            self.taken = 0
            self.held[self] = data = read_data(self.region)
        self.taken += 1
        if self.taken >= self.count:
            self.held.clear()
        start = span.offset - self.region.offset
        values = as_view(data[start : start + span.size], view, strides)
        return as_words(values).clone(memory_format=torch.contiguous_format).view(view.dtype)


def share_reads(located: Iterable[tuple[TensorInfo, Region, View]]) -> dict[str, TensorInfo]:
    """Takes tensors with their storages, and describes anew those that should share a read."""
    by_storage = defaultdict(list)
    for info, storage, view in located:
        if (
            info.nbytes
            and info._layout is not None
            and view.strides != row_major_strides(view.shape)
        ):
            by_storage[storage].append((info, view, *covered_by(info.name, storage, view)))
    shared, held = {}, dict[_SharedStorage, torch.Tensor]()
    for storage, views in by_storage.items():
        skipped = sum(span.size - info.nbytes for info, _, span, _ in views)
        if skipped > max(_MOST_REREADS * storage.size, _FREE_BYTES):
            one = _SharedStorage(storage, len(views), held)
            for info, view, span, strides in views:
                decoder = Decoder(partial(one.take, span, view, strides), storage.stored_bytes, one)
                shared[info.name] = replace(info, _layout=decoder)
    return shared
