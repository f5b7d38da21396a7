"""torch.distributed.checkpoint's safetensors shards: a rank's files hold its chunk of each tensor.

They give each chunk's offsets, but no whole shape and no count of ranks. A tensor ends where its
last chunk does, so the ranks are checked against each other for a lost file.
"""

import json
import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..bits import row_major_strides
from ..box import Box, tiles
from ..catalog import Catalog, Chunk, File, FileCatalog, TensorInfo, read_order
from ..errors import CheckpointError, quote
from ..sources import Folder
from .checks import are_sizes, check_shape, corrupt, parsing, read_json
from .discovery import RANK_SHARD, several_models
from .regions import join

_OFFSETS_KEY = "DCP_SHARDING_INFO"
_WHOLE_FILE = re.compile(r"model-[0-9]+-of-[0-9]+\.safetensors$")
_KEYS = (_OFFSETS_KEY, "DCP_VERSION")


class _RankChunk(NamedTuple):
    rank: int
    number: int  # of its file, among the rank's
    file: File
    info: TensorInfo
    box: Box


def check_whole(files: Sequence[FileCatalog], names: Sequence[str]) -> None:
    """Refuses a rank's file, where its chunks would be taken for whole tensors."""
    for found, name in zip(files, names, strict=True):
        if _OFFSETS_KEY not in found.metadata:
            continue
        if RANK_SHARD.search(name) or any(map(any, _saved_offsets(found).values())):
            raise CheckpointError(
                f"{found.file.name} holds one rank's chunks of a distributed checkpoint, not whole "
                "tensors. Name the folder that has every rank's files, under the names that "
                "save_distributed=True gives them."
            )
        if not _WHOLE_FILE.search(name):
            warnings.warn(
                f"{found.file.name} was written by torch.distributed.checkpoint, and has been "
                "renamed. If its name began with shard-00001, it holds only the first rank's "
                "chunks: name the folder that has every rank's files.",
                stacklevel=2,
            )


def check_total(index: File, files: Sequence[FileCatalog]) -> None:
    """Without save_distributed=True, the ranks overwrite one file, and all count in the index."""
    if not all(_OFFSETS_KEY in found.metadata for found in files):
        return
    notes = read_json(index).get("metadata")
    total = notes.get("total_size") if isinstance(notes, dict) else None
    if type(total) is int and total > sum(i.nbytes for found in files for i in found.tensors):
        raise CheckpointError(
            f"{index.name} counts more bytes than its files hold: they have one rank's chunks of "
            "a distributed checkpoint, not whole tensors. Save it again with save_distributed=True."
        )


def join_shards(folder: Folder, names: Sequence[str], files: Sequence[FileCatalog]) -> Catalog:
    numbers = [tuple(map(int, shard.groups())) for shard in map(RANK_SHARD.match, names) if shard]
    if len({count for _, _, count in numbers}) > 1:
        raise several_models(folder, names)
    parts: dict[str, list[_RankChunk]] = defaultdict(list)
    for (rank, number, _), found in zip(numbers, files, strict=True):
        saved = _saved_offsets(found)
        for info in found.tensors:
            offsets = saved.get(info.name) if _OFFSETS_KEY in found.metadata else None
            if offsets is None or len(offsets) != len(info.shape):
                raise corrupt(found.file, f"it does not say where its {quote(info.name)} belongs")
            box = Box.at(offsets, info.shape)
            parts[info.name].append(_RankChunk(rank, number, found.file, info, box))
    _check_ranks(folder, {(rank, number) for rank, number, _ in numbers}, numbers[0][2], parts)
    tensors = [_join(folder, name, own) for name, own in parts.items()]
    tensors.sort(key=read_order)
    # The offsets are spent, and must not be copied into a converted file.
    files = [
        replace(found, metadata={k: v for k, v in found.metadata.items() if k not in _KEYS})
        for found in files
    ]
    return Catalog(folder.name, {info.name: info for info in tensors}, tuple(files))


def _saved_offsets(found: FileCatalog) -> dict[str, tuple[int, ...]]:
    with parsing(found.file, f"its {_OFFSETS_KEY} is not valid"):
        entries = json.loads(found.metadata.get(_OFFSETS_KEY, "{}"))
        offsets = {name: tuple(entry["saved_offsets"]) for name, entry in entries.items()}
    if not all(map(are_sizes, offsets.values())):
        raise corrupt(found.file, f"an offset in its {_OFFSETS_KEY} is not valid")
    return offsets


