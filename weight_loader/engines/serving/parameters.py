"""A model's parameters as vLLM made them, and which of a recording's writes went into each."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from ...target.memory import has_memory
from ...target.recording import Recording, Write, storage_key
from ...target.strided import Strided


@dataclass(eq=False)
class Parameter:
    """A parameter or a buffer. This keeps none of its memory alive."""

    name: str
    module: nn.Module
    leaf: str
    storage: StorageWeakRef
    span: Strided
    dtype: torch.dtype
    writes: list[Write] = field(default_factory=list)

    @property
    def spoiled_by(self) -> str | None:
        return next((write.spoiled_by for write in self.writes if write.spoiled_by), None)

    def is_in_place(self) -> bool:
        now = getattr(self.module, self.leaf, None)
        if not isinstance(now, torch.Tensor) or not has_memory(now):
            return False
        return (storage_key(now), Strided.of(now)) == (self.storage.cdata, self.span)


def parameters_of(model: nn.Module) -> list[Parameter]:
    return [
        Parameter(name, module, leaf, StorageWeakRef(t.untyped_storage()), Strided.of(t), t.dtype)
        for name, module, leaf, t in _own_tensors(model)
    ]


def note_writes(parameters: list[Parameter], recording: Recording) -> None:
    by_storage = defaultdict(list)
    for parameter in parameters:
        size = parameter.dtype.itemsize
        reach = range(parameter.span.offset * size, parameter.span.end * size)
        by_storage[parameter.storage.cdata].append((reach, parameter))
    for write in recording.writes:
        for reach, parameter in by_storage.get(write.storage, ()):
            if write.span.offset * write.dtype.itemsize in reach:
                parameter.writes.append(write)
                break


def _own_tensors(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, torch.Tensor]]:
    """Each tensor once, under the first of its names."""
    seen = set()
    for path, module in model.named_modules():
        for leaf, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and has_memory(tensor) and id(tensor) not in seen:
                seen.add(id(tensor))
                yield f"{path}.{leaf}".lstrip("."), module, leaf, tensor
