"""The plan of a load: how each move gets its bytes, in which reads, and in which windows."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, compress, count, groupby, repeat
from operator import attrgetter, is_not

import numpy as np
import torch

from ..bits import is_dense
from ..catalog import Decoder, File, Memory
from ..devices import HOST
from ..dtypes import CASTABLE
from ..encoding import Recoded
from ..sources import RemoteFile
from .moves import Move, Moves, stored_dtype
from .options import Options
from .reads import (
    SPAN,
    Reads,
    Span,
    gathering_spans,
    plan_reads,
    plan_spans,
    span_records,
    spans_of,
)
from .recodes import Recode, plan_recodes

# With nothing to bound, windows start small, so that reading starts at once, and then grow.
_FIRST_BYTES, _LARGEST_BYTES = 32 << 20, 1 << 30


@dataclass(frozen=True)
class Plan:
    """What a load would do."""

    read_count: int
    read_bytes: int
    output_bytes: int


@dataclass(frozen=True)
class Window:
    """Moves onto one device that are allocated, read and handed over together."""

    number: int  # the group of its reads
    moves: range
    nbytes: int


@dataclass(frozen=True)
class LoadPlan:
    moves: Moves
    options: Options
    streaming: bool  # the consumer drops tensors as it goes, so only what is read ahead needs room
    windows: dict[torch.device, list[Window]]
    budget: int | None  # how many bytes of windows may be alive at once; None for no bound
    reads: Reads  # straight to the destinations, which are numbered from each window's first
    # Moves whose values are first put together on the host: a transposed view, a compressed
    # member, a weight under DoRA. Each has these spans, read as the group of its number.
    gathered: dict[int, list[Span]]
    gathering: Reads
    mapped: dict[int, int]  # moves that are views of their file, and their offsets there
    # By the number of its first move. Their reads are among `gathering`, in later groups.
    recodes: dict[int, Recode]

    def summary(self) -> Plan:
        reads = np.concatenate((self.reads.reads, self.gathering.reads))
        size = reads["aligned_length" if self.options.io == "direct" else "length"].sum()
        layouts = [self.moves.infos[number]._layout for number in self.gathered]
        layouts += [f.info._layout for recode in self.recodes.values() for f in recode.fetches]
        decoders = enumerate(layout for layout in layouts if isinstance(layout, Decoder))
        decoded = {decoder.shared or n: decoder.stored_bytes for n, decoder in decoders}.values()
        return Plan(len(reads) + len(decoded), int(size) + sum(decoded), sum(self.moves.sizes))


def plan_load(given: Iterable[Move], options: Options, streaming: bool = False) -> LoadPlan:
    moves = _by_device(Moves.of(given))
    # These passes over every move are in C, which counts at 30,000 of them.
    stored_dtypes = map(attrgetter("dtype"), moves.infos)
    cast = list(compress(count(), map(is_not, stored_dtypes, moves.dtypes)))
    straight, gathered, recoded = _route(moves, cast)
    recodes = plan_recodes(moves, recoded, options.strip_bytes) if recoded else []
    joined = {number for recode in recodes for number in recode.moves[1:]}
    mapped = _mappable(moves, straight, {*gathered, *recoded}) if options.io == "mmap" else {}
    windows, budget = _schedule(moves, gathered, mapped, joined, options.staging_bytes, streaming)

    # A span for every move, as if all were whole and plain. Those that are not get an empty one.
    infos, spans = moves.infos, np.zeros(len(moves), SPAN)
    stretches = [(file, len(list(run))) for file, run in groupby(map(attrgetter("_file"), infos))]
    files: dict[File | Memory, int] = {}
    numbers = [files.setdefault(file, len(files)) for file, _ in stretches]
    spans["file"], spans["rows"] = np.repeat(numbers, [length for _, length in stretches]), 1
    for field, column in (("offset", "_offset"), ("row_bytes", "nbytes")):
        spans[field] = np.fromiter(map(attrgetter(column), infos), np.int64, len(infos))
    spans["stride"] = spans["row_bytes"]
    spans["row_bytes"][[*straight, *gathered, *mapped, *recoded]] = 0
    if cast:
        spans["source_type"][cast] = [CASTABLE.get(stored_dtype(infos[n]), 0) for n in cast]
        spans["target_type"][cast] = [CASTABLE.get(moves.dtypes[n], 0) for n in cast]
    every = [window for own in windows.values() for window in own]
    spans["group"] = np.repeat(np.arange(len(every)), [len(window.moves) for window in every])
    firsts = np.array([window.moves.start for window in every], np.int64)
    spans["tensor"] = np.arange(len(moves)) - firsts[spans["group"]]

    places = spans[["tensor", "group"]][list(straight)].tolist()
    others = [
        (span, tensor, *kernel_types(moves[number], stored_dtype(infos[number])), group)
        for (number, own), (tensor, group) in zip(straight.items(), places, strict=True)
        for span in (() if number in mapped else own)
    ]
    if others:
        spans = np.concatenate((spans, span_records(others, files)))
    reads = plan_reads(list(files), spans, options.read_bytes)
    groups = gathered | {f.group: f.spans for recode in recodes for f in recode.fetches}
    fetched = [
        (span._replace(position=0), buffer, 0, 0, number)
        for number, own in groups.items()
        for buffer, span in enumerate(own)
    ]
    gathering = plan_spans(fetched, options.read_bytes) if fetched else reads.between(0, 0)
    by_move = {recode.moves[0]: recode for recode in recodes}
    return LoadPlan(
        moves, options, streaming, windows, budget, reads, gathered, gathering, mapped, by_move
    )


def kernel_types(move: Move, source: torch.dtype) -> tuple[int, int]:
    """The kernels' numbers for what a move converts from and to; 0 where bytes are copied."""
    is_converted = source is not move.dtype or (move.delta is not None and move.delta.terms)
    return (CASTABLE[source], CASTABLE[move.dtype]) if is_converted else (0, 0)


