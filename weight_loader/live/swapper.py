"""LoraSwapper: named adapters, which of them are active, and when they may change."""

import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ContextDecorator, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from types import MappingProxyType
from typing import Any

from ..catalog import TensorInfo
from ..checkpoint import Checkpoint, catalog_of, quantisation_of, stored_of
from ..checkpoint import open as open_checkpoint
from ..delta import Delta
from ..errors import AdapterError, format_names, quote
from ..formats import Layer, Overlays
from ..lora.adapter import Adapter
from ..lora.files import open_adapter, parse_strength
from ..lora.mixing import combine
from ..plan.options import Io, LoadOptions, Options, Prefix, Slices, Tally, parse_options
from ..sources import Source
from ..target import Model
from ..target.transformers import decompress_now
from .gate import Gate, parse_timeout
from .parts import Fitted
from .pristine import Keep, check_keep
from .update import Update
from .weights import Weights

Choice = str | Mapping[str, float] | None
Request = tuple[Hashable, Callable[[], None]]  # the state that is wanted, and how to switch to it


class Use(ContextDecorator):
    """One block of `LoraSwapper.use`."""

    def __init__(self, gate: Gate, request: Callable[[], Request]) -> None:
        self._gate, self._request = gate, request

    def _recreate_cm(self) -> "Use":
        return Use(self._gate, self._request)  # as a decorator, for each call

    def __enter__(self) -> None:
        self._block = self._gate.shared(*self._request())
        self._block.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._block.__exit__(*error)

    async def __aenter__(self) -> None:
        self._async_block = self._gate.shared_async(*self._request())
        await self._async_block.__aenter__()

    async def __aexit__(self, *error: Any) -> None:
        await self._async_block.__aexit__(*error)


@dataclass(frozen=True)
class _Entry:
    fitted: Fitted
    # The parts of the deltas in `fitted.whole`, at the last strength: they cost a read of the base.
    normalised: dict[float, dict[str, Delta]] = field(default_factory=dict)


