"""Where an engine's own loading code put each stored tensor, and what it then did with it."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ..box import Box
from ..catalog import TensorInfo
from .held import Held
from .pieces import CopiedBox, Home, merged
from .strided import Strided, reach

# Equal for views of one storage. Meta tensors have no address, but do have this.
storage_key: Callable[[torch.Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]


@dataclass(slots=True, eq=False)
class Write:
    storage: int
    span: Strided  # for a box, with its axes in the stored order
    dtype: torch.dtype
    name: str | None = None  # None if the values are not those of a stored tensor
    box: Box | None = None  # None for all of it
    spoiled_by: str | None = None  # an operation that changed it, or made something from it
    is_kept: bool = False  # no copy: the engine, or just a variable, holds the tensor itself

    def piece(self, home: Home, origin: int = 0) -> CopiedBox[Home]:
        """`origin`: where `home` starts in the storage."""
        box = Box.whole(self.span.shape) if self.box is None else self.box
        span = self.span._replace(offset=self.span.offset - origin)
        return CopiedBox(home, box.offsets, tuple(axis.step for axis in box), span)


@dataclass(slots=True)
class _Storage:
    """Its writes, in clusters whose ranges of bytes are disjoint and sorted."""

    memory: StorageWeakRef  # while it is held, no other storage gets the same key
    starts: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    clusters: list[list[Write]] = field(default_factory=list)

    def near(self, span: Strided, itemsize: int) -> slice:
        start, end = span.offset * itemsize, span.end * itemsize
        return slice(bisect_right(self.ends, start), bisect_left(self.starts, end))

    def meeting(self, near: slice, span: Strided, itemsize: int) -> list[Write]:
        own = span.in_bytes(itemsize)
        writes = (write for cluster in self.clusters[near] for write in cluster)
        return [w for w in writes if own.may_overlap(w.span.in_bytes(w.dtype.itemsize))]


class Recording:
    """It keeps none of the model's memory alive."""

    def __init__(self, offered: Mapping[str, TensorInfo]) -> None:
        self.offered = offered  # all that the engine could take, by stored name
        self.writes: list[Write] = []
        self.transformed: dict[str, str] = {}  # stored names, and what was computed from each
        self._storages: dict[int, _Storage] = {}

    def __contains__(self, storage: int) -> bool:
        return storage in self._storages

    def add(self, write: Write, view: torch.Tensor) -> list[Write]:
        """Gives the earlier writes that this one may overwrite."""
        if (storage := self._storages.get(write.storage)) is None:
            storage = _Storage(StorageWeakRef(view.untyped_storage()))
            self._storages[write.storage] = storage
        self.writes.append(write)
        (offset, shape, strides), itemsize = write.span, write.dtype.itemsize
        start, end = offset * itemsize, (offset + reach(shape, strides)) * itemsize
        starts, first = storage.starts, bisect_right(storage.ends, start)
        if first == len(starts) or end <= starts[first]:
            starts.insert(first, start)
            storage.ends.insert(first, end)
            storage.clusters.insert(first, [write])
            return []
        near = storage.near(write.span, itemsize)
        earlier = storage.meeting(near, write.span, itemsize)
        start, end = min(start, storage.starts[near][0]), max(end, storage.ends[near][-1])
        cluster = [*(other for own in storage.clusters[near] for other in own), write]
        storage.starts[near], storage.ends[near], storage.clusters[near] = [start], [end], [cluster]
        for other in earlier:  # the same place under two names is a tie
            if write.name is None or (other.span, other.dtype) != (write.span, write.dtype):
                other.spoiled_by = other.spoiled_by or "a second write"
        return earlier

    def within(self, storage: int) -> list[Write]:
        found = self._storages.get(storage)
        return [write for cluster in found.clusters for write in cluster] if found else []

    def touching(self, view: torch.Tensor) -> list[Write]:
        if (storage := self._storages.get(storage_key(view))) is None or not view.numel():
            return []
        span = Strided.of(view)
        return storage.meeting(storage.near(span, view.itemsize), span, view.itemsize)

    def read(self) -> Held:
        """A view of each box, under its tensor's name. Further boxes get "[1]" and so on."""
        obstacles = {n: f"transformed as it loads, by {by}" for n, by in self.transformed.items()}
        memory = {
            key: torch.UntypedStorage._new_with_weak_ptr(storage.memory.cdata)
            for key, storage in self._storages.items()
        }
        pieces = defaultdict(list)
        for write in self.writes:
            if write.name is None or (write.is_kept and memory[write.storage] is None):
                continue
            if write.spoiled_by:
                cause = f"changed or copied after it is loaded, by {write.spoiled_by}"
                obstacles.setdefault(write.name, cause)
            elif memory[write.storage] is None:
                obstacles.setdefault(write.name, "no longer in the memory that it was loaded into")
            pieces[write.name].append(write.piece((write.storage, write.dtype)))

        tensors, boxes = {}, {}
        with torch.inference_mode(False):
            for name, info in self.offered.items():
                if name in obstacles:  # it has no place, but must not pass for another rank's
                    tensors[name] = torch.empty((), dtype=info.dtype).expand(info.shape)
                    continue
                for number, piece in enumerate(merged(pieces.get(name, ()))):
                    storage, dtype = memory[piece.home[0]], piece.home[1]
                    view = torch.empty(0, dtype=dtype, device=storage.device)
                    key = f"{name}[{number}]" if number else name
                    tensors[key], boxes[key] = view.set_(storage, *piece.span), (info, piece.part)
        return Held(tensors, {}, True, boxes=boxes, obstacles=obstacles)
