"""From a source to a catalog. A format only says where each tensor's bytes are."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..catalog import Catalog, FileCatalog, TensorInfo
from ..errors import CheckpointError, quote
from ..sources import Folder, Location, Source, resolve_all
from ..waiting import concurrently
from . import dcp, dcp_shards, keras, memory, pytorch, safetensors, tensorflow
from .archive import ZIP_MAGIC
from .checks import read_start
from .discovery import (
    DCP_DATA,
    DCP_METADATA,
    DCP_SUFFIXES,
    KERAS_INDEX_SUFFIX,
    RANK_SHARD,
    find_model,
    has_ending,
    is_left_over,
    named_by_config,
    rival_of,
    several_models,
)
from .hdf5 import HDF5_MAGIC
from .index import read_index
from .memory import MemoryFolder, Tensors

Layer = Source | Tensors  # of a checkpoint: its base, or an overlay
Overlays = Layer | Iterable[Layer]


@dataclass(frozen=True)
class Format:
    suffixes: tuple[str, ...]
    read: Callable[[Folder, str], FileCatalog]


# In order of preference, where a folder holds a model in several formats.
FORMATS = (
    Format((".safetensors",), safetensors.read),
    *(Format((suffix,), pytorch.read) for suffix in (".bin", ".pth", ".pt", ".ckpt")),
    Format((".keras",), keras.read),
    Format((".weights.h5",), keras.read),
    Format((".h5", ".hdf5"), keras.read),
    Format(tensorflow.SAVED_MODELS, tensorflow.read_saved_model),
    Format((tensorflow.STATE_FILE,), tensorflow.read_latest),
    Format((tensorflow.INDEX_SUFFIX,), tensorflow.read),
    Format((DCP_DATA,), dcp.read),
    Format((DCP_METADATA,), dcp.read),  # all that shows of one over HTTP
)


def read_file(folder: Folder, name: str) -> FileCatalog:
    return read_files(folder, [name])[0]


def read_files(folder: Folder, names: Sequence[str]) -> list[FileCatalog]:
    """Files whose tensors are whole."""
    files = _read_all(folder, names)
    dcp_shards.check_whole(files, names)
    return files


def _read_one(folder: Folder, name: str) -> FileCatalog:
    known = next((format for format in FORMATS if has_ending(name, format.suffixes)), None)
    if known is not None and not name.endswith((".ckpt", tensorflow.STATE_FILE)):
        return known.read(folder, name)
    # The name may be a TensorFlow checkpoint's prefix, a blob in the hub's cache, or anything.
    try:
        file = folder.file(name)
    except CheckpointError:
        if index := tensorflow.find_index(folder, name):
            return tensorflow.read(folder, index)
        raise
    if tensorflow.is_data_file(name) and (index := tensorflow.find_index(folder, name)):
        return tensorflow.read(folder, index)
    start = read_start(file)
    if start.startswith(ZIP_MAGIC) or pytorch.is_legacy(start):
        return pytorch.read(folder, name)
    return (keras.read if start.startswith(HDF5_MAGIC) else (known or FORMATS[0]).read)(
        folder, name
    )


def _read_all(folder: Folder, names: Sequence[str]) -> list[FileCatalog]:
    if not folder.remote or len(names) < 2:
        return [_read_one(folder, name) for name in names]
    return concurrently(lambda name: _read_one(folder, name), names)


def as_layers(given: Overlays | None) -> list[Layer]:
    return [given] if isinstance(given, str | os.PathLike | Mapping) else list(given or ())


def resolve_layers(
    source: Layer,
    overlays: Overlays | None,
    revision: str | None,
    storage_options: Mapping[str, Any] | None,
    token: str | bool | None = None,
) -> list[Location]:
    """A source and then its overlays, of which any can be a dict of tensors."""
    if revision is not None and isinstance(source, Mapping):
        raise ValueError("revision applies to a hub id, but the source is a dict of tensors")
    layers = [source, *as_layers(overlays)]
    stored = [layer for layer in layers if not isinstance(layer, Mapping)]
    found = iter(
        resolve_all(stored[0], stored[1:], revision, storage_options, token) if stored else ()
    )
    return [
        Location(MemoryFolder(layer)) if isinstance(layer, Mapping) else next(found)
        for layer in layers
    ]


def read_catalog(location: Location, overlays: Sequence[Location] = ()) -> Catalog:
    layers = tuple(map(_read_model, (location, *overlays)))
    if not overlays:
        return layers[0]
    tensors: dict[str, TensorInfo] = {}
    for layer in layers:
        # Removed first, so that a replaced name takes its new place in the read order.
        for name in layer.tensors:
            tensors.pop(name, None)
        tensors |= layer.tensors
    files = tuple(file for layer in layers for file in layer.files)
    unlisted = {name: info for name, info in layers[0].unlisted.items() if name not in tensors}
    return Catalog(location.name, tensors, files, layers, unlisted)


def read_indexed(location: Location, name: str) -> Catalog:
    """The model of an index. Unless the user named that, a whole file beside it counts too."""
    folder = location.folder
    read = keras.read_index if name.endswith(KERAS_INDEX_SUFFIX) else read_index
    index = read(folder.file(name))
    if location.entry is None and (whole := rival_of(folder, name, index.shards)):
        if is_left_over(folder, index.shards):
            return _read_model(Location(folder, whole))
        warnings.warn(
            f"{folder.name} holds both {whole} and the shards of {name}, and one may be stale. The "
            f"shards are read, though transformers would read {whole}. Remove one of the two, or "
            "name the file that you want.",
            stacklevel=2,
        )
    files = read_files(folder, index.shards)
    dcp_shards.check_total(index.file, files)
    return index.assign(location.name, files)


def _read_model(location: Location) -> Catalog:
    folder = location.folder
    if isinstance(folder, MemoryFolder):
        return memory.read(folder)
    entry = location.entry or named_by_config(folder)
    names = [entry] if entry else find_model(folder, [format.suffixes for format in FORMATS])
    if names[0].endswith(".json"):
        return read_indexed(location, names[0])

    if location.entry is None and RANK_SHARD.fullmatch(names[0]):
        return dcp_shards.join_shards(folder, names, _read_all(folder, names))
    # Any file of a distributed checkpoint stands for all of it.
    files = read_files(folder, names[:1] if names[0].endswith(DCP_SUFFIXES) else names)
    tensors = {info.name: info for file in files for info in file.tensors}
    if len(tensors) < sum(len(file.tensors) for file in files):
        twin = next(i for file in files for i in file.tensors if tensors[i.name] is not i)
        sign = f" {quote(twin.name)} is in both {twin.file} and {tensors[twin.name].file}."
        raise several_models(folder, names, sign)
    return Catalog(location.name, tensors, tuple(files))
