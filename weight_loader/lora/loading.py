"""`lora=` on a checkpoint: which tensors a load delivers, or a model takes, with which deltas."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from ..catalog import Catalog, TensorInfo, in_memory
from ..delta import Delta
from ..errors import AdapterError, quote
from ..fill.match import Match
from ..plan.options import Options
from ..sources import Location
from ..target import Target, Ties
from ..target.transformers import transformers_in
from .base import Slot, Stored, diffusers_config, of_checkpoint
from .binding import bind
from .files import Mix, open_mix
from .mixing import combine, deltas_for
from .orientation import lies_transposed


@dataclass(frozen=True)
class AdaptedCatalog:
    catalog: Catalog  # with the other names of a tensor that the adapters untie
    deltas: dict[str, Delta]
    untied: list[str]  # all the names of such tensors
    mix: Mix = field(default_factory=list)


@dataclass(frozen=True)
class _Pairing:
    """A model's tensors, in the checkpoint's terms."""

    keys: dict[str, str]  # for each of the model's names that is or may be filled, the base's
    sources: dict[str, TensorInfo]  # and what fills it
    added: dict[str, Slot]  # what only the model has
    ties: Ties


@dataclass(frozen=True)
class _Binding:
    """A mix's deltas for a whole checkpoint, and what they assume of the model."""

    catalog: Catalog
    stored: Stored
    deltas: dict[str, Delta]
    ties: Ties
    transposed: frozenset[str]

    def holds_for(self, pairing: _Pairing, model: Target) -> bool:
        return self.ties.agree(pairing.ties, pairing.keys.values()) and all(
            lies_transposed(model.owner(name)) in (None, key in self.transposed)
            for name, key in pairing.keys.items()
            if key in self.deltas and self.deltas[key].terms and key.endswith("weight")
        )


@dataclass
class _Recent:
    mix: Mix
    catalog: AdaptedCatalog | None = None
    binding: _Binding | None = None


class Fuser:
    """Binds `lora=` to one checkpoint.

    After a load of a part, it keeps the adapters and their deltas for the next part. So loading
    layer by layer reads and binds them once.
    """

    def __init__(self, catalog: Catalog, location: Location) -> None:
        self._catalog, self._location = catalog, location
        self._recent = _Recent([])

    @cached_property
    def stored(self) -> Stored:
        return of_checkpoint(self._catalog, self._location)

    def forget(self) -> None:
        self._recent = _Recent([])

    def _open(self, options: Options) -> _Recent:
        recent = self._recent
        mix = open_mix(options.lora, [adapter for adapter, _ in recent.mix])
        if mix != recent.mix:
            recent = _Recent(mix)
        if mix:
            is_part = options.prefixes is not None or options.names is not None
            self._recent = recent if is_part else _Recent([])
        return recent

    def adapt_catalog(self, options: Options) -> AdaptedCatalog:
        if not (recent := self._open(options)).mix:
            return AdaptedCatalog(self._catalog, {}, [])
        recent.catalog = recent.catalog or adapt_catalog(self._catalog, self.stored, recent.mix)
        return recent.catalog

    def adapt_match(self, found: Match, options: Options) -> tuple[Match, dict[str, Delta]]:
        """Binds to the whole checkpoint, with what the model knows of types and ties.

        The deltas go by the model's names.
        """
        if not (recent := self._open(options)).mix:
            return found, {}
        if (binding := recent.binding) and binding.catalog is found.catalog:
            stored = binding.stored
        else:
            binding, is_own = None, found.catalog is self._catalog
            stored = self.stored if is_own else of_checkpoint(found.catalog, self._location)
        selected = {info.name for info in found.pairs.values()}
        # An alias may be anywhere in the model, and a dict's other names tell whose part it is.
        if not found.target.is_module or selected.intersection(stored.aliases.values()):
            found = replace(found, target=found.target.whole())
        pairing = _pair(stored, found)
        if binding is None or not binding.holds_for(pairing, found.target):
            binding = _bind(recent.mix, stored, replace(found, target=found.target.whole()))
            # What only this model has says nothing of the next.
            is_general = binding.deltas.keys().isdisjoint(pairing.added.keys() - pairing.sources)
            recent.binding = binding if is_general else None
        is_rank = options.slices is not None or bool(found.target.boxes)
        _check_ties(stored, found, pairing, binding.deltas, is_rank)
        return _with_deltas(stored, found, pairing, binding.deltas)


