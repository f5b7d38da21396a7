"""A model's quantised weights: which views hold each, and the moves that fuse a delta into them.

A delta is that of the whole decoded weight, and is filed under each view that it changes.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from weakref import ref

import torch

from ..bits import same_bits
from ..box import Box
from ..catalog import TensorInfo, in_memory
from ..delta import Delta
from ..dtypes import CASTABLE
from ..encoding import Component, Encoded, Role
from ..errors import AdapterError, MismatchError, quote
from ..execute import Executor
from ..layouts import Quantisation, find, stated_in
from ..lora.adapter import Adapter
from ..lora.base import Slot
from ..lora.binding import Bound
from ..plan.moves import Move, make_move
from ..plan.options import Options
from ..plan.recodes import in_three_dimensions, lies_as_stored, widened
from ..recoding import check_basis, check_is_addition, with_delta
from ..target import Target
from .pristine import Origin, check_untouched


def quantisation_in(model: Target) -> Quantisation:
    """Of a model that has no checkpoint beside it."""
    views = model.views
    if all(view.dtype in CASTABLE or view.dim() < 2 for view in views.values()):
        return Quantisation()
    # As JSON, since transformers keeps objects in its config.
    as_json = getattr(getattr(model.model, "config", None), "to_json_string", None)
    stated = stated_in(json.loads(as_json())) if as_json else None
    found = find("The model", stated, {n: in_memory(n, view) for n, view in views.items()}, {})
    if found.refusal and not stated:
        return Quantisation(refusal="Or pass the quantised checkpoint as base=, for its config.")
    return found


@dataclass(frozen=True)
class _Held:
    """One weight, and the names of the views that hold some of each of its components."""

    weight: Encoded
    views: dict[Role, list[str]]

    @property
    def changing(self) -> list[tuple[Role, str]]:
        return [(role, name) for role in self.weight.changing for name in self.views[role]]


class Quantised:
    """`keys` gives the stored name of each view, and `part_of` the box of it that a view holds."""

    def __init__(
        self,
        model: Target,
        quantisation: Quantisation,
        keys: Mapping[str, str],
        part_of: Callable[[str, TensorInfo], Box | None],
    ) -> None:
        self._quantisation, self._keys, self._part_of = quantisation, keys, part_of
        self._by_codes: dict[str, Encoded] = {}
        self._held: dict[str, _Held] = {}  # by the name of each view that a delta changes
        self._by_weight: dict[Encoded, _Held] = {}
        self._decoded: dict[str, Encoded] = {}  # by the names that adapters are bound to
        self._compared: dict[str, tuple[ref[Origin], TensorInfo]] = {}
        if not quantisation.can_be_decoded:
            return
        names = defaultdict(list)
        for name, key in keys.items():
            names[key].append(name)
        for weight in quantisation.weights.values():
            views = {role: names[part.info.name] for role, part in weight.components.items()}
            held, codes = _Held(weight, views), weight.components["codes"].info
            is_here = all(views[role] for role in weight.changing)
            # A model may hold it decoded, and another rank may hold all of it.
            if is_here and all(model.views[name].dtype is codes.dtype for name in views["codes"]):
                self._held |= {name: held for _, name in held.changing}
                self._by_weight[weight] = held
            elif views["codes"]:
                continue
            self._by_codes[codes.name] = weight

    def __contains__(self, name: str) -> bool:
        return name in self._held

    @property
    def refusal(self) -> str | None:
        return self._quantisation.refusal

    @property
    def is_held_decoded(self) -> bool:
        """Whether the base is quantised, and the model holds its values as floats."""
        return self._quantisation.can_be_decoded and not self._held

    def weights(self) -> Iterator[tuple[Encoded, dict[Role, list[str]]]]:
        """Each that the model holds as codes, and the views of each of its components."""
        return ((held.weight, held.views) for held in self._by_weight.values())

    def decoded(self, slots: Mapping[str, Slot]) -> dict[str, Slot]:
        """The slots of the unquantised model, for an adapter to be bound to."""
        spent = {name for weight in self._by_codes.values() for name in weight.names}
        result = {}
        for name, slot in slots.items():
            key = self._keys.get(name, name)
            if weight := self._by_codes.get(key):
                own = name.removesuffix(_leaf(name)) + _leaf(weight.name)
                result[own], self._decoded[own] = Slot(weight.shape, torch.float32), weight
            elif key not in spent:
                result[name] = slot
        return result

    def split(self, adapter: Adapter, bound: Bound) -> tuple[Bound, dict[str, Delta]]:
        """The adapter for the plain tensors, and its deltas for the quantised views."""
        stored, decoded = self._quantisation.weights, self._decoded
        if any(name in decoded or self._keys.get(name, name) in stored for name in bound.deltas):
            check_basis(adapter, self._quantisation)
        plain, own, shapes = {}, {}, dict(bound.shapes)
        for name, delta in bound.deltas.items():
            if (weight := decoded.get(name)) is None:
                plain[name] = delta
                continue
            check_is_addition(weight, delta)
            for _, view in held.changing if (held := self._by_weight.get(weight)) else ():
                own[view], shapes[view] = delta, weight.shape
        return replace(bound, deltas=plain, shapes=shapes), own

    def moves(
        self,
        model: Target,
        deltas: Mapping[str, Delta],
        origins: Mapping[str, Origin],
        infos: Mapping[str, TensorInfo],
        options: Options,
    ) -> Iterator[Move]:
        """`origins` has the pristine values, and `infos` the base's tensors, by views' names."""
        done = set()
        for first, delta in deltas.items():
            if (held := self._held[first]).weight in done:
                continue
            done.add(held.weight)
            source, box = self._in_model(held, model, origins) or (None, None)
            if source is None or (box and delta.magnitude is not None):
                source, box = self._in_base(held, model, origins, infos, options), None
            elif box is not None:
                shape = held.weight.shape
                delta = delta.part(shape, Box(box[-len(shape) :]))
            made = with_delta(source, delta)
            check_untouched(component.info for component in source.components.values())
            for role, name in held.changing:
                part = None if box else self._part(held, role, name)
                info = made[source.components[role].info.name]
                yield make_move(name, info, part=part, into=model.views[name])

    def _part(self, held: _Held, role: Role, name: str) -> Box | None:
        info = held.weight.components[role].info
        part = self._part_of(name, info)
        return None if part is None or part.shape == info.shape else part

    def _in_model(
        self, held: _Held, model: Target, origins: Mapping[str, Origin]
    ) -> tuple[Encoded, Box | None] | None:
        """The weight, or a box of it, if this rank has all that it takes to encode that."""
        weight, components, parts = held.weight, {}, {}
        for role, component in weight.components.items():
            if len(held.views[role]) != 1 or not _is_sound(model, name := held.views[role][0]):
                return None
            origin = origins.get(name) or Origin(in_memory(name, model.views[name]))
            parts[role] = self._part(held, role, name)
            shape = (parts[role] or component.info).shape
            if (origin.info.dtype, origin.info.shape) != (component.info.dtype, shape):
                return None
            components[role] = replace(component, info=origin.info)
        if not any(parts.values()):
            return replace(weight, components=components), None
        codes, part = weight.components["codes"], parts["codes"]
        if part is None or not lies_as_stored(codes) or weight.arrange or weight.turned:
            return None
        box = codes.served_by(in_three_dimensions(part), weight.stack)
        if box != widened(box, weight.unit(encoding=True), weight.stack):
            return None
        for role, component in components.items():
            needed = component.box_for(box)
            if needed != _box_held(weight.components[role], parts[role]):
                return None
            components[role] = replace(component, shape=needed.shape)
        shape = box.shape[-len(weight.shape) :]
        return replace(weight, shape=shape, components=components, offsets=box.offsets), box

    def _in_base(
        self,
        held: _Held,
        model: Target,
        origins: Mapping[str, Origin],
        infos: Mapping[str, TensorInfo],
        options: Options,
    ) -> Encoded:
        """The whole weight in the checkpoint, which must hold what the model does."""
        components = dict(held.weight.components)
        for role, names in held.views.items():
            if names and names[0] in infos:
                components[role] = replace(components[role], info=infos[names[0]])
        for role, name in held.changing:
            origin, info = origins[name], components[role].info
            if not origin.is_in_memory:  # it was compared as it was kept
                components[role] = replace(components[role], info=origin.info)
                continue
            known = self._compared.get(name)
            if known and known[0]() is origin and known[1] is info:
                continue
            stored, dtype = Origin(info, self._part(held, role, name)), model.views[name].dtype
            moves = [stored.move("stored", dtype), origin.move("own", dtype)]
            if name not in infos or not same_bits(*Executor().load(moves, options).values()):
                raise AdapterError(
                    f"The model has only a part of the blocks of {quote(held.weight.name)}, so an "
                    "adapter needs the rest from the base checkpoint, but that does not hold the "
                    "model's values. Make a LoraSwapper with the right base=."
                )
            self._compared[name] = ref(origin), info
        return replace(held.weight, components=components)


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _box_held(component: Component, part: Box | None) -> Box | None:
    if part is None:
        return Box.whole(component.shape)
    return in_three_dimensions(part) if lies_as_stored(component) else None


def _is_sound(model: Target, name: str) -> bool:
    try:
        model.check_writable(name)
    except MismatchError:
        return False
    return not model.views[name].is_meta
