"""torch.distributed.checkpoint: each chunk is an archive from torch.save, inside a .distcp file."""

import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from ..box import Box, tiles
from ..catalog import Chunk, Decoder, File, FileCatalog, TensorInfo, read_order
from ..errors import CheckpointError, quote
from ..sources import Folder
from ..waiting import concurrently
from .archive import ZIP_MAGIC, read_members, verify_members
from .checks import cut_short, read_start
from .dcp_metadata import ChunkedTensor, ChunkRecord, read_metadata
from .discovery import DCP_METADATA
from .pytorch import read_tensor
from .ranges import read_scattered
from .regions import Region, View, covered_by, decode, join, needs_decoding, unloadable
from .state_dict import find_wrapper, name_tensors

# With use_collectives=False, each rank lists its own chunks.
_RANK_METADATA = re.compile(r"__([0-9]{1,9})\.metadata")
_APP = "app"  # the key under which torch's own recipe saves {"model": ..., "optim": ...}
_HEAD_BYTES = 1024  # of an archive, which holds all that comes before the tensor's data
_TAIL_BYTES = 22  # a zip's end record
_TRANSFORMED = "was saved through an extension, such as compression: save it again with none"


class _ChunkData(NamedTuple):
    """A chunk's data, from its first element to its last."""

    data: Region
    view: View
    strides: tuple[int, ...]


def read(folder: Folder, name: str) -> FileCatalog:
    """The whole checkpoint that a file belongs to: a tensor's chunks are in many."""
    index, *others = _metadata_files(folder, name)
    listed = read_metadata(index)
    for other in others:
        _merge(listed, other)
    if not listed:
        raise CheckpointError(
            f"{index.name} lists no tensors, only other Python values, which are never built. "
            "Name the checkpoint that has the weights."
        )
    paths = [tensor.keys for tensor in listed.values()]
    wrapper = find_wrapper(paths)
    if not wrapper and (inner := find_wrapper([path[1:] for path in paths if path[0] == _APP])):
        wrapper = (_APP, *inner)
    found = name_tensors(index, [(one.keys, one, False) for one in listed.values()], wrapper)

    by_path: dict[str, dict[ChunkRecord, str]] = defaultdict(dict)
    for key, tensor in found.tensors.items():
        for record in tensor.records.values():
            by_path[record.path][record] = key
    files = concurrently(folder.file, by_path) if folder.remote else list(map(folder.file, by_path))
    records = dict(zip(files, by_path.values(), strict=True))
    archives, stored = _Archives(), dict[ChunkRecord, _ChunkData | str]()
    for file, own in records.items():
        stored |= archives.read(file, own)

    tensors = [_describe(index, key, tensor, stored) for key, tensor in found.tensors.items()]
    tensors.sort(key=read_order)
    return FileCatalog(index, tensors, verify=partial(_verify, records), beside=found.beside)


def _metadata_files(folder: Folder, name: str) -> list[File]:
    if name.endswith(DCP_METADATA) and not _RANK_METADATA.fullmatch(name):
        return [folder.file(name)]
    if DCP_METADATA in (names := folder.names()):
        return [folder.file(DCP_METADATA)]
    if count := sum(map(bool, map(_RANK_METADATA.fullmatch, names))):
        return [folder.file(f"__{rank}{DCP_METADATA}") for rank in range(count)]
    raise CheckpointError(
        f"{folder.name}/{DCP_METADATA} is missing, and {name} holds only unnamed chunks without "
        "it. It is a hidden file, which `cp *` leaves out; and it is written last, so the save may "
        "not have finished."
    )


def _merge(listed: dict[str, ChunkedTensor], file: File) -> None:
    """Adds a rank's chunks. Of a chunk that several ranks hold, the first rank's is kept."""
    for name, more in read_metadata(file).items():
        tensor = listed.setdefault(name, more)
        if (tensor.dtype, tensor.shape) != (more.dtype, more.shape):
            raise CheckpointError(
                f"{file.name} and an earlier rank give {quote(name)} different shapes or dtypes. "
                "Save the checkpoint again, into an empty folder."
            )
        for offsets, record in more.records.items():
            tensor.records.setdefault(offsets, record)


