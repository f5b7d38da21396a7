"""Relates a model's tensors to the base checkpoint, and cuts an adapter down to a rank's parts."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from ..box import Box, Shape
from ..catalog import TensorInfo, in_memory
from ..delta import Delta
from ..errors import AdapterError, MismatchError, quote, suggest
from ..layouts import Quantisation
from ..lora.adapter import Adapter
from ..lora.base import Base, Slot, Stored, of_model
from ..lora.binding import Bound, bind
from ..plan.options import Options
from ..plan.selection import part_for
from ..recoding import with_refusal
from ..target import Target, Ties
from ..target.names import locate
from .pristine import Origin
from .quantised import Quantised, quantisation_in


@dataclass(frozen=True)
class Fitted:
    """An adapter, for the tensors at hand."""

    bound: Bound
    # DoRA whose norm runs across ranks: these deltas are still whole, and this is their part.
    whole: dict[str, Box]


class Parts:
    def __init__(
        self,
        model: Target,
        stored: Stored | None,
        quantisation: Quantisation | None,
        options: Options,
    ) -> None:
        self._options, self._spread, self._offered = options, model.spread, model.offered
        self._boxes = model.boxes
        self.shapes = {name: tuple(tensor.shape) for name, tensor in model.views.items()}
        self._shards = {  # the boxes that this rank holds of each DTensor
            name: [box for box, _ in model.parts(name)]
            for name in filter(model.is_distributed, model.tensors)
        }
        if self._shards and options.slices is not None:
            raise ValueError("a DTensor knows its own part, so a model of them takes no slices")
        if self._boxes and options.slices is not None:
            raise ValueError("a recording knows its own parts, so it takes no slices")
        self._is_rank = options.slices is not None or bool(self._offered)
        self.infos: dict[str, TensorInfo] = {}
        self._stored = stored
        base = of_model(model)
        if stored is not None:
            located = locate(self.shapes, stored.tensors, base.prefix or stored.base.prefix)
            self.infos = base.ties.spread({n: stored.tensors[k] for n, k in located.found.items()})
            self.infos = model.spread(self.infos)
        self._is_module = model.is_module
        self.quantised = self._quantised(model, quantisation)
        whole = self._whole_base(base, stored)
        self._base = replace(whole, slots=self.quantised.decoded(whole.slots))
        self.ties = self._base.ties  # as they were before any adapter parted them
        self.prefix = base.prefix or (stored.base.prefix if stored else None)

    def _quantised(self, model: Target, quantisation: Quantisation | None) -> Quantised:
        keys = {name: info.name for name, info in self.infos.items()}
        if quantisation is None or not (quantisation.weights or quantisation.refusal):
            keys, quantisation = {name: name for name in self.shapes}, quantisation_in(model)
            if quantisation.weights and (self._shards or self._options.slices is not None):
                refusal = "A swap into a rank's part of it needs base=, the quantised checkpoint."
                quantisation = Quantisation(refusal=refusal)
        own = weakref.proxy(self)  # with no cycle, a dropped swapper frees the model at once
        return Quantised(
            model, quantisation, keys, lambda name, info: own._part(name, info.shape, info.dtype)
        )

    def _whole_base(self, base: Base, stored: Stored | None) -> Base:
        slots, ties, slices = dict(base.slots), list(base.ties), self._options.slices
        own_name = {info.name: name for name, info in reversed(self.infos.items())}
        if slices is not None:
            for name in () if callable(slices) else slices:
                if name not in slots and not (stored and name in stored.tensors):
                    raise MismatchError(
                        f"slices asks for {quote(name)}, which the model lacks. "
                        + suggest(name, slots)
                    )
            for name, slot in base.slots.items():
                if name in self.infos:
                    slots[name] = replace(slot, shape=self.infos[name].shape)
                elif callable(slices) or slices.get(name) is not None:
                    slots[name] = replace(slot, shape=None)
        slots |= {name: Slot(info.shape, info.dtype) for name, info in self._offered.items()}
        if stored is not None and self._is_rank:  # the rest is other ranks'
            slots |= {key: slot for key, slot in stored.base.slots.items() if key not in own_name}
        if stored is not None and not self._is_module:
            for keys in stored.base.ties:
                # A name that the dict lacks may still be in use, as named_parameters() omits it.
                slots |= {
                    key: stored.base.slots[key]
                    for key in keys
                    if key not in own_name and key not in slots
                }
                ties.append([own_name.get(key, key) for key in keys])
        is_complete = stored is not None and stored.base.ties.is_complete
        if stored is not None and not self._is_module:
            base = replace(base, sketch=stored.base.sketch, diffusers=stored.base.diffusers)
        return replace(base, slots=slots, ties=Ties(ties, is_complete))

    def as_in_base(self, name: str, info: TensorInfo) -> TensorInfo:
        """A tensor of a new checkpoint, under the name that `slices` knows it by."""
        if (slices := self._options.slices) is None:
            return info
        is_own = name not in self.infos or (not callable(slices) and name in slices)
        return replace(info, name=name if is_own else self.infos[name].name)

    def resized(self, infos: Mapping[str, TensorInfo]) -> dict[str, str]:
        """A rank's part may fit although the whole tensor does not."""
        wholes = {} if self._options.slices is None else self.infos
        return {
            name: f"has shape {list(info.shape)}, but the base's has {list(wholes[name].shape)}"
            for name, info in infos.items()
            if name in wholes and wholes[name].shape != info.shape
        }

    def strangers(self, names: list[str]) -> list[str]:
        """Of names that the model lacks, those that its base gives no reason to expect."""
        if self._stored is None:  # with slices, they may be other ranks'
            return names if self._options.slices is None else []
        return locate(names, self._stored.tensors, self.prefix).missing if names else []

    def on_disk(self, name: str) -> Origin | None:
        info = self.infos.get(name)
        return None if info is None else Origin(info, self._part(name, info.shape, info.dtype))

    def _part(self, name: str, shape: Shape, dtype: torch.dtype | None) -> Box | None:
        if name in self._boxes:
            loaded, box = self._boxes[name]
            if loaded.shape != shape:
                raise AdapterError(
                    f"{quote(loaded.name)} was loaded with shape {list(loaded.shape)}, so it "
                    f"cannot take values of shape {list(shape)}. Load the engine again."
                )
            return None if box.shape == shape else box
        if boxes := self._shards.get(name):
            if len(boxes) > 1:
                raise AdapterError(
                    f"This rank's shard of {quote(name)} is not one block of it, so no adapter can "
                    "be swapped there. Fuse the adapter with load_into(model, lora=...)."
                )
            return boxes[0]
        if (slices := self._options.slices) is None:
            return None
        info = self.infos.get(name)
        if info is None or info.shape != shape:
            info = in_memory(name, torch.empty(shape, dtype=dtype, device="meta"))
        if not callable(slices) and name in slices:
            info = replace(info, name=name)
        return part_for(info, self._options)

    def fit(self, adapter: Adapter) -> Fitted:
        try:
            bound = bind(adapter, self._base)
        except AdapterError as error:
            raise with_refusal(error, self.quantised.refusal) from None
        bound, quantised = self.quantised.split(adapter, bound)
        if not self._is_module:
            self._base.ties.check_views(bound.deltas, self.shapes, self._base.slots, self._is_rank)
        bound = replace(bound, deltas=self._spread(bound.deltas), shapes=self._spread(bound.shapes))
        deltas, whole = {}, {}
        for name, delta in bound.deltas.items():
            if name not in self.shapes:
                continue
            shape = bound.shapes[name]
            part = self._part(name, shape, self._base.slots[name].dtype)
            if (own := shape if part is None else part.shape) != self.shapes[name]:
                raise AdapterError(
                    f"{bound.name} is for a {quote(name)} of shape {list(shape)}, of which slices "
                    f"gives {list(own)}, but the model's has {list(self.shapes[name])}."
                )
            if part is not None and _crosses(delta, shape, part):
                deltas[name], whole[name] = delta, part
            else:
                deltas[name] = delta if part is None else _cut(delta, shape, part)
        return Fitted(replace(bound, deltas=deltas | quantised), whole)


def _crosses(delta: Delta, shape: Shape, part: Box) -> bool:
    """Whether a DoRA's norm takes in values outside the part."""
    summed = slice(1, None) if delta.magnitude_axis == 0 else slice(0, 1)
    return delta.magnitude is not None and part.shape[summed] != shape[summed]


def _cut(delta: Delta, shape: Shape, part: Box) -> Delta:
    cut = replace(delta, magnitude=None).part(shape, part)
    if delta.magnitude is None:
        return cut
    magnitude = delta.magnitude[part[delta.magnitude_axis]].contiguous()
    return replace(cut, magnitude=magnitude, magnitude_axis=delta.magnitude_axis)
