"""A group of features: where each position of the new list was in the old one."""

import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch

from ..errors import MismatchError, format_names, quote

_MOST_SLOTS = 100_000_000


@dataclass(frozen=True)
class Group:
    name: str
    old_size: int
    origins: torch.Tensor  # for each new position, the old one, or -1
    kept: list[str]
    added: list[str]
    dropped: list[str]

    @property
    def grows(self) -> bool:
        """Whether any position needs a value."""
        return len(self.kept) < len(self.origins)


def parse_group(name: str, lists: Any) -> Group:
    if not isinstance(lists, tuple | list) or len(lists) != 2:
        raise TypeError(f"the group {name!r} must be a pair: the old names, and the new names")
    old, new = (_names(name, *side) for side in zip(("old", "new"), lists, strict=True))
    group = match(name, old, new)
    if group.added and group.dropped:
        _warn_of_respelling(group)
    return group


def match(name: str, old: Sequence[str | None], new: Sequence[str | None]) -> Group:
    """None stands for a position that has no name, such as padding. It matches nothing."""
    if not new:
        raise MismatchError(f"The new list of the group {quote(name)} is empty.")
    _positions(name, "new", new)
    before = _positions(name, "old", old)
    origins = np.fromiter((before.get(feature, -1) for feature in new), np.int64, len(new))
    stays = np.zeros(len(old), bool)
    stays[origins[origins >= 0]] = True
    kept, added = _chosen(new, origins >= 0), _chosen(new, origins < 0)
    if not kept:
        warnings.warn(
            f"The old and new lists of the group {quote(name)} have nothing in common, so none of "
            f"its trained values is kept. They start {format_names(list(map(str, old[:3])))} and "
            f"{format_names(list(map(str, new[:3])))}.",
            stacklevel=2,
        )
    return Group(name, len(old), torch.from_numpy(origins), kept, added, _chosen(old, ~stays))


def _chosen(names: Sequence[str | None], mask: Any) -> list[str]:
    return [n for n, chosen in zip(names, mask.tolist(), strict=True) if chosen and n is not None]


def _positions(group: str, side: str, names: Sequence[str | None]) -> dict[str | None, int]:
    positions = dict(zip(names, range(len(names)), strict=True))
    positions.pop(None, None)
    if len(positions) < len(names) - names.count(None):
        repeated = [n for n, count in Counter(names).items() if count > 1 and n is not None]
        raise MismatchError(
            f"The {side} list of the group {quote(group)} repeats {format_names(repeated)}, so a "
            "position cannot be told by its name. Give each feature a name of its own."
        )
    return positions


def _names(group: str, side: str, given: object) -> list[str]:
    """A list of names, or one joined from several such lists and from numbers of slots."""
    where = f"the {side} list of the group {group!r}"
    parts = _listed(where, given)
    if not any(issubclass(kind, Iterable) and not issubclass(kind, str) for kind in _kinds(parts)):
        return _flat(where, parts)
    names: list[str] = []
    runs = 0
    for part in parts:
        if not _is_number(type(part)):
            names += _flat(where, _listed(f"each part of {where}", part))
        elif 0 <= part <= _MOST_SLOTS:
            # A slot has no name but its place, so it keeps that place within its run.
            names += [f"<slot {runs}:{number}>" for number in range(part)]
            runs += 1
        else:
            raise ValueError(f"{where} cannot have {part:,} slots")
    return names


def _listed(where: str, given: object) -> list[Any]:
    # A set has no order, and a mapping may hold other positions than its order gives.
    if isinstance(given, str | bytes | Set | Mapping) or not isinstance(given, Iterable):
        raise TypeError(f"{where} must be a list of names in order, not {type(given).__name__}")
    return list(given.tolist() if isinstance(given, np.ndarray | torch.Tensor) else given)


def _flat(where: str, names: list[Any]) -> list[str]:
    kinds = _kinds(names)
    if all(issubclass(kind, str) for kind in kinds):
        return names
    if all(map(_is_number, kinds)):  # features that go by numeric ids
        return list(map(str, names))
    odd = next(name for name in names if not isinstance(name, str))
    raise TypeError(
        f"{where} holds {odd!r}, which is not a name. A number of slots goes beside the lists of "
        "names, as in [continuous, binary, 100]"
    )


def _kinds(values: list[Any]) -> set[type]:
    return set(map(type, values))


def _is_number(kind: type) -> bool:
    return kind is not bool and issubclass(kind, Integral)


def _warn_of_respelling(group: Group) -> None:
    def folded(name: str) -> str:
        if not name.isascii():  # such as a space of no width
            name = "".join(c for c in name if unicodedata.category(c) != "Cf")
        return unicodedata.normalize("NFKC", name).casefold().strip(" \t\"',;")

    dropped = {folded(name): name for name in group.dropped}
    if twin := next((name for name in group.added if folded(name) in dropped), None):
        warnings.warn(
            f"The group {quote(group.name)} drops {dropped[folded(twin)]!a} and adds {twin!a}. If "
            "they are one feature, spell it the same way in both lists to keep its values.",
            stacklevel=2,
        )
