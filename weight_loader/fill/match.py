"""Which of a checkpoint's tensors goes to which of a model's."""

import weakref
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch

from ..catalog import Catalog, NameIndex, TensorInfo, in_memory
from ..errors import MismatchError, format_names, quote
from ..plan.options import Options
from ..plan.selection import rename, select
from ..target import Model, Scope, Target
from ..target.names import unwrapped
from ..target.transformers import transformers_in
from .restack import Restacked, restack


@dataclass(frozen=True)
class Match:
    catalog: Catalog  # under the model's names, where transformers' rules were needed
    target: Target  # as much of the model as the selection concerns
    pairs: dict[str, TensorInfo]  # by the model's name, in read order
    spare: dict[str, TensorInfo]  # selected, but not in the model
    beside: set[str]  # those of them that are no part of a model, such as an optimizer's state
    expected: list[str]  # the model's names that the selection covers
    prefixes: Collection[str] | None  # the model's that it covers wholly; None for all

    @property
    def unexpected(self) -> list[str]:
        return [name for name, info in self.spare.items() if info.name not in self.catalog.unlisted]

    @property
    def is_whole(self) -> bool:
        return self.prefixes is None

    def covers(self, name: str) -> bool:
        """Whether the selection would take a name that neither side lists."""
        return bool(_under([name], self.prefixes))

    @property
    def source(self) -> str:
        return self.catalog.name


class Matcher:
    """Matches one checkpoint. It asks a model for its rules once, however many parts are filled."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog.with_unlisted
        self._last: tuple[weakref.ref[object], Restacked | None] | None = None

    def _restacked(self, model: Model, options: Options) -> Restacked | None:
        if transformers_in(model) is None:
            return None
        is_part, last = options.prefixes is not None or options.names is not None, self._last
        if not (is_part and last and last[0]() is model):
            last = weakref.ref(model), restack(self._catalog, model)
        self._last = last if is_part else None
        return last[1]

    def match(self, model: Model, options: Options) -> Match:
        catalog, selected = self._catalog, select(self._catalog, options)
        infos, names = rename(selected, options)
        pairs, keys = dict(zip(names, infos, strict=True)), [info.name for info in infos]
        skipped = {info.name for info in selected}.difference(keys)
        new_names, named = dict(zip(keys, names, strict=True)), catalog
        # One who gives new names, or parts, has laid the tensors out for this model already.
        if names == keys and options.slices is None and (found := self._restacked(model, options)):
            pairs, named = _restacked_pairs(found, pairs), found.catalog
            new_names = {key: found.names.get(key, [key])[0] for key in keys}
            skipped = {name for key in skipped for name in found.names.get(key, ())}
        prefixes = _model_prefixes(new_names, options)
        if isinstance(options.names, tuple):
            target = Target(model, Scope((), pairs))
        else:
            target = Target(model, None if prefixes is None else Scope(prefixes, pairs))
        if not target.tensors.keys() >= pairs.keys():
            target = target if target.is_module else target.whole()
            twins = _rewrapped(pairs, target, catalog)
            pairs = {twins.get(name, name): info for name, info in pairs.items()}
            prefixes = _model_prefixes({k: twins.get(n, n) for k, n in new_names.items()}, options)
        pairs = target.spread(pairs)
        tensors = target.tensors | target.transient
        covered = [
            name
            for name in _under(tensors, prefixes)
            if name in pairs or _is_named(name, tensors[name], named, options)
        ]
        spare = {
            name: info
            for name, info in pairs.items()
            if name not in target.tensors and name not in target.offered
        }
        files = [file for file in catalog.files if file.beside]
        return Match(
            named,
            target,
            {name: info for name, info in pairs.items() if name in target.tensors},
            spare,
            {name for name in spare if any(spare[name].name in file.beside for file in files)},
            [name for name in covered if name not in skipped],
            prefixes if options.names is None else (),
        )


def _restacked_pairs(found: Restacked, pairs: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
    names = dict.fromkeys(name for key in pairs for name in found.names.get(key, ()))
    for name in names:
        if left := [key for key in found.keys[name] if key not in pairs]:
            raise MismatchError(
                f"The model's {quote(name)} is made of several tensors of {found.catalog.name}, "
                f"but the selection leaves out {format_names(left, 4)}. Select all of them."
            )
    return {name: found.catalog.tensors[name] for name in names}


def _rewrapped(pairs: Collection[str], target: Target, catalog: Catalog) -> dict[str, str]:
    """The model's name for each that differs from it only by torch's wrappers."""
    theirs, ours = defaultdict(list), defaultdict(list)
    for name in target.tensors:
        if name not in pairs and name not in catalog.tensors:
            theirs[unwrapped(name)].append(name)
    for name in pairs:
        if name not in target.tensors:
            ours[unwrapped(name)].append(name)
    return {
        own[0]: theirs[bare][0] for bare, own in ours.items() if len(own) == len(theirs[bare]) == 1
    }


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


def _model_prefixes(new_names: Mapping[str, str], options: Options) -> Collection[str] | None:
    """Prefixes are the checkpoint's. Where what they match has a new name, follow it."""
    if options.prefixes is None:
        return None
    stored = NameIndex(new_names)
    return {
        ("." + new_names[old]).removesuffix(old[len(prefix) :])[1:] if prefix else ""
        for prefix in options.prefixes
        for old in stored.under(prefix)
    }.union(() if options.rename else options.prefixes)


def _under(names: Collection[str], prefixes: Collection[str] | None) -> Collection[str]:
    if prefixes is None:
        return names
    index = NameIndex(names)
    covered = {name for prefix in prefixes for name in index.under(prefix)}
    return [name for name in names if name in covered]
