"""What the pipeline asks of a device."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import torch

from ..box import Shape
from ..delta import Delta
from ..plan import Integers, Reads


@dataclass(frozen=True)
class Transfer:
    """Planned reads, aimed at dense tensors. The maps go by a tensor's place in `targets`."""

    plan: Reads
    targets: list[torch.Tensor]
    deltas: dict[int, Delta]  # each with factors, and with DoRA already turned into a scale
    resident: dict[int, torch.Tensor]  # dense sources that are on this GPU, and so have no reads


class Pending(Protocol):
    @property
    def bytes_done(self) -> int: ...

    def wait(self, seconds: float) -> bool:
        """True once the targets are complete, for every thread and stream. Raises what failed."""

    def overflowed(self) -> Iterable[int]:
        """The targets in which a finite value became infinite."""


class Device(Protocol):
    """Used from one thread. Transfers are waited for in the order that they were started."""

    @property
    def place(self) -> torch.device: ...

    def allocate(
        self, shapes: list[Shape], dtypes: list[torch.dtype]
    ) -> tuple[list[torch.Tensor], Integers]:
        """New tensors, and their addresses."""

    def start(self, transfer: Transfer) -> Pending: ...

    def close(self) -> None:
        """Stops what is under way. Nothing is written to a target once this returns."""
