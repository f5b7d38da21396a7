"""`warm_start`: a checkpoint for a model whose input features or vocabulary changed."""

import operator
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .. import checkpoint
from ..box import Shape
from ..catalog import Catalog
from ..errors import MismatchError, format_names, quote
from ..export import sidecars, tensorflow
from ..export.contents import OutputTensor
from ..export.destination import OutputPath
from ..export.layout import KERAS_WEIGHTS
from ..export.safetensors import DEFAULT_SHARD_SIZE, parse_size
from ..export.writing import carried, check_destination, warn_of_left_out, write
from ..plan.options import parse_options
from ..sources import Source
from .features import Group, parse_group
from .tensors import FILLS, Remap
from .tokenizers import read_tokenizer
from .unmoved import warn_of_optimizer, warn_of_ties
from .vocabulary import GROUP, plan_vocabulary, warn_of_other_tokenizer


@dataclass(frozen=True)
class WarmStartReport:
    """The names that each group kept, added and dropped, and each moved tensor's new shape."""

    kept: dict[str, list[str]] = field(repr=False)
    added: dict[str, list[str]] = field(repr=False)
    dropped: dict[str, list[str]] = field(repr=False)
    shapes: dict[str, Shape]

    def __str__(self) -> str:
        return "\n".join(
            f"{group}: {len(kept):,} kept, {len(self.added[group]):,} added, "
            f"{len(self.dropped[group]):,} dropped"
            for group, kept in self.kept.items()
        )


def warm_start(
    source: Source,
    dest: Source,
    features: Mapping[str, tuple[Any, Any]] | None = None,
    tensors: Mapping[str, Mapping[int, str]] | None = None,
    fill: Mapping[str, str] | None = None,
    seed: int = 0,
    overwrite: bool = False,
    *,
    vocabulary: tuple[Source, Source] | None = None,
) -> WarmStartReport:
    """Copies a checkpoint, moving the values of each feature to its new position.

    `features` gives each group's old and new names, and `tensors` the axes that follow each group.
    New positions are drawn from `seed`, unless `fill` says "zeros", "ones" or "mean".
    `vocabulary` is an old and a new tokenizer, which the embedding and output rows follow.
    """
    destination = OutputPath(dest, overwrite)
    if isinstance(seed, bool) or not hasattr(seed, "__index__"):
        raise TypeError(f"seed must be an int, not {seed!r}")
    if not (vocabulary is None or (isinstance(vocabulary, tuple | list) and len(vocabulary) == 2)):
        raise TypeError("vocabulary must be a pair: the old tokenizer, and the new one")
    lists, fills = _mapping("features", features), _mapping("fill", fill)
    if not (lists or vocabulary):
        raise ValueError("there is nothing to move; give features and tensors, or a vocabulary")
    if vocabulary and GROUP in lists:
        raise ValueError(f"{GROUP!r} is the tokenizers' group; give yours another name")

    with checkpoint.open(source) as opened:
        catalog, options = opened._catalog, parse_options()
        axes = _parse_axes(_mapping("tensors", tensors), catalog)
        groups = {name: parse_group(name, pair) for name, pair in lists.items()}
        contents = carried(opened, [], options)
        check_destination(destination, opened, contents, vocabulary or ())
        if vocabulary:
            advice = "Name the model's own with --old-tokenizer (the first of vocabulary=)."
            old = read_tokenizer(vocabulary[0], advice)
            new = read_tokenizer(vocabulary[1], "Name a file, folder or hub id that has one.")
            if vocabulary[0] != source:
                warn_of_other_tokenizer(source, old)
            config = sidecars.read(contents.sidecars, sidecars.CONFIG)
            found = plan_vocabulary(old, new, catalog, config, axes)
            groups[GROUP] = found.group
            axes |= {name: {axis: GROUP} for name, axis in found.axes.items()}
            contents = replace(contents, sidecars=found.carry(contents.sidecars))
        remaps = _plan_remaps(catalog, groups, axes, fills, operator.index(seed))
        entries = [
            OutputTensor(
                move, remap.shape if (remap := remaps.get(move.name)) else move.shape, remap
            )
            for move in opened._moves(options)
        ]
        contents = replace(contents, entries=entries)

        warn_of_optimizer(catalog, remaps)
        warn_of_ties(opened, remaps)
        if destination.suffix is None and tensorflow.is_bundle(catalog):
            tensorflow.write(contents, destination, catalog, opened._location.folder)
        else:
            resized = any(remap.shape != remap.info.shape for remap in remaps.values())
            if resized and contents.keras and destination.suffix != KERAS_WEIGHTS:
                warnings.warn(
                    f"The Keras config in {destination.name} still gives the old shapes. Build the "
                    "new model, and fill it with load_weights.",
                    stacklevel=2,
                )
            warn_of_left_out(opened, contents, destination)
            write(contents, destination, parse_size(DEFAULT_SHARD_SIZE))
    return WarmStartReport(
        kept={name: group.kept for name, group in groups.items()},
        added={name: group.added for name, group in groups.items()},
        dropped={name: group.dropped for name, group in groups.items()},
        shapes={name: remap.shape for name, remap in remaps.items()},
    )


def _mapping(what: str, value: object) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping | None):
        raise TypeError(f"{what} must be a mapping, not {type(value).__name__}")
    return value or {}


def _parse_axes(tensors: Mapping[str, Any], catalog: Catalog) -> dict[str, dict[int, str]]:
    parsed: dict[str, dict[int, str]] = {}
    for name, given in tensors.items():
        catalog.check_has(name, "tensors")
        info, parsed[name] = catalog.tensors[name], {}
        pairs = given.items() if isinstance(given, Mapping) else ()
        if not pairs or not all(hasattr(a, "__index__") and isinstance(g, str) for a, g in pairs):
            raise TypeError(f'{name!r} must map axes to groups, as in {{0: "group"}}: {given!r}')
        for axis, group in given.items():
            if not -len(info.shape) <= axis < len(info.shape):
                raise MismatchError(
                    f"{quote(name)} in {info.file} has no axis {axis}: its shape is "
                    f"{list(info.shape)}."
                )
            if parsed[name].setdefault(int(axis) % len(info.shape), group) != group:
                raise ValueError(f"axis {axis} of {name!r} is given two groups")
    return parsed


def _plan_remaps(
    catalog: Catalog,
    groups: Mapping[str, Group],
    axes: Mapping[str, Mapping[int, str]],
    fills: Mapping[str, str],
    seed: int,
) -> dict[str, Remap]:
    for name, fill in fills.items():
        catalog.check_has(name, "fill")
        if fill not in FILLS:
            raise ValueError(f"the fill of {name!r} must be {', '.join(FILLS)}, not {fill!r}")
        if name not in axes:
            raise ValueError(
                f"fill names {name!r}, but tensors does not say which group it follows"
            )
    remaps = {}
    for name, own in axes.items():
        if unknown := [group for group in own.values() if group not in groups]:
            raise ValueError(
                f"{name!r} follows {unknown[0]!r}, but the groups are {format_names(groups)}"
            )
        followed = {axis: groups[group] for axis, group in own.items()}
        remaps[name] = Remap(catalog.tensors[name], followed, fills.get(name), seed)
        remaps[name].check()
    if not remaps:
        raise ValueError('no tensor follows a group; name one, as in {"name": {0: "group"}}')
    used = {group for own in axes.values() for group in own.values()}
    if unused := [name for name in groups if name not in used]:
        warnings.warn(f"No tensor follows the group {format_names(unused)}.", stacklevel=3)
    return remaps
