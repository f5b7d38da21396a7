"""Where an engine's own loading code put each stored tensor, and what it then did with it."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ..box import Box
from .strided import Strided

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


@dataclass(slots=True)
class _Storage:
    """Its writes, in clusters whose ranges of bytes are disjoint and sorted."""

    memory: StorageWeakRef  # while it is held, no other storage gets the same key
    starts: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    clusters: list[list[Write]] = field(default_factory=list)

    def near(self, span: Strided, itemsize: int) -> tuple[slice, int, int]:
        start, end = span.offset * itemsize, span.end * itemsize
        return slice(bisect_right(self.ends, start), bisect_left(self.starts, end)), start, end

    def meeting(self, near: slice, span: Strided, itemsize: int) -> list[Write]:
        own = span.in_bytes(itemsize)
        writes = (write for cluster in self.clusters[near] for write in cluster)
        return [w for w in writes if own.may_overlap(w.span.in_bytes(w.dtype.itemsize))]


class Recording:
    """It keeps none of the model's memory alive."""

    def __init__(self, offered: Collection[str] = ()) -> None:
        self.offered = offered  # the stored names that the engine could take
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
        near, start, end = storage.near(write.span, write.dtype.itemsize)
        earlier, cluster = [], [write]
        if near.start < near.stop:
            earlier = storage.meeting(near, write.span, write.dtype.itemsize)
            start, end = min(start, storage.starts[near][0]), max(end, storage.ends[near][-1])
            cluster = [*(other for own in storage.clusters[near] for other in own), write]
        storage.starts[near], storage.ends[near], storage.clusters[near] = [start], [end], [cluster]
        self.writes.append(write)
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
        return storage.meeting(storage.near(span, view.itemsize)[0], span, view.itemsize)