def _join(folder: Folder, name: str, parts: list[_RankChunk]) -> TensorInfo:
    first = parts[0].info
    if len({(part.info.dtype, len(part.box)) for part in parts}) == 1:
        axes = zip(*(part.box for part in parts), strict=True)
        shape = tuple(max(bounds.stop for bounds in axis) for axis in axes)
        check_shape(parts[0].file, name, shape)
        if tiles((part.box for part in parts), shape):
            if first.dtype is None:
                return replace(first, shape=shape)
            chunks = [
                Chunk(file, info._offset, row_major_strides(info.shape), box)
                for _, _, file, info, box in parts
                if info.nbytes
            ]
            return join(parts[0].file, name, first.dtype, shape, chunks)
    raise CheckpointError(
        f"The chunks of {quote(name)} in {folder.name} do not fit together: a rank's file is "
        "missing, or is from another save. Fetch every rank's files into an empty folder."
    )


def _check_ranks(
    folder: Folder, present: set[tuple[int, int]], count: int, parts: dict[str, list[_RankChunk]]
) -> None:
    """`present` holds the rank and number of each file, and `count` is the M of N-of-M."""

    def path(rank: int, number: int) -> str:
        return f"{folder.name}/shard-{rank:05}-model-{number:05}-of-{count:05}.safetensors"

    def missing(rank: int, number: int, sign: str) -> CheckpointError:
        return CheckpointError(f"{path(rank, number)} is missing: {sign}. Fetch the rest.")

    ranks, numbers = ({pair[at] for pair in present} for at in (0, 1))
    if absent := set(range(1, len(ranks) + 1)) - ranks:
        raise missing(min(absent), min(numbers), "a later rank's files are there")
    if len(numbers) < count:
        absent = set(range(1, len(numbers) + 2)) - numbers
        raise missing(1, min(absent), "no rank has a file of that number")

    # A rank writes no file where it has no chunk, so an absent file is not always lost. It is, if
    # a tensor stops short of a rank that others are split over. One that is on a single rank may
    # just be replicated, so it counts only beside tensors that are split in two.
    holders = {name: tuple(part.rank for part in own) for name, own in parts.items()}
    lengths = set(map(len, holders.values()))
    following = {
        split[:length]: split[length]
        for split in set(holders.values())
        for length in lengths
        if min(2, len(split) - 1) <= length < len(split)
    }
    for name, own in parts.items():
        rank, number = following.get(holders[name]), own[0].number
        has_ended = own[-1].info.shape != own[0].info.shape or not own[0].info.shape
        if rank is not None and (rank, number) not in present and not has_ended:
            raise missing(rank, number, f"it would hold the end of {quote(name)}")
    if len(ranks) == 1 or not _shows_last_rank(parts, len(ranks)):
        warnings.warn(
            f"{folder.name} has the files of {len(ranks)} rank(s). They do not say how many ranks "
            "there were, and their shapes do not show it. If more saved the checkpoint, the "
            "tensors are too small: fetch the other ranks' files.",
            stacklevel=2,
        )


def _shows_last_rank(parts: dict[str, list[_RankChunk]], last: int) -> bool:
    """Whether the shapes speak for this rank having been the last.

    They do if a tensor ends on it with a shorter chunk. Else, as one layer's outputs are the next
    one's inputs, a split axis should add up to the length of an axis that is not split, and do so
    for more tensors than with a chunk more.
    """
    whole: set[int] = set()
    split: list[tuple[int, int]] = []  # a chunk's length, and the count of chunks
    for own in parts.values():
        for axis in zip(*(part.box for part in own), strict=True):
            length, count = axis[0].stop - axis[0].start, len({bounds.start for bounds in axis})
            if count == 1:
                whole.add(length)
            elif own[-1].rank == last:
                if axis[-1].stop - axis[-1].start < length:
                    return True
                split.append((length, count))
    return sum(n * count in whole for n, count in split) > sum(
        n * (count + 1) in whole for n, count in split
    )
