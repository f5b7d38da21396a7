"""What is to be written, in no format yet: tensors that the pipeline will deliver, and sidecars."""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import torch

from ..bits import as_bytes
from ..box import Shape
from ..catalog import File
from ..execute import Executor
from ..plan.moves import Move
from ..plan.options import Options

# A config, a tokenizer's file or the like: one to copy, or its new content.
Sidecar = File | bytes


@dataclass(frozen=True, slots=True)
class OutputTensor:
    """One tensor of the output: what a move delivers, after `change` if there is one."""

    move: Move
    shape: Shape
    change: Callable[[torch.Tensor], torch.Tensor] | None = None

    @property
    def name(self) -> str:
        return self.move.name

    @property
    def dtype(self) -> torch.dtype:
        return self.move.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class OutputCheckpoint:
    entries: Sequence[OutputTensor]
    options: Options
    metadata: Mapping[str, str] = field(default_factory=dict)
    sidecars: Mapping[str, Sidecar] = field(default_factory=dict)  # for a folder, by name
    keras: Mapping[str, bytes] = field(default_factory=dict)  # an archive's other members
    stem: str = "model"  # of the weights' file names

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries)


def stream_bytes(
    entries: Sequence[OutputTensor], options: Options
) -> Generator[memoryview, None, None]:
    """Each entry's bytes, in order. Only what the pipeline reads ahead is in memory."""
    with closing(Executor().stream([entry.move for entry in entries], options)) as tensors:
        for entry in entries:
            yield as_bytes(_changed(entry, next(tensors)[1].cpu()))
        next(tensors, None)  # the pipeline's last checks and warnings come as it ends


def _changed(entry: OutputTensor, tensor: torch.Tensor) -> torch.Tensor:
    return tensor if entry.change is None else entry.change(tensor)
