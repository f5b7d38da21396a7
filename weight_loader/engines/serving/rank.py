"""One rank's adapters and base, and the LoraSwappers on views of its own shards."""

import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any
from weakref import WeakSet

from torch import nn

from ...checkpoint import Checkpoint, adapter_base_of, quantisation_of, stored_of
from ...errors import AdapterError, quote
from ...live import LoraSwapper
from ...live.pristine import Keep
from ...lora import Adapter, open_adapter
from ...lora.adapter import bytes_of
from ...lora.base import Base
from ...lora.binding import Bound, bind
from ...lora.mixing import combine
from ...plan.options import LoadOptions
from ...recoding import with_refusal
from .placement import Placement, Views
from .protocol import MIXED, Mix, NotSwappable

ATTRIBUTE = "_weight_loader_rank"  # of the model


@dataclass(frozen=True)
class Opened:
    name: str
    strength: float
    adapter: Adapter


def opened(mix: Mix) -> list[Opened]:
    return [Opened(name, strength, open_adapter(source)) for name, source, strength in mix]


@dataclass(frozen=True)
class _Chosen(Opened):
    key: str  # new at each reading, so that a rewritten adapter can be staged beside its old self
    changes: frozenset[str]
    unties: bool


class Rank:
    """The loader makes one for each model, and fills in what it learns."""

    def __init__(self, model_path: str, keep: Keep, reading: LoadOptions) -> None:
        self.model_path = model_path  # at the start; a reload may name another
        self.checkpoint: Checkpoint | None = None  # that of the start, whose names stay in use
        self.on_disk: Checkpoint | None = None  # the one that holds the base now, if any does
        self.is_mixed = False  # whether an update has failed midway
        self.elsewhere: Collection[str] = ()
        self.placement: Placement | None = None
        self.can_reload = False  # whether swaps may go through the engine's own reload
        self.refusal = "The model has not finished loading."  # holds while there is neither way
        # The adapters that were fused as the checkpoint was read. Only a reload takes them out.
        self.fused_on_load: list[Opened] = []
        self.is_torn = False  # whether a reload for a swap has failed midway
        self._keep, self.reading = keep, reading
        self._is_as_loaded = True
        self._swappers: list[LoraSwapper] = []
        self._idle: WeakSet[LoraSwapper] = WeakSet()  # those whose views no request reads
        self._ahead: list[_Chosen] | None = None  # the mix that those have been packed with
        self._added: set[str] = set()
        self._keys = map(str, count())
        self._current: list[_Chosen] = []
        self._staged: list[_Chosen] = []
        self._previous: list[_Chosen] = []
        self._unsure: set[str] = set()  # tensors whose packed copies a failure may have left stale

    @property
    def active(self) -> dict[str, float]:
        return {held.name: held.strength for held in (*self.fused_on_load, *self._current)}

    @property
    def start(self) -> Checkpoint:
        assert self.checkpoint is not None
        return self.checkpoint

    def stage(self, mix: Mix) -> tuple[int, int, list[Opened] | None]:
        """Reads and checks. No weight changes.

        Returns a digest of what was read, and its size. If a reload must come before the commit,
        it also returns the adapters which that is to fuse.
        """
        if self.is_mixed:
            raise NotSwappable(MIXED)
        if self.placement is None and not self.can_reload:
            raise NotSwappable(self.refusal)
        self._staged = self._previous = self._current
        adapters, placement = opened(mix), self.placement
        bounds = [self._bind(one.adapter) for one in adapters]
        changes = combine(zip(bounds, (one.strength for one in adapters), strict=True))
        read = _digest(bounds), sum(bytes_of(one.adapter) for one in adapters)
        if placement is not None:
            placement.name_heads(self._base().ties)
        if placement is None or (self.can_reload and placement.needs_reload(changes)):
            self._staged = []
            return *read, adapters if adapters or self._is_reloaded else None
        placement.check(changes, self.elsewhere)
        staged = []
        for one, bound in zip(adapters, bounds, strict=True):
            own = frozenset(bound.deltas), bool(self._base().ties.broken_by(bound.deltas))
            staged.append(_Chosen(one.name, one.strength, one.adapter, next(self._keys), *own))
        if self._is_reloaded:  # the pristine values cannot be taken from the model yet
            self._staged = staged
            return *read, []
        if placement.can_untie and any(held.unties for held in staged):
            with self._rebuilding():
                placement.untie()
        self._staged = staged
        return *read, None

    def prepare(self) -> None:
        """Does all of the staged swap that no request can notice, so it may run beside them."""
        if self.placement is None:
            return
        self._add(mix := self._staged)
        _activate(filter(self.is_idle, self._swappers), mix)
        self.placement.pack_ahead(set().union(*(held.changes for held in (*self._current, *mix))))
        self._ahead = mix

    def is_idle(self, swapper: LoraSwapper) -> bool:
        return swapper in self._idle

    def take_back(self) -> None:
        """Undoes what was prepared and not committed."""
        self._ahead = None
        if self.placement is not None:
            self.placement.drop_ahead()
        if not (self.is_mixed or self._unsure):  # or else the next change writes them all
            _activate(filter(self.is_idle, self._swappers), self._current)

    @property
    def _is_reloaded(self) -> bool:
        """Whether the model holds something that only a reload can undo."""
        return bool(self.fused_on_load) or self.is_torn

    def _bind(self, adapter: Adapter) -> Bound:
        base = adapter_base_of(self.start)
        try:
            bound = bind(adapter, base)
        except AdapterError as error:
            raise with_refusal(error, quantisation_of(self.start).refusal) from None
        _check_shapes(bound, base)
        return bound

    def take_out(self) -> None:
        """Of the adapters that were written in place."""
        self._switch([])

    def commit(self) -> None:
        self._switch(self._staged)

    def revert(self) -> None:
        self._switch(self._previous)

    def settle(self) -> None:
        self._staged = self._previous = self._current
        self.take_back()
        if self._unsure:  # the pristine values are still needed
            return
        for key in self._added - {held.key for held in self._current}:
            for swapper in self._swappers:
                with suppress(AdapterError):  # one may have refused it
                    swapper.remove(key)
            self._added.remove(key)

    def swappers_for(self, names: Collection[str]) -> list[LoraSwapper] | None:
        """Those that can write all these tensors in place. None if only the engine's reload can."""
        if (placement := self.placement) is None or self._unsure or self.is_torn:
            return None
        placement.name_heads(self._base().ties)
        try:
            placement.check(names, self.elsewhere)
        except NotSwappable:
            return None
        self._swappers = self._swappers or list(map(self._new_swapper, placement.views()))
        placement.unpack(self._base().slots)
        self.take_back()
        return self._swappers

    def pack_all_ahead(self) -> None:
        self._placement().pack_ahead(self._base().slots)

    def repack_all(self) -> None:
        self._placement().repack(self._base().slots)
        self._is_as_loaded = False

    @contextmanager
    def reloading(self, on_disk: Checkpoint | None) -> Iterator[None]:
        """Inside, the model is the base, as the engine made it. Then the adapters return.

        `on_disk`: the files that hold the base afterwards.
        """
        if (placement := self.placement) is None:
            self.on_disk = None
            yield
            self.is_torn = False
            return
        needs_own_head = any(held.unties for held in (*self._current, *self._staged))
        with self._rebuilding():
            self.forget_base()
            try:
                yield
            finally:
                if needs_own_head:
                    placement.untie()
            self.on_disk, self.is_torn = on_disk, False

    def forget_base(self) -> None:
        """Call it with no adapter active, before the base gets values that no file holds."""
        self.take_back()
        if self.placement is not None:
            self.placement.tie()
        self._swappers, self._added = [], set()
        self.on_disk, self._is_as_loaded = None, False

    @contextmanager
    def _rebuilding(self) -> Iterator[None]:
        """New swappers, on new views, take over the active adapters."""
        current = self._current
        if not self.is_mixed:  # or else an update is about to overwrite every weight
            self._switch([])
        self._swappers, self._added = [], set()
        has_base = not self.is_mixed  # an update that fails leaves none to fuse them into
        try:
            yield
            has_base = True
        finally:
            self._current = current  # even if they cannot return now
            if has_base:
                self._switch(current)

    def _placement(self) -> Placement:
        assert self.placement is not None
        return self.placement

    def _base(self) -> Base:
        return stored_of(self.start).base

    def _add(self, mix: list[_Chosen]) -> None:
        placement = self._placement()
        for held in (held for held in mix if held.key not in self._added):
            self._swappers = self._swappers or list(map(self._new_swapper, placement.views()))
            placement.unpack(held.changes)
            self._added.add(held.key)
            for swapper in self._swappers:
                swapper.add(held.key, held.adapter)

    def _new_swapper(self, views: Views) -> LoraSwapper:
        reading: dict[str, Any] = dict(self.reading)
        swapper = LoraSwapper(
            views.tensors, self.on_disk or self.start, self._keep, views.slices, **reading
        )
        if not self._is_as_loaded:
            with swapper.updating():  # so that it expects the values to differ from the files
                pass
        if views.are_idle:
            self._idle.add(swapper)
        return swapper

    def _switch(self, mix: list[_Chosen]) -> None:
        if self.placement is None:
            return
        self._add(mix)  # a reload may have come between the steps of a swap
        self._unsure.update(*(held.changes for held in (*self._current, *mix)))
        if mix is not self._ahead:
            self.placement.drop_ahead()
        self._ahead = None
        _activate(self._swappers, mix)
        self.placement.repack(self._unsure)
        self._current, self._unsure = mix, set()


def _activate(swappers: Iterable[LoraSwapper], mix: list[_Chosen]) -> None:
    for swapper in swappers:
        swapper.activate({held.key: held.strength for held in mix})


def rank_of(model: nn.Module) -> Rank | None:
    return getattr(model, ATTRIBUTE, None)


def _check_shapes(bound: Bound, base: Base) -> None:
    for name, shape in bound.shapes.items():
        if shape != base.slots[name].shape:
            raise AdapterError(
                f"{bound.name} resizes {quote(name)} to {list(shape)}, which a running model "
                "cannot follow. Merge it with weight-loader convert, and serve the result."
            )


def _digest(bounds: list[Bound]) -> int:
    digest = 0
    for delta in (delta for bound in bounds for delta in bound.deltas.values()):
        for data in delta.as_bytes():
            digest = zlib.crc32(data, digest)
    return digest
