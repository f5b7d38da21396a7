"""Writes a TensorFlow checkpoint as a copy of another in which some variables are replaced.

All else keeps its bytes: the object graph, strings, and the parts of partitioned variables.
"""

import json
import os
from collections.abc import Mapping
from contextlib import closing
from itertools import chain
from typing import Any

from ..catalog import Catalog, File
from ..errors import CheckpointError
from ..formats.regions import Region
from ..formats.tensorflow import INDEX_SUFFIX, STATE_FILE
from ..formats.tensorflow_index import MAGIC, masked_crc, messages, read_table, slice_key
from ..sources import Folder, LocalFolder
from ..varints import as_varints
from .contents import OutputCheckpoint, stream_bytes
from .destination import OutputPath
from .writing import Written

_PIECE_BYTES = 4 << 20
_BLOCK_ENTRIES = 128
_HANDLES_BYTES = 40  # of the footer, before the magic


def is_bundle(catalog: Catalog) -> bool:
    return len(catalog.files) == 1 and catalog.files[0].file.name.endswith(INDEX_SUFFIX)


def write(
    contents: OutputCheckpoint, destination: OutputPath, catalog: Catalog, folder: Folder
) -> Written:
    """A folder that holds the checkpoint, under its old prefix, and a state file that names it."""
    [found], classes = catalog.files, messages()
    table = read_table(found.file)
    header = classes["Header"].FromString(table.pop(b""))
    if header.endianness:
        raise CheckpointError(
            f"{found.file.name} is big-endian, which is not written. Write a .safetensors file."
        )
    if found.verify is not None:
        found.verify()  # or else corrupt values would get a CRC that vouches for them
    records = {key: classes["Entry"].FromString(value) for key, value in table.items()}
    changed = [entry for entry in contents.entries if entry.change is not None]
    for entry in changed:
        _make_whole(records, entry.name.encode(), entry.shape)
    replaced = {entry.name.encode() for entry in changed}
    copied = [r for key, r in records.items() if key not in replaced and not r.slices]
    copied.sort(key=lambda record: (record.shard_id, record.offset))
    shards = {
        n: _shard(folder, found.file, n, header.num_shards) for n in {r.shard_id for r in copied}
    }

    prefix = os.path.basename(found.file.name).removesuffix(INDEX_SUFFIX)
    with destination.writing(contents.nbytes) as output:
        with (
            output.file(f"{prefix}.data-00000-of-00001") as path,
            path.open("xb") as file,
            closing(stream_bytes(changed, contents.options)) as tensors,
        ):
            for record in copied:
                old = Region.whole(shards[record.shard_id]).part(record.offset, record.size, prefix)
                record.shard_id, record.offset = 0, file.tell()
                file.writelines(old.pieces())
            for data, entry in zip(tensors, changed, strict=True):
                record = records[entry.name.encode()]
                record.shard_id, record.offset, record.size = 0, file.tell(), len(data)
                starts = range(0, len(data), _PIECE_BYTES)
                record.crc32c = masked_crc(bytes(data[at : at + _PIECE_BYTES]) for at in starts)
                file.write(data)
        header.num_shards = 1
        values = {key: r.SerializeToString() for key, r in {b"": header, **records}.items()}
        output.write(prefix + INDEX_SUFFIX, [_table(values)])
        name = json.dumps(prefix, ensure_ascii=False)
        state = f"model_checkpoint_path: {name}\nall_model_checkpoint_paths: {name}\n"
        output.write(STATE_FILE, [state.encode()])
    return Written(destination.name, len(contents.entries), output.sizes)


def _make_whole(records: dict[bytes, Any], key: bytes, shape: tuple[int, ...]) -> None:
    """The old parts do not fit the new shape. TensorFlow restores any parts from a whole."""
    record = records[key]
    for part in record.slices:
        ranges = [(r.start, r.length if r.HasField("length") else -1) for r in part.extent]
        del records[slice_key(key, ranges)]
    record.ClearField("slices")
    for dimension, size in zip(record.shape.dim, shape, strict=True):
        dimension.size = size


def _shard(folder: Folder, index: File, number: int, count: int) -> File:
    name = index.name.removesuffix(INDEX_SUFFIX) + f".data-{number:05}-of-{count:05}"
    if isinstance(folder, LocalFolder):
        return folder.file(name)
    # A hub's index may be in the cache, under a path that only ends as its own name does.
    parts = name.removeprefix(folder.name.rstrip("/") + "/").split("/")
    if os.path.isabs(name):
        parts = parts[parts.index("snapshots") + 2 :]
    return folder.file("/".join(parts)).prepare()


def _table(values: Mapping[bytes, bytes]) -> bytes:
    """A LevelDB table: blocks of sorted entries, a block of their last keys, and a footer."""
    table = bytearray()

    def add_block(entries: list[tuple[bytes, bytes]]) -> bytes:
        # No key shares bytes with the one before, and the only restart point is the start.
        rows = (as_varints(0, len(key), len(value)) + key + value for key, value in entries)
        block = b"".join(chain(rows, [bytes(4), (1).to_bytes(4, "little")]))
        handle, uncompressed = as_varints(len(table), len(block)), b"\0"
        table.extend(block + uncompressed + masked_crc([block, uncompressed]).to_bytes(4, "little"))
        return handle

    ordered = sorted(values.items())
    blocks = [ordered[at : at + _BLOCK_ENTRIES] for at in range(0, len(ordered), _BLOCK_ENTRIES)]
    index = [(block[-1][0], add_block(block)) for block in blocks]
    handles = add_block([]) + add_block(index)
    return bytes(table) + handles.ljust(_HANDLES_BYTES, b"\0") + MAGIC
