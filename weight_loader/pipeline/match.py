"""Which of a checkpoint's tensors goes to which of a model's."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch

from ..catalog import Catalog, NameIndex, TensorInfo, in_memory
from ..target import Model, Scope, Target
from .options import Options
from .selection import rename, select


@dataclass(frozen=True)
class Match:
    source: str
    target: Target  # as much of the model as the selection concerns
    pairs: dict[str, TensorInfo]  # by the model's name, in read order
    unexpected: list[str]
    beside: set[str]  # those of them that are no part of a model, such as an optimizer's state
    expected: list[str]  # the model's names that the selection covers


def match(catalog: Catalog, model: Model, options: Options) -> Match:
    catalog = catalog.with_unlisted
    selected = select(catalog, options)
    infos, names = rename(selected, options)
    pairs = dict(zip(names, infos, strict=True))
    skipped = {info.name for info in selected} - {info.name for info in infos}
    prefixes = _model_prefixes(pairs, options)
    if isinstance(options.names, tuple):
        target = Target(model, Scope((), names))
    else:
        target = Target(model, None if prefixes is None else Scope(prefixes, names))
    tensors = target.tensors | target.transient
    covered = [
        name
        for name in _under(tensors, prefixes)
        if name in pairs or _is_named(name, tensors[name], catalog, options)
    ]
    spare = [name for name in pairs if name not in target.tensors]
    unexpected = [name for name in spare if pairs[name].name not in catalog.unlisted]
    files = [file for file in catalog.files if file.beside]
    return Match(
        catalog.name,
        target,
        {name: info for name, info in pairs.items() if name in target.tensors},
        unexpected,
        {name for name in unexpected if any(pairs[name].name in file.beside for file in files)},
        [name for name in covered if name not in skipped],
    )


def _is_named(name: str, tensor: torch.Tensor, catalog: Catalog, options: Options) -> bool:
    """Whether `names` would take a tensor of the model, if the checkpoint had it."""
    if options.names is None:
        return True
    # A predicate knows the checkpoint's names, and `rename` cannot be run backwards.
    if not callable(options.names) or options.rename or name in catalog.tensors:
        return False
    try:
        return bool(options.names(in_memory(name, tensor)))
    except LookupError:  # it looks names up in a table of the checkpoint's
        return False


def _model_prefixes(pairs: Mapping[str, TensorInfo], options: Options) -> Collection[str] | None:
    """Prefixes are the checkpoint's. Where `rename` changed what they match, follow it."""
    if options.prefixes is None or not options.rename:
        return options.prefixes
    new_name = {info.name: name for name, info in pairs.items()}
    stored = NameIndex(new_name)
    return {
        ("." + new_name[old]).removesuffix(old[len(prefix) :])[1:] if prefix else ""
        for prefix in options.prefixes
        for old in stored.under(prefix)
    }


def _under(names: Collection[str], prefixes: Collection[str] | None) -> Collection[str]:
    if prefixes is None:
        return names
    index = NameIndex(names)
    covered = {name for prefix in prefixes for name in index.under(prefix)}
    return [name for name in names if name in covered]