class LoraSwapper:
    """Fuses adapters into a Module, or a dict of views, in place, and restores every bit.

    `keep` says where the pristine values of the adapted tensors live. "disk" needs `base`, the
    checkpoint that the model was loaded from. `slices` says which part of a tensor a view holds.
    `io`, `threads` and `staging_bytes` are those of a load, and hold for every swap.
    """

    def __init__(
        self,
        model: Model,
        base: Layer | Checkpoint | None = None,
        keep: Keep = "auto",
        slices: Mapping[str, Slices] | Callable[[TensorInfo], Slices] | None = None,
        *,
        io: Io = "auto",
        threads: int | None = None,
        staging_bytes: int | None = None,
    ) -> None:
        check_keep(keep)
        if keep == "disk" and base is None:
            raise ValueError('keep="disk" needs base=, the checkpoint of the model')
        given = LoadOptions(slices=slices, io=io, threads=threads, staging_bytes=staging_bytes)
        options, stored, quantisation = parse_options(None, given), None, None
        decompress_now(model)
        if base is not None:
            checkpoint = base if isinstance(base, Checkpoint) else open_checkpoint(base)
            stored = stored_of(checkpoint, model)
            quantisation = quantisation_of(checkpoint, stored)
        self._weights = Weights(model, stored, quantisation, keep, options)
        self._options = options
        self._adapters: dict[str, _Entry] = {}
        self._active: dict[str, float] = {}
        self._is_torn = False
        own = weakref.proxy(self)  # with no cycle, a dropped swapper frees its copies at once
        self._gate = Gate(
            lambda: None if own._is_torn or own._weights.lost else frozenset(own._active.items())
        )
        # Guards all of the above. It is taken after the gate, and never held while waiting there.
        self._lock = threading.Lock()
        self._one_update = (
            threading.Lock()
        )  # taken before the gate, so that one is staged at a time
        _swappers.add(self)

    @property
    def active(self) -> dict[str, float]:
        """The strength of each active adapter; empty for the base."""
        return dict(self._active)

    def add(self, name: str, source: Source | Adapter) -> None:
        """Reads and checks an adapter. One of the same name is replaced, even while active."""
        if not isinstance(name, str):
            raise TypeError(f"an adapter's name must be a str, not {type(name).__name__}")
        entry = _Entry(self._weights.fit(open_adapter(source)))
        with self._changing(name):
            adapters = self._adapters | {name: entry}
            # Whatever can refuse it comes before the model is untied.
            deltas = self._deltas(adapters, self._active if name in self._active else {name: 1.0})
            self._weights.prepare(entry.fitted.bound.deltas)
            self._weights.rehearse(deltas)
            if name in self._active:
                self._switch(adapters, self._active)
            self._adapters = adapters

    def remove(self, name: str) -> None:
        """Forgets an adapter. If it is active, it is first taken out of the model."""
        with self._changing(name):
            self._check_known([name])
            if name in self._active:
                rest = {other: value for other, value in self._active.items() if other != name}
                self._switch(self._adapters, rest)
            self._adapters = {key: entry for key, entry in self._adapters.items() if key != name}

    def activate(self, adapters: Choice, timeout: float | None = None) -> None:
        """Swaps to one adapter, to a mapping of names to strengths, or to the base (None).

        It raises TimeoutError if running requests have not ended within `timeout` seconds.
        """
        with self._gate.shared(*self._request(adapters, repair=True), parse_timeout(timeout)):
            pass

    def update(
        self,
        source: Layer | Checkpoint,
        partial: bool = False,
        timeout: float | None = None,
        *,
        prefix: Prefix = None,
        rename: Mapping[str, str | None] | Callable[[str], str | None] | None = None,
        overlays: Overlays = (),
        revision: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        """Replaces the base, wholly or not at all. The active adapters go into the new one.

        Requests go on while it is read and checked. With `partial`, a weight that it lacks keeps
        its values. `timeout` is as for `activate`, and the rest as for `open` and `load_into`.
        """
        seconds, naming = parse_timeout(timeout), parse_options(prefix, {"rename": rename})
        self._gate.refuse_if_inside()
        if not isinstance(source, Checkpoint):
            source = open_checkpoint(source, overlays, revision, storage_options)
        elif overlays or revision or storage_options:
            raise ValueError("an open checkpoint takes no overlays, revision or storage_options")
        options = replace(self._options, prefixes=naming.prefixes, rename=naming.rename)
        with self._one_update:
            update = stage_update(self, source, options, partial)
            with self._gate.alone(seconds):
                update.commit_or_revert()
                self._is_torn = self._weights.is_torn
            update.settle()

    def use(self, adapters: Choice) -> "Use":
        """For `with` or `async with`: activates these, and holds off every swap for the block."""
        return Use(self._gate, partial(self._request, adapters, repair=False))

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Inside, the model is the pristine base and may be changed. Then the adapters return."""
        with self._gate.alone(), self._lock:
            active = self._active
            self._switch(self._adapters, {})
            try:
                with self._weights.updating():
                    yield
            finally:
                for entry in self._adapters.values():
                    entry.normalised.clear()
                self._switch(self._adapters, active)

    def _after_fork(self) -> None:
        self._gate.after_fork()
        self._lock, self._one_update = threading.Lock(), threading.Lock()

    def _request(self, adapters: Choice, repair: bool) -> Request:
        strengths = _parse_choice(adapters)
        self._check_known(list(strengths))
        mix = {name: strength for name, strength in strengths.items() if strength}

        def switch() -> None:
            with self._lock:
                self._weights.check_not_lost()
                if self._is_torn and not repair:
                    raise AdapterError(
                        "A swap was interrupted and could not be undone, so the model's weights "
                        "are a mixture. Remove the cause, then call activate()."
                    )
                self._check_known(list(mix))  # one may have gone while this waited
                self._switch(self._adapters, mix)

        return frozenset(mix.items()), switch

    @contextmanager
    def _changing(self, name: str) -> Iterator[None]:
        """Requests need only be drained for an adapter that is in the model."""
        self._gate.refuse_if_alone()
        with self._lock:
            if name not in self._active:
                with self._tidying():
                    yield
                return
        with self._gate.alone(), self._lock, self._tidying():
            yield

    @contextmanager
    def _tidying(self) -> Iterator[None]:
        try:
            yield
        finally:
            touched = (entry.fitted.bound.deltas for entry in self._adapters.values())
            self._weights.release_all_but(set().union(*touched))

    def _check_known(self, names: list[str]) -> None:
        known = self._adapters
        for name in names:
            if name not in known:
                raise AdapterError(
                    f"There is no adapter named {quote(str(name))}; add() it first. The swapper "
                    f"has {format_names(known) or 'none'}."
                )

    def _deltas(
        self,
        adapters: dict[str, _Entry],
        mix: dict[str, float],
        new: Mapping[str, TensorInfo] = MappingProxyType({}),
    ) -> dict[str, Delta]:
        deltas = combine((adapters[name].fitted.bound, value) for name, value in mix.items())
        for name, strength in mix.items():
            entry = adapters[name]
            if strength not in entry.normalised:
                entry.normalised.clear()
                entry.normalised[strength] = {
                    tensor: self._weights.normalised(tensor, deltas[tensor], part, new.get(tensor))
                    for tensor, part in entry.fitted.whole.items()
                }
            deltas |= entry.normalised[strength]
        return deltas

    def _switch(self, adapters: dict[str, _Entry], mix: dict[str, float]) -> None:
        self._weights.check_not_lost()
        deltas = self._deltas(adapters, mix)
        # Set first, so that an interrupt between any two of these lines leaves nothing untrue.
        self._is_torn = True
        try:
            self._weights.write(deltas)
        finally:
            if self._weights.holds(deltas):
                self._adapters, self._active = adapters, mix
            self._is_torn = self._weights.is_torn


class _Fusing:
    """A swapper's active adapters, as an update needs them."""

    def __init__(self, swapper: LoraSwapper) -> None:
        self._swapper = swapper
        self._entries: dict[int, _Entry] = {}  # with norms of the new base, by the id of `fitted`

    def deltas(self, new: Mapping[str, TensorInfo] | None) -> dict[str, Delta]:
        swapper = self._swapper
        if new is None:
            return swapper._deltas(swapper._adapters, swapper._active)
        return swapper._deltas(self._renewed(), swapper._active, new)

    def switch_base(self) -> None:
        """The norms of the other base wait here, in case it returns."""
        old = self._swapper._adapters
        self._swapper._adapters = self._renewed()
        self._entries = {id(entry.fitted): entry for entry in old.values()}

    def forget_norms(self) -> None:
        self._entries = {}

    def _renewed(self) -> dict[str, _Entry]:
        return {
            name: self._entries.setdefault(id(entry.fitted), _Entry(entry.fitted))
            for name, entry in self._swapper._adapters.items()
        }


def stage_update(
    swapper: LoraSwapper,
    checkpoint: Checkpoint,
    options: Options | None = None,
    partial: bool = False,
    sharers: int = 1,
) -> Update:
    """For an engine, which holds off its own requests and takes each step on all ranks at once."""
    options = replace(options or swapper._options, tally=Tally())
    request = catalog_of(checkpoint), quantisation_of(checkpoint), options, partial, sharers
    return Update(swapper._weights, swapper._lock, _Fusing(swapper), *request)


_swappers: weakref.WeakSet[LoraSwapper] = weakref.WeakSet()


def _after_fork() -> None:
    for swapper in _swappers:
        swapper._after_fork()


os.register_at_fork(after_in_child=_after_fork)


def _parse_choice(adapters: Choice) -> dict[str, float]:
    if adapters is None:
        return {}
    if isinstance(adapters, str):
        return {adapters: 1.0}
    if not isinstance(adapters, Mapping):
        raise TypeError(
            "give an adapter's name, a mapping from names to strengths, or None, not "
            f"{type(adapters).__name__}"
        )
    return {name: parse_strength(name, value) for name, value in adapters.items()}
