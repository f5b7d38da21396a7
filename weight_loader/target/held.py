"""What was found in a model, and how much of it a load needs."""

from collections.abc import Collection, MutableMapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from ..box import Box
from ..catalog import TensorInfo


@dataclass(frozen=True)
class Scope:
    """The part of a model that a load concerns, by the model's names."""

    prefixes: Collection[str]
    names: Collection[str]


class Entry(NamedTuple):
    """Where a tensor is kept, so that it can be replaced."""

    entries: MutableMapping[str, Any]
    key: str
    module: nn.Module | None = None

    def current(self) -> Any:
        """What is there now. Offloading libraries give a module new tables of entries."""
        if self.module is None:
            return self.entries.get(self.key)
        tables: tuple[Any, ...] = self.module._parameters, self.module._buffers
        return next((table[self.key] for table in tables if self.key in table), None)


@dataclass(frozen=True)
class Held:
    """At least the tensors of a scope, and every name that is tied to one of them."""

    tensors: dict[str, torch.Tensor]
    holders: dict[str, Entry]
    is_whole: bool
    transient: dict[str, torch.Tensor] = field(default_factory=dict)  # no checkpoint holds these
    copies: Collection[str] = ()  # made by state_dict(), so that a write would miss the model
    # Of a recording: which box of what each tensor holds, and why some cannot be written again.
    boxes: dict[str, tuple[TensorInfo, Box]] = field(default_factory=dict)
    obstacles: dict[str, str] = field(default_factory=dict)