def adapt_catalog(catalog: Catalog, stored: Stored, mix: Mix) -> AdaptedCatalog:
    deltas = deltas_for(mix, stored.base)
    untied = stored.base.ties.broken_by(deltas)
    # One flag in the config stands for all ties, so an untied model needs every name.
    tensors = {
        name: resized(info, deltas.get(name))
        for name, info in stored.tensors.items()
        if untied or name not in stored.aliases
    }
    return AdaptedCatalog(replace(catalog, tensors=tensors), deltas, untied, mix)


def resized(info: TensorInfo, delta: Delta | None) -> TensorInfo:
    """Where an adapter brings a larger vocabulary, `slices` must see the new shape."""
    if delta is None or delta.base is None or delta.base.shape == info.shape:
        return info
    # Only its description is used: the move takes the values from the delta.
    size = info.nbytes // max(1, info.shape[0]) * len(delta.base)
    return replace(info, shape=tuple(delta.base.shape), nbytes=size)


def _pair(stored: Stored, found: Match) -> _Pairing:
    model, slots = found.target, stored.base.slots
    keys = {name: info.name for name, info in found.pairs.items()}
    sources, selected = dict(found.pairs), set(keys.values())
    for alias, name in stored.aliases.items():
        if alias in model.tensors and alias not in keys and name in selected:
            keys[alias], sources[alias] = alias, stored.tensors[name]
    added: dict[str, Slot] = {}
    groups = [] if model.is_module else list(stored.base.ties)
    for names in model.ties:
        if known := [keys[n] for n in names if n in keys] or [n for n in names if n in slots]:
            groups.append([keys.get(name, name) for name in names])
            added |= {key: slots[known[0]] for key in groups[-1] if key not in slots}
    sources = model.ties.spread(sources)
    keys |= {name: name for name in sources if name not in keys}
    # The adapter may bring a head that the checkpoint lacks.
    for name in found.expected if model.is_module else ():
        if name in model.tensors and not (name in slots or name in added or name in keys):
            tensor, keys[name] = model.tensors[name], name
            added[name] = Slot(tuple(tensor.shape), tensor.dtype)
    return _Pairing(keys, sources, added, Ties(groups, stored.base.ties.is_complete))


def _bind(mix: Mix, stored: Stored, found: Match) -> _Binding:
    model, pairing = found.target, _pair(stored, found)
    slots = {**stored.base.slots, **pairing.added}
    for name in model.tensors if model.is_module else ():
        if slot := slots.get(key := pairing.keys.get(name, name)):
            slots[key] = Slot(slot.shape, slot.dtype, model.owner(name))
    base = replace(stored.base, slots=slots, ties=pairing.ties)
    if all(name == key for name, key in pairing.keys.items()):
        diffusers = base.diffusers or diffusers_config(model.model)
        base = replace(base, model=transformers_in(model.model), diffusers=diffusers)
    bounds = [(bind(adapter, base), strength) for adapter, strength in mix]
    transposed = frozenset(name for bound, _ in bounds for name in bound.transposed)
    return _Binding(found.catalog, stored, combine(bounds), pairing.ties, transposed)


def _check_ties(
    stored: Stored, found: Match, pairing: _Pairing, deltas: Mapping[str, Delta], is_rank: bool
) -> None:
    ties = stored.base.ties.touching(info.name for info in found.pairs.values())
    if not found.target.is_module:
        held = {pairing.keys.get(name, name) for name in found.target.tensors}
        own = {key: deltas[key] for key in ties.with_twins(pairing.keys.values()) if key in deltas}
        ties.check_views(own, held, stored.base.slots, is_rank)
        return
    for alias, name in stored.aliases.items():
        is_lost = alias in ties and alias in deltas and alias not in pairing.keys.values()
        if is_lost and Ties([[name, alias]]).broken_by(deltas):
            raise AdapterError(
                f"The adapter changes {quote(alias)}, which {found.source} ties to {quote(name)} "
                "and the model lacks. Give the model a tensor of that name."
            )


def _with_deltas(
    stored: Stored, found: Match, pairing: _Pairing, bound: Mapping[str, Delta]
) -> tuple[Match, dict[str, Delta]]:
    deltas = {name: bound[key] for name, key in pairing.keys.items() if key in bound}
    untied = {*pairing.ties.broken_by(bound), *stored.base.ties.broken_by(bound)}
    pairs = {}
    for name, key in pairing.keys.items():
        delta, source = deltas.get(name), pairing.sources.get(name)
        if source is not None and (name in found.pairs or key in untied):
            pairs[name] = resized(source, delta)
        elif source is None and delta is not None and delta.base is not None:
            pairs[name] = in_memory(name, delta.base)
    # A module's own loading code may yet take one of these.
    deltas |= {n: bound[i.name] for n, i in found.spare.items() if i.name in bound}
    return replace(found, pairs=pairs), deltas