def has_kernel(source: torch.dtype | None, target: torch.dtype) -> bool:
    return source is target or (source in CASTABLE and target in CASTABLE)


def needs_temporary(view: torch.Tensor) -> bool:
    """Whether the executor cannot write the result where it belongs."""
    return not (view.is_cpu or view.is_cuda) or not is_dense(view)


def _by_device(moves: Moves) -> Moves:
    """One device at a time: the disk is the limit, and so one ring is enough."""
    if not moves or moves.devices.count(moves.devices[0]) == len(moves):
        return moves
    order = list(dict.fromkeys(moves.devices))
    return Moves.of(sorted(moves, key=lambda move: order.index(move.device)))


def _route(
    moves: Moves, cast: list[int]
) -> tuple[dict[int, list[Span]], dict[int, list[Span]], list[int]]:
    """The moves that are not whole and plain: read straight to place, gathered, or recoded."""
    layouts = map(attrgetter("_layout"), moves.infos)
    odd = list(compress(count(), map(is_not, layouts, repeat(None))))
    odd += [n for n in cast if not has_kernel(moves.infos[n].dtype, moves.dtypes[n])]
    straight, gathered, recoded = {}, {}, []
    for number in sorted({*odd, *moves.parts, *moves.deltas}):
        move = moves[number]
        info, part = move.info, None if move.needs_norm else move.part
        if isinstance(info._layout, Recoded):
            recoded.append(number)
        elif (spans := spans_of(info, part)) is None:
            gathered[number] = gathering_spans(info, part)
        elif move.needs_norm or not has_kernel(info.dtype, move.dtype):
            gathered[number] = spans
        else:
            straight[number] = spans
    return straight, gathered, recoded


def _mappable(moves: Moves, straight: dict[int, list[Span]], computed: set[int]) -> dict[int, int]:
    offsets: dict[int, int] = {}
    ends: dict[File | Memory, int] = {}
    for number, (info, size) in enumerate(zip(moves.infos, moves.sizes, strict=True)):
        dtype, file, offset = moves.dtypes[number], info._file, info._offset
        if number in computed or number in moves.views or number in moves.deltas or not size:
            continue
        if dtype is not info.dtype or moves.devices[number] != HOST or isinstance(file, RemoteFile):
            continue
        if (spans := straight.get(number)) is not None:
            if len(spans) > 1 or spans[0].rows > 1 or spans[0].file is not file:
                continue
            offset = spans[0].offset
        # A misaligned tensor is read, and so is one that would share its bytes with another.
        if offset % dtype.itemsize == 0 and offset >= ends.get(file, 0):
            offsets[number], ends[file] = offset, offset + size
    return offsets


def _is_ready(move: Move) -> torch.device | None:
    """Where its source is, if that is a tensor which needs no copy before the executor takes it."""
    file = move.info._file
    if not isinstance(file, Memory) or move.part or not has_kernel(move.info.dtype, move.dtype):
        return None
    place = file.tensor.device
    return place if is_dense(file.tensor) and place in (HOST, move.device) else None


def _schedule(
    moves: Moves,
    gathered: Iterable[int],
    mapped: Iterable[int],
    joined: set[int],
    staging_bytes: int,
    bounded: bool,
) -> tuple[dict[torch.device, list[Window]], int | None]:
    """`bounded`: a window's memory is the executor's own, and must fit `staging_bytes`.

    A move in `joined` stays in the window of the one before it.
    """
    runs = [(device, len(list(same))) for device, same in groupby(moves.devices)]
    temporary = {number for number, view in moves.views.items() if needs_temporary(view)}
    bounded = bounded or bool(temporary) or any(d.type not in ("cpu", "cuda") for d, _ in runs)
    sizes = list(moves.sizes)
    for number in mapped:
        sizes[number] = 0
    for number in gathered:
        place = _is_ready(moves[number])
        bounded = bounded or place is None
        # From a GPU's memory to its own model, nothing is read or allocated: one window will do.
        if place not in (None, HOST) and number in moves.views and number not in temporary:
            sizes[number] = 0

    ends, first, number = list(accumulate(sizes)), 0, 0
    windows: dict[torch.device, list[Window]] = {}
    for device, length in runs:
        own, last = windows.setdefault(device, []), first + length
        limit = min(staging_bytes // 4, _LARGEST_BYTES) if bounded else _FIRST_BYTES
        while first < last:
            before = ends[first] - sizes[first]
            end = bisect_right(ends, before + limit, first + 1, last)
            end += end in joined
            own.append(Window(number, range(first, end), ends[end - 1] - before))
            first, number = end, number + 1
            limit = limit if bounded else min(2 * limit, _LARGEST_BYTES)
    # The readers' buffers take a quarter of the staging, and part-filled huge pages some more.
    return windows, staging_bytes * 5 // 8 + max(sizes, default=0) if bounded else None