class _Archives:
    """Finds the data in each chunk's archive.

    Opening a zip and its pickle takes longer than reading a small chunk. But chunks of one dtype
    and shape have archives of one length, with the same bytes up to their data and in their end
    record. So only the first of each kind is parsed, and the others are compared with it.
    """

    def __init__(self) -> None:
        # By length, head and tail: where the data starts in the archive, and what it is.
        self._known: dict[tuple[int, bytes, bytes], tuple[int, _ChunkData]] = {}
        self._head_sizes: set[int] = set()

    def read(
        self, file: File, names: dict[ChunkRecord, str]
    ) -> dict[ChunkRecord, _ChunkData | str]:
        """A str says why a chunk cannot be loaded."""
        if (end := max(record.offset + record.length for record in names)) > file.size:
            if file.size:
                read_start(file)
            raise cut_short(file, end)
        records, ranges, end = sorted(names), [], 0
        for record in records:
            if record.offset < end or record.length < _TAIL_BYTES:
                raise _not_as_listed(file, names[record])
            end = record.offset + record.length
            ranges.append((record.offset, min(_HEAD_BYTES, record.length)))
            ranges.append((end - _TAIL_BYTES, _TAIL_BYTES))
        ends = iter(read_scattered(file, ranges))
        return {
            record: self._find(file, names[record], record, head, tail)
            for record, head, tail in zip(records, ends, ends, strict=True)
        }

    def _find(
        self, file: File, name: str, record: ChunkRecord, head: bytes, tail: bytes
    ) -> _ChunkData | str:
        if record.is_transformed:
            return _TRANSFORMED
        for size in self._head_sizes:
            if known := self._known.get((record.length, head[:size], tail)):
                skip, (data, view, strides) = known
                start = record.offset + skip
                return _ChunkData(Region(file, file, start, data.size, start), view, strides)

        if not head.startswith(ZIP_MAGIC):
            raise _not_as_listed(file, name)
        members = read_members(Region.whole(file).part(record.offset, record.length, name))
        if isinstance(found := read_tensor(file, name, members), str):
            return found
        storage, view = found
        if view.shape != record.sizes:
            raise _not_as_listed(file, name)
        data, strides = covered_by(name, storage, view)
        stored, size = _ChunkData(data, view, strides), storage.offset - record.offset
        describing = [m.data for m in members.values() if m.name.endswith((".pkl", "byteorder"))]
        is_in_head = all(part.position < storage.position for part in describing)
        if storage.source is file and is_in_head and size <= len(head):
            self._known[record.length, head[:size], tail] = data.offset - record.offset, stored
            self._head_sizes.add(size)
        return stored


def _not_as_listed(file: File, name: str) -> CheckpointError:
    return CheckpointError(
        f"{file.name} does not hold the chunk of {quote(name)} that {DCP_METADATA} puts there. One "
        "is corrupt, or they are from different saves; fetch them again together."
    )


def _describe(
    index: File, name: str, tensor: ChunkedTensor, stored: dict[ChunkRecord, _ChunkData | str]
) -> TensorInfo:
    records = tensor.records.values()
    boxes = [Box.at(record.offsets, record.sizes) for record in records]
    if not tiles(boxes, tensor.shape):
        raise CheckpointError(
            f"The chunks of {quote(name)} in {index.name} overlap, or one is missing. Fetch every "
            "rank's files, or save the checkpoint again."
        )
    parts = []
    for record in records:
        if isinstance(part := stored[record], str):
            return unloadable(index, name, part)
        if part.view.dtype is not tensor.dtype or part.view.shape != record.sizes:
            raise _not_as_listed(part.data.file, name)
        parts.append(part)
    chunks = [
        Chunk(data.file, data.position, strides, box)
        for (data, _, strides), box in zip(parts, boxes, strict=True)
    ]
    info = join(index, name, tensor.dtype, tensor.shape, chunks)
    if any(needs_decoding(data, view) for data, view, _ in parts):
        size = sum(part.data.stored_bytes for part in parts)
        return replace(info, _layout=Decoder(partial(_decode, tensor, boxes, parts), size))
    return info


def _decode(tensor: ChunkedTensor, boxes: list[Box], parts: list[_ChunkData]) -> torch.Tensor:
    whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    for box, part in zip(boxes, parts, strict=True):
        whole[box] = decode(*part)
    return whole


def _verify(records: dict[File, dict[ChunkRecord, str]]) -> None:
    for file, names in records.items():
        for record in sorted(names):
            if not record.is_transformed:
                archive = Region.whole(file).part(record.offset, record.length, names[record])
                verify_members(read_members(archive).values())
