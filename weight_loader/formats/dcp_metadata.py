"""The .metadata of torch.distributed.checkpoint: a pickle of where each tensor's chunks are."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..box import Shape
from ..catalog import File
from ..errors import CheckpointError, format_bytes, quote
from ..sources import read_bytes
from . import pickles
from .checks import (
    MOST_HEADER_BYTES,
    MOST_NESTING,
    are_sizes,
    check_shape,
    corrupt,
    over_limit,
    read_start,
)
from .index import check_inside
from .pickles import Object
from .pytorch import named_dtype, unpickling

MOST_CHUNKS = 500_000
_MOST_INSTRUCTIONS = 40_000_000  # a chunk takes about 70
_MOST_FIELDS = 32
_MOST_PATH_LENGTH = 4096


class ChunkRecord(NamedTuple):
    """One chunk: the archive in a data file that torch.save wrote for it, and what it fills."""

    path: str
    offset: int
    length: int
    is_transformed: bool  # compressed or encrypted, by an extension of the writer
    offsets: tuple[int, ...]
    sizes: Shape


@dataclass(frozen=True, eq=False)
class ChunkedTensor:
    keys: tuple[str, ...]  # that led to it in the saved dict
    dtype: torch.dtype
    shape: Shape
    records: dict[tuple[int, ...], ChunkRecord]  # by their offsets; none is empty


def read_metadata(file: File) -> dict[str, ChunkedTensor]:
    """The tensors by their flat names. Other values are pickles of their own, and are left out."""
    read_start(file)
    if file.size > MOST_HEADER_BYTES:
        raise over_limit(file, f"its pickle, at {format_bytes(file.size)},", "100 MB")
    with unpickling(file):
        root = pickles.parse(bytes(read_bytes(file, 0, file.size)), most=_MOST_INSTRUCTIONS).value
    if not _is_a(root, "Metadata"):
        raise CheckpointError(
            f"{file.name} is corrupt, or was not written by torch.distributed.checkpoint. Name the "
            "checkpoint's folder, or a weights file."
        )
    return _MetadataParser(file, root).tensors()


def _is_a(node: Any, kind: str) -> bool:
    # The classes have moved between modules, and trainers have subclasses of their own.
    return type(node) is Object and node.made_by.endswith(kind)


class _MetadataParser:
    """Checks each value's type as it is taken. A pickle can share one, so work is counted too."""

    def __init__(self, file: File, root: Object) -> None:
        self._file = file
        self._root = self._fields(root)
        self._chunks = self._characters = 0
        self._paths: set[str] = set()

    def tensors(self) -> dict[str, ChunkedTensor]:
        places = {}
        for key, place in self._pairs("storage_data"):
            index = self._fields(key)
            if (offsets := index.get("offset")) is not None:
                places[self._name(index.get("fqn")), self._sizes(offsets)] = place
        # A planner of the trainer's own may keep anything at all here.
        nesting = self._root.get("planner_data")
        pairs = nesting.pairs() if type(nesting) is Object else []
        keys = {self._name(name): path for name, path in pairs if type(name) is str}

        tensors = {}
        for key, node in self._pairs("state_dict_metadata"):
            if _is_a(node, "BytesStorageMetadata"):
                continue
            name, fields = self._name(key), self._fields(node)
            shape = self._sizes(fields.get("size"))
            check_shape(self._file, name, shape)
            if name in tensors:
                raise corrupt(self._file, f"it lists {quote(name)} twice")
            dtype = self._dtype(name, fields.get("properties"))
            records = self._records(name, len(shape), fields.get("chunks"), places)
            tensors[name] = ChunkedTensor(_keys(name, keys.get(name)), dtype, shape, records)
        return tensors

    def _records(
        self, name: str, rank: int, chunks: Any, places: dict[tuple[str, Shape], Any]
    ) -> dict[tuple[int, ...], ChunkRecord]:
        if type(chunks) is not list:
            raise self._wrong(f"the chunks of {quote(name)}")
        self._chunks += len(chunks)
        if self._chunks > MOST_CHUNKS:
            raise over_limit(self._file, "it", f"{MOST_CHUNKS:,} chunks")
        records = {}
        for chunk in map(self._fields, chunks):
            offsets, sizes = self._sizes(chunk.get("offsets")), self._sizes(chunk.get("sizes"))
            if 0 in sizes:
                continue
            if not len(offsets) == len(sizes) == rank or offsets in records:
                raise self._wrong(f"the chunks of {quote(name)}")
            if (name, offsets) not in places:
                raise corrupt(
                    self._file, f"the chunk of {quote(name)} at {list(offsets)} is missing"
                )
            place = self._fields(places[name, offsets])
            offset, length = self._sizes((place.get("offset"), place.get("length")))
            path, is_transformed = place.get("relative_path"), place.get("transform_descriptors")
            records[offsets] = ChunkRecord(
                self._path(path), offset, length, bool(is_transformed), offsets, sizes
            )
        return records

    def _dtype(self, name: str, properties: Any) -> torch.dtype:
        state = properties.state if type(properties) is Object else None
        if type(state) is tuple and state:
            dtype = named_dtype(state[0])
        else:  # as older releases of torch wrote it
            dtype = named_dtype(self._fields(properties).get("dtype"))
        if dtype is None:
            raise self._wrong(f"the dtype of {quote(name)}")
        return dtype

    def _pairs(self, field: str) -> list[tuple[Any, Any]]:
        if type(node := self._root.get(field)) is not Object:
            raise self._wrong(f"its {field}")
        if len(node.entries) > 4 * MOST_CHUNKS:  # other values have entries too
            raise over_limit(self._file, "it", f"{MOST_CHUNKS:,} chunks")
        return node.pairs()

    def _fields(self, node: Any) -> dict[str, Any]:
        state = node.state if type(node) is Object else None
        if type(state) is not Object or len(entries := state.entries) > 2 * _MOST_FIELDS:
            raise self._wrong("an entry")
        each = iter(entries)
        return {key: value for key, value in zip(each, each, strict=True) if type(key) is str}

    def _sizes(self, node: Any) -> tuple[int, ...]:
        """Of a torch.Size, a tuple or a list."""
        if type(node) is Object and len(node.arguments) == 1:
            [node] = node.arguments
        sizes = tuple(node[:65]) if type(node) is list else node
        if not are_sizes(sizes):
            raise self._wrong("a size or an offset")
        return sizes

    def _name(self, name: Any) -> str:
        if type(name) is not str:
            raise self._wrong("a tensor's name")
        self._characters += len(name)
        if self._characters > 4 * MOST_HEADER_BYTES:
            raise over_limit(self._file, "it", "400 MB of names, counted once for each chunk")
        return name

    def _path(self, path: Any) -> str:
        if type(path) is not str or len(path) > _MOST_PATH_LENGTH:
            raise self._wrong("a file's name")
        if path not in self._paths:
            check_inside(self._file, path)
            self._paths.add(path)
        return path

    def _wrong(self, what: str) -> CheckpointError:
        return corrupt(self._file, f"it describes {what} wrongly")


def _keys(name: str, path: Any) -> tuple[str, ...]:
    """The keys that were joined to make a name, if `path` has them."""
    if type(path) is not tuple or len(path) > MOST_NESTING:
        return (name,)
    keys = [str(key) if are_sizes((key,)) else key for key in path]
    are_short = all(type(key) is str and len(key) <= len(name) for key in keys)
    return tuple(keys) if are_short and keys and ".".join(keys) == name else (name,)
