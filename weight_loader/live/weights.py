"""A model's tensors, what is fused into each, and how to take them to another state."""

import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from weakref import WeakKeyDictionary, ref

import torch

from ..bits import same_bits
from ..box import Box
from ..catalog import TensorInfo, in_memory
from ..delta import Delta, LowRank
from ..errors import (
    AdapterError,
    CheckpointError,
    MismatchError,
    WeightLoaderError,
    format_names,
    quote,
)
from ..execute import Executor
from ..execute.executor import Results, releasing
from ..layouts import Quantisation
from ..lora.adapter import Adapter
from ..lora.base import Stored
from ..plan.moves import Move, make_move
from ..plan.options import Options
from ..target import Model, Target
from .parts import Fitted, Parts
from .pristine import Keep, Origin, Pristine, check_untouched, differing, in_read_order
from .staging import Side

# Stands for the contents of a tensor that an interrupted swap may have partly written.
_UNKNOWN = Delta()


class Weights:
    """Used by one thread at a time. A tensor with no entry in `_fused` holds the base's values."""

    def __init__(
        self,
        model: Model,
        stored: Stored | None,
        quantisation: Quantisation | None,
        keep: Keep,
        options: Options,
    ) -> None:
        self._model, self.keep, self._options = Target(model), keep, options
        is_peft = hasattr(self._model.model, "peft_config")
        if is_peft and any(".base_layer." in name for name in self._model.views):
            raise AdapterError(
                "The model is wrapped in PEFT's layers, which apply adapters of their own. Unwrap "
                "it first, as with model = model.unload()."
            )
        self.parts = Parts(self._model, stored, quantisation, options)
        self._pristine = Pristine(keep, options)
        self._executor = Executor()
        # For each DoRA on a GPU: the base and the strength that its last scale was for.
        self._norms: WeakKeyDictionary[LowRank, tuple[ref[Origin], float, Delta]] = (
            WeakKeyDictionary()
        )
        self._fused: dict[str, Delta] = {}
        self._untied: list[tuple[str, list[str]]] = []  # who kept a tied tensor, and who left it
        self._base_was_updated = False
        self._lost: set[str] = set()  # what a failed update may have partly written
        self.why_lost = ""
        self.revision = 0  # grows with every change that outdates a staged update

    @property
    def model(self) -> Target:
        return self._model

    @property
    def kept(self) -> dict[str, Origin]:
        return dict(self._pristine.origins)

    @property
    def lost(self) -> frozenset[str]:
        return frozenset(self._lost)

    def check_not_lost(self) -> None:
        if self._lost:
            raise WeightLoaderError(
                f"An update failed and could not be undone ({self.why_lost}), so the model's "
                "weights are a mixture. Remove the cause, then call update() again."
            )

    @property
    def is_torn(self) -> bool:
        return bool(self._lost) or _UNKNOWN in self._fused.values()

    def holds(self, deltas: Mapping[str, Delta]) -> bool:
        return self._fused == self._untwinned(deltas)

    def _untwinned(self, deltas: Mapping[str, Delta]) -> dict[str, Delta]:
        return {name: delta for name, delta in deltas.items() if self._first(name) == name}

    def _first(self, name: str) -> str:
        """A tied tensor is kept and written under its first name only."""
        return self._model.ties.of(name)[0]

    def fit(self, adapter: Adapter) -> Fitted:
        try:
            return self.parts.fit(adapter)
        except AdapterError as error:
            shapes, tensors = self.parts.shapes, dict(self._model.views)
            if resized := [n for n, t in tensors.items() if t.shape != shapes.get(n, t.shape)]:
                raise AdapterError(
                    f"{adapter._name} does not fit the model as it was when this swapper was made, "
                    f"and {format_names(resized, 4)} has changed its shape since. Call "
                    "activate(None), then make a new LoraSwapper."
                ) from error
            raise

    def prepare(self, deltas: Mapping[str, Delta]) -> None:
        """Checks that these tensors can be written, and keeps them. No value changes."""
        self.check_not_lost()
        for name in deltas:
            self._check_writable(name)
        leaving = self._model.splits(deltas)
        new = {self._first(name) for name in deltas} - self._pristine.origins.keys()
        self._keep(new)
        if not self._base_was_updated:
            self._compare_with_base(sorted(new))
        if leaving:
            self._untie(leaving)

    def rehearse(self, deltas: Mapping[str, Delta]) -> None:
        """Takes the compiling and the uploads of a swap to these deltas out of its pause."""
        self._recodes(self._model.views, self._pristine.origins, deltas, self.parts.infos)
        moves = []
        for name, delta in self._untwinned(deltas).items():
            tensor, origin = self._model.views[name], self._pristine.origins[name]
            if tensor.is_cuda and delta.terms and name not in self.parts.quantised:
                source = in_memory(name, tensor) if origin.on_gpu is None else origin.info
                delta = replace(self._with_norm(origin, delta), base=None)
                moves.append(make_move(name, source, delta=delta, into=tensor))
        if moves:
            # Where the base is kept off the GPU, its memory is scarce, and a swap uploads anyway.
            keep = all(self._pristine.origins[move.name].on_gpu is not None for move in moves)
            self._executor.prepare(moves, self._options, keep)

    def _with_norm(self, origin: Origin, delta: Delta) -> Delta:
        """A DoRA's norm is a pass over the weight and a wait, so a GPU takes it once a strength."""
        if delta.magnitude is None or delta.base is not None or origin.on_gpu is None:
            return delta
        [(factors, strength)] = delta.terms
        known = self._norms.get(factors)
        if known is None or known[0]() is not origin or known[1] != strength:
            scales = replace(delta.normalised(origin.on_gpu), terms=())
            known = self._norms[factors] = ref(origin), strength, scales
        return replace(known[2], terms=delta.terms)

    def _compare_with_base(self, names: list[str]) -> None:
        copied = [name for name in names if self._pristine.origins[name].seal is None]
        on_disk = {name: origin for name in copied if (origin := self.parts.on_disk(name))}
        if changed := differing(self._model.views, on_disk, self._options):
            warnings.warn(
                f"The model's {format_names(changed, 4)} differs from the base in "
                f"{on_disk[changed[0]].info.file}. Adapters go on top of what the model holds now, "
                "so one that is already fused would count twice. Load the model without lora=, or "
                "pass the checkpoint that it was loaded from as base=.",
                stacklevel=4,
            )

    def _check_writable(self, name: str) -> None:
        try:
            self._model.check_writable(name)
        except MismatchError as error:
            raise AdapterError(f"No adapter can be fused into {quote(name)}. {error}") from None
        if self._model.views[name].is_meta:
            raise AdapterError(f"{quote(name)} is on the meta device. Load the model first.")

    def _keep(self, names: Collection[str]) -> None:
        kept, tensors = self._pristine.origins, self._model.views
        new = {name: tensors[name] for name in tensors if name in names and name not in kept}
        for name, tensor in new.items():
            if tensor.shape != self.parts.shapes[name]:
                raise MismatchError(
                    f"{quote(name)} has changed its shape, so the adapters no longer fit it. Make "
                    "a new LoraSwapper."
                )
        on_disk = {name: origin for name in new if (origin := self.parts.on_disk(name))}
        self.revision += bool(new)
        self._pristine.keep(new, on_disk, strict=not self._base_was_updated)

    def _untie(self, leaving: list[list[str]]) -> None:
        on_gpu = [names[0] for names in leaving if self._model.views[names[0]].is_cuda]
        if on_gpu:
            warnings.warn(
                f"The adapter unties {format_names(on_gpu)}, which moves to new memory. Capture "
                "again any CUDA graph that was captured before this adapter was added.",
                stacklevel=5,
            )
        self.revision += 1
        for names in leaving:
            first, origins = self._first(names[0]), self._pristine.origins
            self._model.untie(names)
            self._untied.append((first, names))
            if first in origins:
                origins[names[0]] = origins[first]
            if first in self._fused:
                self._fused[names[0]] = self._fused[first]
        self._model.declare_untied()

    def release_all_but(self, names: Collection[str]) -> None:
        self._pristine.drop_all_but({self._first(n) for n in names}.union(self._fused))

    def normalised(self, name: str, delta: Delta, part: Box, new: TensorInfo | None) -> Delta:
        """This rank's share of a DoRA whose norm needs the whole weight, or a `new` one."""
        whole, tensor = delta.base, self._model.views[name]
        if whole is None and new is not None:
            whole = self._executor.load([Origin(new).move(name, tensor.dtype)], self._options)[name]
            check_untouched([new])
        if whole is None:
            if (on_disk := self.parts.on_disk(name)) is None:
                raise AdapterError(
                    f"The DoRA on {quote(name)} takes a norm across the parts of several ranks. "
                    "Pass base=, so that the whole weight can be read."
                )
            moves = [Origin(on_disk.info).move("whole", tensor.dtype)]
            if origin := self._pristine.origins.get(self._first(name)):
                moves.append(origin.move("own", tensor.dtype))
            loaded = self._executor.load(moves, self._options)
            if not same_bits((whole := loaded["whole"])[part], loaded.get("own", tensor)):
                raise AdapterError(
                    f"The DoRA on {quote(name)} needs the whole weight, but {on_disk.info.file} "
                    "does not hold the model's. Make a LoraSwapper with the right base=."
                )
        return delta.normalised(whole).part(tuple(whole.shape), part)

    def write(self, deltas: Mapping[str, Delta]) -> None:
        """Ends with exactly these deltas fused. If it fails, it tries to go back."""
        self.check_not_lost()
        old = self._fused
        try:
            self._write(self._untwinned(deltas))
        except BaseException:
            if self._fused is not old and _UNKNOWN not in old.values():
                self._try_to_write(old)
            raise

    def _try_to_write(self, deltas: dict[str, Delta]) -> None:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # they were given when this state was first made
                self._write(deltas)
        except Exception:
            return  # the first error is the one to report, and `is_torn` tells of this one

    def _write(self, new: dict[str, Delta]) -> None:
        old = self._fused
        changed = [name for name in new | old if old.get(name) is not new.get(name)]
        if stale := self._model.replaced(changed):
            raise MismatchError(
                f"The model's {format_names(stale, 4)} was replaced, so a swap would miss it. "
                "Change the model only inside updating()."
            )
        if not self._pristine.origins.keys() >= set(changed):
            self._keep(set(changed))
        # Files and memory are checked here, before any tensor counts as unknown.
        views = {name: self._model.views[name] for name in changed}
        try:
            check_untouched(self._pristine.origins[name].info for name in changed)
            passes = self._passes(views, self._pristine.origins, new, self.parts.infos)
        except CheckpointError as error:
            self._pristine.reopen(changed, error)
            passes = self._passes(views, self._pristine.origins, new, self.parts.infos)
        _wait_for_gpus(views)
        self._fused = old | dict.fromkeys(changed, _UNKNOWN)
        _finish(passes)
        self._fused = new

    def rebase(
        self, views: Mapping[str, torch.Tensor], base: Side, deltas: Mapping[str, Delta]
    ) -> None:
        """Writes another base into these views, with the deltas fused in the same pass."""
        infos = [origin.info for origin in base.origins.values()]
        own = {name: delta for name, delta in deltas.items() if name in views}
        check_untouched(infos)
        passes = self._passes(views, base.origins, own, base.infos)
        _wait_for_gpus(views)
        self._lost |= views.keys()
        _finish(passes)
        check_untouched(infos)
        kept = self._pristine.origins
        kept |= {name: base.origins[name] for name in kept if name in views}
        self._fused = {n: delta for n, delta in self._fused.items() if n not in views} | own
        self.parts.infos, self._base_was_updated = base.infos, True
        self.revision += 1
        self._lost -= views.keys()

    def refill(self, old: Mapping[str, Origin]) -> None:
        """Moves staged pristine values into the GPU memory that held the `old` ones."""
        kept = self._pristine.origins
        homes = {n: home for n in kept if n in old and (home := old[n].on_gpu) is not None}
        moves = [
            make_move(name, kept[name].info, into=home)
            for name, home in homes.items()
            if kept[name].on_gpu is not home
        ]
        for move in moves:  # one at a time, since tied names share a home
            self._executor.load([move], self._options)
        kept |= {move.name: Origin(in_memory(move.name, homes[move.name])) for move in moves}

    def _passes(
        self,
        views: Mapping[str, torch.Tensor],
        origins: Mapping[str, Origin],
        deltas: Mapping[str, Delta],
        infos: Mapping[str, TensorInfo],
    ) -> list[Results]:
        """The run that reads the pristine values, and the one that must follow it in place."""
        from_memory, from_disk, in_place = [], [], []
        for name, tensor in views.items():
            origin, delta = origins[name], deltas.get(name)
            if delta and name in self.parts.quantised:
                continue
            if origin.is_in_memory or (delta and delta.base is not None):
                delta = delta and self._with_norm(origin, delta)
                part = None if delta else origin.part
                from_memory.append(
                    make_move(name, origin.info, part=part, delta=delta, into=tensor)
                )
                continue
            # The delta is of the part, and of the values as the model's dtype holds them.
            if delta and (origin.part or origin.info.dtype is not tensor.dtype):
                in_place.append(make_move(name, in_memory(name, tensor), delta=delta, into=tensor))
                delta = None
            from_disk.append(
                make_move(name, origin.info, part=origin.part, delta=delta, into=tensor)
            )
        recodes = self._recodes(views, origins, deltas, infos)
        passes = in_read_order(from_disk) + from_memory + recodes, in_place
        return [self._executor.run(moves, self._options) for moves in passes if moves]

    def _recodes(
        self,
        names: Collection[str],
        origins: Mapping[str, Origin],
        deltas: Mapping[str, Delta],
        infos: Mapping[str, TensorInfo],
    ) -> list[Move]:
        quantised = self.parts.quantised
        own = {name: deltas[name] for name in deltas if name in quantised and name in names}
        return list(quantised.moves(self._model, own, origins, infos, self._options))

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Inside, the model is the base, tied as it first was. What is kept is then forgotten."""
        self.write({})
        _wait_for_gpus(self._model.views)
        self._pristine.drop_all_but(())
        self._base_was_updated = True
        self.revision += 1
        own = [self._model.tensors[names[0]] for _, names in self._untied]
        try:
            for first, names in self._untied:
                self._model.assign(names, self._model.tensors[first])
            yield
        finally:
            self.revision += 1
            self._model = model = Target(self._model.model)
            # Back into the same memory, so that captured graphs stay valid.
            for (_, names), tensor in zip(self._untied, own, strict=True):
                now = model.tensors[names[0]]
                if (now.shape, now.dtype, now.device) == (
                    tensor.shape,
                    tensor.dtype,
                    tensor.device,
                ):
                    with torch.inference_mode():
                        tensor.copy_(now)
                    model.assign(names, tensor)
                else:
                    model.untie(names)
            _wait_for_gpus(model.views)


def _finish(passes: list[Results]) -> None:
    for results in passes:
        with releasing(results):
            for _ in results:
                pass


def _wait_for_gpus(views: Mapping[str, torch.Tensor]) -> None:
    """Requests that have left `use` may still have work queued, on any stream."""
    for device in {view.device for view in views.values()}:
        if device.type not in ("cpu", "meta"):
            torch.get_device_module(device).synchronize(device)
