"""The wire formats of a TensorFlow checkpoint's index: a LevelDB table of protobuf messages."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from ..catalog import File
from ..errors import CheckpointError, format_bytes, import_extra
from ..sources import read_bytes
from ..varints import read_varint
from .checks import MOST_HEADER_BYTES, MOST_TENSORS, corrupt, over_limit, parsing, read_start

MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_BYTES = 48
_TRAILER_BYTES = 5  # of a block: its compression, and its CRC

# The fields that we read, by number. A list marks one that is repeated.
_MESSAGES: dict[str, dict[int, tuple[str, str | list[str]]]] = {
    "Version": {2: ("min_consumer", "int32")},
    "Header": {1: ("num_shards", "int32"), 2: ("endianness", "int32"), 3: ("version", "Version")},
    "Dimension": {1: ("size", "int64")},
    "Shape": {2: ("dim", ["Dimension"]), 3: ("unknown_rank", "bool")},
    "Range": {1: ("start", "int64"), 2: ("length", "int64")},
    "Slice": {1: ("extent", ["Range"])},
    "Entry": {
        1: ("dtype", "int32"),
        2: ("shape", "Shape"),
        3: ("shard_id", "int32"),
        4: ("offset", "int64"),
        5: ("size", "int64"),
        6: ("crc32c", "fixed32"),
        7: ("slices", ["Slice"]),
    },
    "State": {
        1: ("model_checkpoint_path", "string"),
        2: ("all_model_checkpoint_paths", ["string"]),
        3: ("all_model_checkpoint_timestamps", ["double"]),
        4: ("last_preserved_timestamp", "double"),
    },
}


def library(module: str) -> Any:
    return import_extra(module, "tensorflow", "Reading a TensorFlow checkpoint")


@cache
def messages() -> dict[str, Any]:
    """Classes in a pool of their own, so that they never clash with TensorFlow's."""
    descriptors = library("google.protobuf.descriptor_pb2")
    kinds, schema = descriptors.FieldDescriptorProto, descriptors.FileDescriptorProto(name="bundle")
    for message, fields in _MESSAGES.items():
        described = schema.message_type.add(name=message)
        for number, (name, given) in fields.items():
            kind = given[0] if isinstance(given, list) else given
            label = kinds.LABEL_REPEATED if isinstance(given, list) else kinds.LABEL_OPTIONAL
            field = described.field.add(name=name, number=number, label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
    pool = library("google.protobuf.descriptor_pool").DescriptorPool()
    pool.Add(schema)
    make = library("google.protobuf.message_factory").GetMessageClass
    return {name: make(pool.FindMessageTypeByName(name)) for name in _MESSAGES}


def masked_crc(pieces: Iterable[bytes]) -> int:
    extend, crc = library("google_crc32c").extend, 0
    for piece in pieces:
        crc = extend(crc, piece)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def slice_key(name: bytes, ranges: Iterable[tuple[int, int]]) -> bytes:
    """The key of one part of a variable, from each axis's start and length (-1 for all of it)."""
    numbers = [number for pair in ranges for number in pair]
    escaped = b"".join({0: b"\0\xff", 255: b"\xff\0"}.get(byte, bytes([byte])) for byte in name)
    rank = bytes([1, len(numbers) // 2]) if numbers else b"\0"
    return b"\0" + escaped + b"\0\1" + rank + b"".join(map(_ordered, numbers))


def _ordered(number: int) -> bytes:
    """TensorFlow's signed code that sorts as its numbers do: a length in unary, then the bits."""
    size = max(number, ~number).bit_length() // 7 + 1
    return ((number % (1 << 8 * size)) ^ ((1 << size) - 1) << 7 * size).to_bytes(size, "big")


def read_table(file: File) -> dict[bytes, bytes]:
    read_start(file)
    if file.size > MOST_HEADER_BYTES:
        raise _too_large(file, file.size)
    data = bytes(read_bytes(file, 0, file.size))
    if len(data) < _FOOTER_BYTES or not data.endswith(MAGIC):
        raise corrupt(file, "it is cut short, or is not the index of a TensorFlow checkpoint")
    with parsing(file, "its table is not valid"):
        return _Table(file, data).read()


def _too_large(file: File, size: int) -> CheckpointError:
    return over_limit(file, f"its table, at {format_bytes(size)} or more,", "100 MB")


class _Table:
    def __init__(self, file: File, data: bytes) -> None:
        self._file, self._data = file, data
        self._inflated = 0

    def read(self) -> dict[bytes, bytes]:
        footer = self._data[-_FOOTER_BYTES:]
        _, at = read_varint(footer, read_varint(footer, 0)[1])  # past the unused metaindex
        table: dict[bytes, bytes] = {}
        last, end = None, 0
        for _, handle in self._entries(self._block(footer[at:], 0)[0]):
            block, end = self._block(handle, end)
            for key, value in self._entries(block):
                if last is not None and key <= last:
                    raise ValueError("its keys are out of order")
                if len(table) > MOST_TENSORS:
                    raise over_limit(self._file, "it", f"{MOST_TENSORS:,} tensors")
                table[last := key] = value
        return table

    def _spend(self, size: int) -> None:
        self._inflated += size
        if self._inflated > MOST_HEADER_BYTES:
            raise _too_large(self._file, self._inflated)

    def _block(self, handle: bytes, earliest: int) -> tuple[bytes, int]:
        offset, at = read_varint(handle, 0)
        end = offset + read_varint(handle, at)[0]
        if offset < earliest or end + _TRAILER_BYTES > len(self._data):
            raise ValueError("a block is out of range")
        block, trailer = self._data[offset:end], self._data[end : end + _TRAILER_BYTES]
        if masked_crc([block, trailer[:1]]) != int.from_bytes(trailer[1:], "little"):
            raise ValueError("a block fails its CRC check")
        if trailer[0] == 1:
            self._spend(read_varint(block, 0)[0])
            block = bytes(library("cramjam").snappy.decompress_raw(block))
        elif trailer[0]:
            raise ValueError("a block has an unknown compression")
        return block, end + _TRAILER_BYTES

    def _entries(self, block: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Each key starts with some of the last. The block ends in a list of restart points."""
        end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)
        key, at = b"", 0
        while at < end:
            shared, at = read_varint(block, at)
            fresh, at = read_varint(block, at)
            size, at = read_varint(block, at)
            if shared > len(key):
                break
            self._spend(shared)
            key, at = key[:shared] + block[at : at + fresh], at + fresh + size
            yield key, block[at - size : at]
        if at != end:
            raise ValueError("a block's entries do not fill it")
