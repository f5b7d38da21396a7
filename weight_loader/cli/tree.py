"""Tensor names as a tree, in which numbered siblings that look alike are shown once."""

import re
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from rich.text import Text

from ..catalog import TensorInfo
from ..dtypes import dtype_name
from ..errors import format_bytes
from .output import plain

_COMPONENT = re.compile(r"[^./]*[./]|[^./]+")
_NUMBER = re.compile(r"([0-9]{1,9})([./]?)")
_MOST_DEPTH = 32


@dataclass
class _Node:
    children: dict[str, "_Node"] = field(default_factory=dict)
    info: TensorInfo | None = None
    nbytes: int = 0

    @cached_property
    def look(self) -> Hashable:
        own = self.info and (self.info.dtype, self.info.shape)
        return own, frozenset((label, child.look) for label, child in self.children.items())


def tree_lines(infos: Iterable[TensorInfo]) -> Iterator[Text]:
    root = _Node()
    for info in infos:
        labels, node = _COMPONENT.findall(info.name) or [""], root
        if len(labels) > _MOST_DEPTH:
            labels[_MOST_DEPTH:] = ["".join(labels[_MOST_DEPTH:])]
        for label in labels:
            node = node.children.setdefault(label, _Node())
            node.nbytes += info.nbytes
        node.info = info
    return _lines(root, "")


def _lines(parent: _Node, indent: str) -> Iterator[Text]:
    entries = _fold(parent)
    for number, (label, node, copies) in enumerate(entries, 1):
        while node.info is None and len(below := _fold(node)) == 1 and copies == 1:
            [(more, node, copies)] = below
            label += more
        last = number == len(entries)
        line = plain(indent + ("└── " if last else "├── "), "dim")
        line = Text.assemble(line, plain(label.rstrip("./"), "bold" if node.children else ""))
        if copies > 1:
            line.append(f"  x{copies}", "magenta")
        if node.info is not None:
            line.append(f"  {dtype_name(node.info.dtype)} {list(node.info.shape)}", "cyan")
        yield line.append(f"  {format_bytes(node.nbytes)}{' each' if copies > 1 else ''}", "dim")
        yield from _lines(node, indent + ("    " if last else "│   "))


def _fold(parent: _Node) -> list[tuple[str, _Node, int]]:
    """Each child's label, the child, and how many siblings it stands for."""
    alike: dict[Hashable, list[tuple[int, str, _Node]]] = {}
    entries = []
    for label, child in parent.children.items():
        if numbered := _NUMBER.fullmatch(label):
            alike.setdefault((numbered[2], child.look), []).append((int(numbered[1]), label, child))
        else:
            entries.append((label, child, 1))
    folded = []
    for group in sorted(alike.values(), key=lambda members: min(n for n, _, _ in members)):
        _, label, child = group[0]
        if len(group) > 1:
            label = f"[{_ranges(sorted(n for n, _, _ in group))}]" + label.lstrip("0123456789")
        folded.append((label, child, len(group)))
    return folded + sorted(entries, key=lambda entry: entry[0])


def _ranges(numbers: list[int]) -> str:
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
