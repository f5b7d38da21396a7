"""`save`: tensors in memory, on any device, to a checkpoint."""

import os
from collections.abc import Mapping

import torch

from ..bits import is_wrapper
from ..catalog import in_memory
from ..errors import CheckpointError
from ..formats.discovery import named_by_config
from ..formats.memory import why_unloadable
from ..lora.files import ADAPTER_CONFIG
from ..lora.keys import are_factors
from ..plan.moves import make_move
from ..plan.options import parse_options
from ..sources import LocalFolder, Source
from .contents import OutputCheckpoint, OutputTensor
from .destination import OutputPath
from .guard import Inputs
from .layout import ADAPTER, opens_as, stem_among
from .safetensors import DEFAULT_SHARD_SIZE, parse_size
from .writing import parse_metadata, warn_of_partial_modelspec, write


def save(
    tensors: Mapping[str, torch.Tensor],
    dest: Source,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    overwrite: bool = False,
) -> None:
    """Writes every name that it is given, tied or not. A kill leaves the old model or the new.

    `dest` is a .safetensors or .weights.h5 file, or else a folder of safetensors shards.
    In a folder, only the weights are written or replaced; all else is left alone.
    """
    if not isinstance(tensors, Mapping):
        raise TypeError(
            f"tensors must be a mapping, such as model.state_dict(), not {type(tensors).__name__}"
        )
    destination = OutputPath(dest, overwrite, weights_only=True)
    shard_bytes, stated = parse_size(max_shard_size), parse_metadata(metadata, destination)
    entries = [_entry(name, tensor) for name, tensor in tensors.items()]
    contents = OutputCheckpoint(entries, parse_options(), stated, stem=_stem(destination, tensors))
    destination.check(Inputs(), contents.stem)
    warn_of_partial_modelspec(stated, contents)
    write(contents, destination, shard_bytes)


def _stem(destination: OutputPath, tensors: Mapping[str, torch.Tensor]) -> str:
    """The weights get the name that the folder's library looks for."""
    if destination.suffix or not (destination.is_local and os.path.isdir(destination.name)):
        return "model"
    folder = LocalFolder(destination.name)
    names, model = folder.names(), opens_as(folder.name)
    if are_factors(tensors) and any(n.startswith((ADAPTER, ADAPTER_CONFIG)) for n in names):
        return ADAPTER
    others = [name for name in names if not name.startswith(ADAPTER)]
    if len(others) < len(names) and not model:
        raise CheckpointError(
            f"{folder.name} holds an adapter, but the tensors are not LoRA factors, so lora= and "
            "PEFT would still read the old ones. Write to another folder, or name the file."
        )
    if named := named_by_config(folder):
        raise CheckpointError(
            f"The config in {folder.name} names {named} as the weights, so the new ones would not "
            "be read. Save to that file, or remove transformers_weights from the config."
        )
    return stem_among(model or others)


def _entry(name: object, tensor: object) -> OutputTensor:
    if not isinstance(name, str):
        raise TypeError(f"a tensor's name must be a str, not {name!r}")
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name!r} is a {type(tensor).__name__}, not a tensor")
    if is_wrapper(tensor):
        raise ValueError(f"{name!r} is not a plain tensor; make one of it, as with full_tensor()")
    if cause := why_unloadable(tensor):
        raise ValueError(f"{name!r} {cause}")
    move = make_move(name, in_memory(name, tensor))
    return OutputTensor(move, move.shape)
