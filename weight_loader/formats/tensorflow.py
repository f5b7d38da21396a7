"""TensorFlow checkpoints: <prefix>.index says where each tensor is in <prefix>.data-N-of-M."""

import math
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ..bits import row_major_strides
from ..box import Box, Shape, tiles
from ..catalog import Chunk, File, FileCatalog, TensorInfo, read_order
from ..errors import CheckpointError, quote
from ..sources import Folder, LocalFolder
from ..varints import read_varint
from .checks import (
    MOST_HEADER_BYTES,
    check_shape,
    corrupt,
    cut_short,
    over_limit,
    parsing,
    read_start,
    read_text,
)
from .index import check_inside
from .regions import Region, View, join, locate, not_numbers, unloadable
from .tensorflow_index import library, masked_crc, messages, read_table, slice_key

INDEX_SUFFIX = ".index"
STATE_FILE = "checkpoint"
SAVED_MODELS = ("saved_model.pb", "saved_model.pbtxt")

_DATA_SUFFIX = re.compile(r"\.data-\d+-of-\d+$")
_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"

_STRING = 7
_NOT_NUMBERS = {_STRING: "string", 20: "resource", 21: "variant"}
_DTYPES = {
    1: torch.float32,
    2: torch.float64,
    14: torch.bfloat16,
    19: torch.float16,
    6: torch.int8,
    5: torch.int16,
    3: torch.int32,
    9: torch.int64,
    10: torch.bool,
    4: torch.uint8,
    17: torch.uint16,
    22: torch.uint32,
    23: torch.uint64,
    8: torch.complex64,
    18: torch.complex128,
    24: torch.float8_e5m2,
    25: torch.float8_e4m3fn,
    26: torch.float8_e4m3fnuz,
    28: torch.float8_e5m2fnuz,
    # The q* types are plain integers: their scales are tensors of their own.
    11: torch.int8,
    12: torch.uint8,
    13: torch.int32,
    15: torch.int16,
    16: torch.uint16,
}


def is_data_file(name: str) -> bool:
    return _DATA_SUFFIX.search(name) is not None


def find_index(folder: Folder, prefix: str) -> str | None:
    """The index that a prefix, or the name of a data file, stands for, if there is one."""
    name = _DATA_SUFFIX.sub("", prefix) + INDEX_SUFFIX
    try:
        folder.file(name)
    except CheckpointError:
        return None
    return name


def read_saved_model(folder: Folder, _: str) -> FileCatalog:
    return read(folder, "variables/variables" + INDEX_SUFFIX)


def read_latest(folder: Folder, name: str) -> FileCatalog:
    """The checkpoint that a state file names."""
    file = folder.file(name)
    read_start(file)
    if file.size > MOST_HEADER_BYTES:
        raise over_limit(file, "it", "100 MB for a state file")
    state, text_format = messages()["State"](), library("google.protobuf.text_format")
    with parsing(file, "it is not the state file of a TensorFlow checkpoint"):
        text_format.Merge(read_text(file), state)
    prefix = state.model_checkpoint_path
    # Its own folder comes before an absolute path, which is stale once the folder has been copied.
    moved = re.split(r"[/\\]", prefix)[-1]
    for candidate in (moved, prefix) if posixpath.isabs(prefix) else (prefix, moved):
        if not isinstance(folder, LocalFolder):
            try:
                check_inside(file, candidate)
            except CheckpointError:
                continue
        if index := find_index(folder, candidate):
            return read(folder, index)
    raise CheckpointError(
        f"{file.name} names the checkpoint {quote(prefix)}, whose {INDEX_SUFFIX} file is missing. "
        "Fetch it, or name another checkpoint's prefix."
    )


def read(folder: Folder, name: str) -> FileCatalog:
    """One catalog for the whole checkpoint, as a variable's parts can be in several files."""
    file = folder.file(name)
    table, classes = read_table(file), messages()
    with parsing(file, "an entry is not valid"):
        header = classes["Header"].FromString(table.pop(b""))
        entries = {key: classes["Entry"].FromString(value) for key, value in table.items()}
        # The keys of a partitioned variable's parts start with a zero.
        names = {key: key.decode() for key in entries if key[0]}
    if header.version.min_consumer > 1 or header.endianness not in (0, 1):
        raise corrupt(file, "its version or its byte order is unknown")

    bundle = _Bundle(folder, name.removesuffix(INDEX_SUFFIX), file, header, entries)
    tensors, metadata = [], dict[str, str]()
    for key, tensor_name in names.items():
        entry = entries[key]
        shape = bundle.shape(tensor_name, entry)
        if entry.dtype in _DTYPES:
            tensors.append(bundle.describe(tensor_name, entry, shape))
            continue
        if not entry.slices:
            bundle.data(tensor_name, entry)
        if entry.dtype not in _NOT_NUMBERS:
            cause = f"has TensorFlow's dtype number {entry.dtype}, which torch lacks"
            tensors.append(unloadable(file, tensor_name, cause))
        elif tensor_name != _OBJECT_GRAPH:
            metadata |= not_numbers(tensor_name, _NOT_NUMBERS[entry.dtype], shape)
    tensors.sort(key=read_order)
    return FileCatalog(file, tensors, metadata, bundle.verify)


