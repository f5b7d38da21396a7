"""`lora=` on a checkpoint: which tensors a load delivers, or a model takes, with which deltas."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import nn

from ..catalog import Catalog, TensorInfo, in_memory
from ..delta import Delta
from ..errors import AdapterError, quote
from ..pipeline.destinations import Destinations
from ..pipeline.fill import Match
from ..sources import Location
from .base import Slot, of_checkpoint
from .files import Mix
from .mixing import deltas_for, is_uneven, splits
from .ties import check_views


def adapt_catalog(
    catalog: Catalog, location: Location, mix: Mix
) -> tuple[Catalog, dict[str, Delta], set[str]]:
    """The catalog gains the other names of a tensor that the adapters untie; the set has all."""
    stored = of_checkpoint(catalog, location)
    deltas = deltas_for(mix, stored.base)
    untied = {name for names in stored.base.ties if is_uneven(names, deltas) for name in names}
    tensors = {
        name: resized(info, deltas.get(name))
        for name, info in stored.tensors.items()
        if name in untied or name not in stored.aliases
    }
    return replace(catalog, tensors=tensors), deltas, untied


def resized(info: TensorInfo, delta: Delta | None) -> TensorInfo:
    """Where an adapter brings a larger vocabulary, `slices` must see the new shape."""
    if delta is None or delta.base is None or delta.base.shape == info.shape:
        return info
    # Only its description is used: the job takes the values from the delta.
    size = info.nbytes // max(1, info.shape[0]) * len(delta.base)
    return replace(info, shape=tuple(delta.base.shape), nbytes=size)


@dataclass(frozen=True)
class AdaptedMatch:
    found: Match
    deltas: Mapping[str, Delta]  # by the model's names
    splits: list[list[str]]


def adapt_match(
    catalog: Catalog, location: Location, mix: Mix, found: Match, model: Destinations, is_rank: bool
) -> AdaptedMatch:
    """Binds to the whole checkpoint, with what the model knows of types and ties."""
    stored = of_checkpoint(catalog, location)
    is_module = isinstance(model.model, nn.Module)
    slots, ties = dict(stored.base.slots), [] if is_module else list(stored.base.ties)
    # For each of the model's names that is or may be filled: its name in the base, and its source.
    keys = {name: info.name for name, info in found.pairs.items()}
    sources = dict(found.pairs)
    selected = set(keys.values())
    for alias, name in stored.aliases.items():
        if alias in model.tensors and alias not in keys and name in selected:
            keys[alias], sources[alias] = alias, catalog.tensors[name]
    for names in model.ties():
        paired = [name for name in names if name in sources]
        known = [keys[name] for name in paired] or [name for name in names if name in slots]
        for name in names if known else ():
            slots.setdefault(keys.get(name, name), slots[known[0]])
            if paired:
                keys.setdefault(name, name)
                sources.setdefault(name, sources[paired[0]])
        if known:
            ties.append([keys.get(name, name) for name in names])
    # The adapter may bring a head that the checkpoint lacks.
    for name in found.expected if is_module else ():
        if name in model.tensors and name not in slots and name not in keys:
            tensor, keys[name] = model.tensors[name], name
            slots[name] = Slot(tuple(tensor.shape), tensor.dtype)
    owners = {keys.get(name, name): model.owner(name) for name in model.tensors}
    slots = {key: replace(slot, module=owners.get(key)) for key, slot in slots.items()}

    bound = deltas_for(mix, replace(stored.base, slots=slots, ties=ties))
    if not is_module:
        held = {keys.get(name, name) for name in model.tensors}
        loading = [names for names in stored.base.ties if selected.intersection(names)]
        check_views(replace(stored.base, slots=slots, ties=loading), held, bound, is_rank)
    for alias, name in stored.aliases.items() if is_module else ():
        changed = alias in bound and is_uneven([name, alias], bound)
        if changed and name in selected and alias not in keys.values():
            raise AdapterError(
                f"The adapter changes {quote(alias)}, which {catalog.name} ties to {quote(name)} "
                "and the model lacks. Give the model a tensor of that name."
            )
    deltas = {name: bound[key] for name, key in keys.items() if key in bound}
    uneven = {
        key for names in [*ties, *stored.base.ties] if is_uneven(names, bound) for key in names
    }
    pairs = {}
    for name, key in keys.items():
        delta = deltas.get(name)
        if name in found.pairs or (name in sources and key in uneven):
            pairs[name] = resized(sources[name], delta)
        elif name not in sources and delta is not None and delta.base is not None:
            pairs[name] = in_memory(name, delta.base)
    return AdaptedMatch(replace(found, pairs=pairs), deltas, splits(model, deltas))
