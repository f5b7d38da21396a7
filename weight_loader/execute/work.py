"""What the executor asks of a device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch

from ..box import Shape
from ..delta import Delta
from ..plan.reads import Integers, Reads


@dataclass(frozen=True)
class Work:
    """One window, with its memory. Segments and maps go by a tensor's place in `targets`."""

    first: int  # the number of its first move
    targets: list[torch.Tensor]  # dense
    reads: list[Reads]  # aimed at them
    deltas: dict[int, Delta]  # each with terms, and with DoRA already turned into a scale
    resident: dict[int, torch.Tensor]  # dense sources that the GPU takes with no read
    last_step: Callable[[], None] | None  # what torch must do once the targets are filled


class Pending(Protocol):
    @property
    def bytes_done(self) -> int: ...

    def wait(self, seconds: float) -> bool:
        """True once the work is complete, for every thread and stream. Raises what failed."""


class Backend(Protocol):
    """One run on one device, used from one thread. Work is waited for in the order it started."""

    @property
    def place(self) -> torch.device: ...

    def allocate(
        self, shapes: list[Shape], dtypes: list[torch.dtype]
    ) -> tuple[list[torch.Tensor], Integers]:
        """New tensors, and their addresses."""

    def start(self, work: Work) -> Pending: ...

    def overflowed(self) -> list[int]:
        """The moves, completed since the last call, in which a finite value became infinite."""

    def close(self) -> None:
        """Stops what is under way. Nothing is written to a target once this returns."""
