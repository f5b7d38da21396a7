"""A dict of tensors as a source. They stay where they are, and are read when they are loaded."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ..bits import is_wrapper
from ..catalog import Catalog, File, FileCatalog, Memory, TensorInfo, in_memory
from ..errors import CheckpointError, quote
from .module_state import is_extra_state
from .regions import unloadable

Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True, eq=False)
class MemoryFolder:
    """Stands where a checkpoint's folder would. It has no config and no tokenizer."""

    tensors: Tensors
    name = "the dict of tensors"
    remote = False

    def names(self) -> list[str]:
        return []

    def file(self, name: str) -> File:
        raise CheckpointError(f"A dict of tensors has no {name}. Name the model's folder instead.")


class _NoFile:
    """A catalog has at least one file."""

    name, size = MemoryFolder.name, 0

    def read_into(self, offset: int, buffer: memoryview) -> None:
        raise CheckpointError("A dict of tensors has no file to read.")

    def prepare(self) -> File:
        return self


def read(folder: MemoryFolder) -> Catalog:
    """With a DTensor among them, this is a collective call."""
    listed = [(name, value) for name, value in folder.tensors.items() if _is_listed(name, value)]
    tensors = {name: _describe(name, tensor) for name, tensor in listed}
    metadata = getattr(folder.tensors, "_metadata", None) or {}
    file = FileCatalog(
        _NoFile(),
        list(tensors.values()),
        versions={module: own["version"] for module, own in metadata.items() if "version" in own},
        extra_states={n: partial(_given, v) for n, v in folder.tensors.items() if n not in tensors},
    )
    return Catalog(folder.name, tensors, (file,))


def _given(value: object, _: object) -> object:
    return value


def _is_listed(name: object, value: object) -> bool:
    if not isinstance(name, str):
        raise TypeError(f"a tensor's name must be a str, not {name!r}")
    if isinstance(value, torch.Tensor):
        return True
    if is_extra_state(name):  # where a state dict holds any object at all
        return False
    raise TypeError(
        f"{quote(name)} is a {type(value).__name__}, not a tensor; give a flat mapping from names "
        "to tensors, such as model.state_dict()"
    )


def _describe(name: str, tensor: torch.Tensor) -> TensorInfo:
    if cause := why_unloadable(tensor):
        return unloadable(Memory(tensor), name, cause)
    if not _is_dtensor(tensor):
        info = in_memory(name, tensor)
        return replace(info, _layout=partial(_still_there, name, tensor.detach()))
    # Not when it is loaded: ranks may select different tensors, and would wait for each other.
    whole = _gather(tensor)
    version = _version(tensor)
    return replace(in_memory(name, whole), _layout=partial(_gathered, name, whole, tensor, version))


def _is_dtensor(tensor: torch.Tensor) -> bool:
    if not (is_wrapper(tensor) and torch.distributed.is_available()):
        return False
    from torch.distributed.tensor import DTensor  # slow to import

    return isinstance(tensor, DTensor)


def why_unloadable(tensor: Any) -> str | None:
    if _is_dtensor(tensor):
        if tensor.device_mesh.get_coordinate() is None:
            return "is a DTensor on a mesh that this rank is not part of"
        tensor = tensor.to_local()
    if is_wrapper(tensor) or torch.nn.parameter.is_lazy(tensor):
        return f"is a {type(tensor).__name__}, with no plain values: make a plain tensor of it"
    if tensor.is_meta:
        return "is on the meta device, with no data"
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return "is sparse, nested or has a torch.q* dtype: call to_dense() or dequantize() first"
    if _is_freed(tensor) or (hasattr(tensor, "ds_shape") and not tensor.numel()):
        return "has no memory here, as FSDP and ZeRO-3 leave a parameter: gather it first"
    return None


def _is_freed(tensor: torch.Tensor) -> bool:
    return bool(tensor.numel()) and not tensor.untyped_storage().nbytes()


def _gather(tensor: Any) -> torch.Tensor:
    with torch.no_grad():
        whole: torch.Tensor = tensor.full_tensor()
    return whole


def _version(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def _still_there(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if _is_freed(tensor):
        raise _changed(name, "its memory was freed")
    return tensor


def _gathered(
    name: str, whole: torch.Tensor, tensor: torch.Tensor, version: int | None
) -> torch.Tensor:
    if _version(tensor) != version:
        raise _changed(name, "it is a DTensor, and was gathered then")
    return _still_there(name, whole)


def _changed(name: str, sign: str) -> CheckpointError:
    return CheckpointError(
        f"{quote(name)} changed after its dict was opened: {sign}. Open the dict again."
    )