@dataclass(frozen=True)
class _Bundle:
    folder: Folder
    prefix: str
    index: File
    header: Any
    entries: dict[bytes, Any]
    shards: dict[int, File] = field(default_factory=dict)
    stored: list[tuple[str, Region, Any]] = field(default_factory=list)

    def shape(self, name: str, entry: Any) -> Shape:
        shape = (-1,) if entry.shape.unknown_rank else tuple(dim.size for dim in entry.shape.dim)
        check_shape(self.index, name, shape)
        return shape

    def data(self, name: str, entry: Any, nbytes: int | None = None) -> Region:
        number, count = entry.shard_id, self.header.num_shards
        if not 0 <= number < count or nbytes not in (None, entry.size):
            raise corrupt(self.index, f"the shard or the size of {quote(name)} is wrong")
        if number not in self.shards:
            self.shards[number] = self.folder.file(f"{self.prefix}.data-{number:05}-of-{count:05}")
        shard = self.shards[number]
        if entry.offset + entry.size > shard.size:
            if shard.size:
                read_start(shard)
            raise cut_short(shard, entry.offset + entry.size)
        region = Region.whole(shard).part(entry.offset, entry.size, name)
        self.stored.append((name, region, entry))
        return region

    def describe(self, name: str, entry: Any, shape: Shape) -> TensorInfo:
        dtype, big_endian = _DTYPES[entry.dtype], self.header.endianness == 1
        nbytes = math.prod(shape) * dtype.itemsize
        if not entry.slices:
            view = View(dtype, shape, big_endian=big_endian)
            return locate(name, self.data(name, entry, nbytes), view)
        if big_endian:
            return unloadable(self.index, name, "is both partitioned and big-endian")
        chunks = tuple(e for e in self._parts(name, entry, shape) if 0 not in e.box.shape)
        if not tiles((chunk.box for chunk in chunks), shape):
            raise corrupt(self.index, f"the parts of {quote(name)} overlap, or leave a gap")
        return join(self.index, name, dtype, shape, chunks)

    def _parts(self, name: str, whole: Any, shape: Shape) -> Iterator[Chunk]:
        for piece in whole.slices:
            ranges = [(r.start, r.length if r.HasField("length") else -1) for r in piece.extent]
            key = slice_key(name.encode(), ranges) if len(ranges) == len(shape) else b""
            # Taken, so that no part can be listed twice.
            entry = self.entries.pop(key, None)
            if entry is None or entry.dtype != whole.dtype:
                raise corrupt(self.index, f"a part of {quote(name)} is missing")
            start, size = tuple(first for first, _ in ranges), self.shape(name, entry)
            lengths = [
                n if length == -1 else length for n, (_, length) in zip(shape, ranges, strict=True)
            ]
            if size != tuple(lengths) or not all(
                0 <= first <= n - length
                for first, length, n in zip(start, size, shape, strict=True)
            ):
                raise corrupt(self.index, f"a part of {quote(name)} does not fit it")
            data = self.data(name, entry, math.prod(size) * _DTYPES[whole.dtype].itemsize)
            yield Chunk(data.file, data.offset, row_major_strides(size), Box.at(start, size))

    def verify(self) -> None:
        for shard in self.shards.values():
            shard.prepare()
        for name, region, entry in sorted(self.stored, key=lambda s: (s[2].shard_id, s[2].offset)):
            if entry.dtype == _STRING:
                with parsing(region.file, f"the strings of {quote(name)} are not valid"):
                    crc = masked_crc(_as_checked(region.read(), math.prod(self.shape(name, entry))))
            elif entry.dtype in _DTYPES:
                crc = masked_crc(region.pieces())
            else:
                continue
            if crc != entry.crc32c:
                raise corrupt(region.file, f"{quote(name)} fails its CRC check")


def _as_checked(data: bytes, count: int) -> Iterator[bytes]:
    """Strings start with their lengths as varints, but the CRC is of those at a fixed width."""
    at = 0
    for _ in range(count):
        length, at = read_varint(data, at)
        yield length.to_bytes(4 if length < 2**32 else 8, "little")
    yield data[at:]
