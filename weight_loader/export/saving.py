"""`save`: tensors in memory, on any device, to a checkpoint."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from ..bits import is_wrapper
from ..catalog import in_memory
from ..formats.keras import ASSETS
from ..lora.files import ADAPTER_CONFIG
from ..lora.keys import are_factors
from ..pipeline.jobs import make_job
from ..pipeline.options import parse_options
from ..sources import LocalFolder, Source
from . import sidecars
from .contents import OutputCheckpoint, OutputTensor
from .destination import OutputPath
from .guard import Inputs, Newcomer
from .occupants import is_of_weights
from .safetensors import DEFAULT_SHARD_SIZE, parse_size
from .writing import parse_metadata, warn_of_partial_modelspec, write


def save(
    tensors: Mapping[str, torch.Tensor],
    dest: Source,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    overwrite: bool = False,
) -> None:
    """Writes every name that it is given, tied or not. `dest` appears whole or not at all.

    `dest` is a .safetensors or .weights.h5 file, or else a folder of safetensors shards.
    In a folder that is overwritten, only the weights are replaced.
    """
    if not isinstance(tensors, Mapping):
        raise TypeError(
            f"tensors must be a mapping, such as model.state_dict(), not {type(tensors).__name__}"
        )
    destination, shard_bytes = OutputPath(dest, overwrite), parse_size(max_shard_size)
    entries = [_entry(name, tensor) for name, tensor in tensors.items()]
    contents = OutputCheckpoint(entries, parse_options(), parse_metadata(metadata, destination))
    place = Path(destination.name)
    is_adapter = os.path.exists(place / ADAPTER_CONFIG) and are_factors(tensors)
    destination.check(Inputs(), Newcomer(is_adapter, is_only_weights=True))
    if destination.is_local and place.is_dir():
        contents = _with_the_rest_of(place, contents)
    warn_of_partial_modelspec(contents.metadata, contents)
    write(contents, destination, shard_bytes)


def _with_the_rest_of(place: Path, contents: OutputCheckpoint) -> OutputCheckpoint:
    """The folder is exchanged whole, so what is to stay goes into the new one."""
    folder = LocalFolder(str(place))
    names = folder.names()
    kept = [name for name in names if not is_of_weights(name)] + folder.names_under(ASSETS)
    files = {name: folder.file(name) for name in kept}
    return replace(contents, kept=files, stem=sidecars.stem_among(names))


def _entry(name: object, tensor: object) -> OutputTensor:
    if not isinstance(name, str):
        raise TypeError(f"a tensor's name must be a str, not {name!r}")
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name!r} is a {type(tensor).__name__}, not a tensor")
    if tensor.is_meta:
        raise ValueError(f"{name!r} is on the meta device, so it has no values to save")
    if (
        is_wrapper(tensor)
        or tensor.layout != torch.strided
        or tensor.is_quantized
        or tensor.is_nested
    ):
        raise ValueError(
            f"{name!r} is sparse, nested, quantised or distributed; make a plain tensor of it "
            "first, as with to_dense(), dequantize() or full_tensor()"
        )
    job = make_job(name, in_memory(name, tensor))
    return OutputTensor(job, job.shape)
