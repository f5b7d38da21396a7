"""group=, where ranks want different boxes: each gets its own, and no byte is read twice.

A rank's rows are its own bytes, so it reads them. Its columns are spread over the whole tensor, so
the ranks read a share of the rows each, and send each other the columns that they keep.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from operator import mul

import torch

from ..bits import row_major_strides
from ..box import Box, Shape
from ..devices import HOST
from ..devices.ranks import Ranks
from ..errors import MismatchError
from ..plan.moves import Move
from ..plan.options import Options
from ..plan.shares import Portion, Round, divide
from .exchange import fingerprint
from .executor import Executor, releasing

_ALIGNMENT = 16  # of each box in a message, so that it can be viewed as any dtype

Wanted = dict[Move, list[list[Box]]]  # for a move that covers them all, each rank's boxes


def scatter(
    executor: Executor, moves: Sequence[Move], options: Options
) -> dict[Move, torch.Tensor]:
    """Makes this rank's moves, and gives the result of each. Every rank of the group calls it."""
    ranks = options.group
    assert ranks is not None
    place = ranks.aim_at(next((m.device for m in moves if m.device.type == "cuda"), HOST))
    own: dict[str, list[Move]] = defaultdict(list)
    for move in moves:
        # What stays on the host is not sent through a GPU.
        if move.nbytes and place in (HOST, move.device):
            own[f"{move.info.name} {move.dtype} {place.type}"].append(move)
    wanted, receivers = _agree(own, ranks, place)
    answers = ranks.roll_call(fingerprint(list(wanted), HOST), options.staging_bytes)
    if odd := [rank for rank, answer in enumerate(answers) if answer[0] != answers[0][0]]:
        ranks.awaited = False
        raise MismatchError(
            "With group=, every rank must load the same checkpoint and adapters, but rank "
            f"{odd[0]} differs from rank 0."
        )
    # A round is read, packed and received, and what is replicated is packed for every rank.
    staging_bytes = min(staging for _, staging in answers) // ranks.size
    rounds = divide(list(wanted), ranks.size, staging_bytes)
    for one in rounds:
        for move in one.unshared:
            del receivers[move]
    shared = {move for each in receivers.values() for move in each}

    made: dict[Move, torch.Tensor] = {}
    for device in dict.fromkeys(move.device for move in moves):
        alone = [move for move in moves if move.device == device and move not in shared]
        with releasing(executor.run(alone, replace(options, group=None))) as results:
            made.update(zip(alone, [t for _, tensors in results for t in tensors], strict=True))
    for move in shared:
        made[move] = move.into if move.into is not None else _allocate(move)
    views = {cover: [made[move] for move in each] for cover, each in receivers.items()}
    reads = [portion.as_move(place) for one in rounds for portion in one.shares[ranks.rank]]
    ahead = replace(options.alone(), staging_bytes=max(1, options.staging_bytes // 2))
    with closing(executor.stream(reads, ahead)) as stream:
        for one in rounds:
            values = [next(stream)[1] for _ in one.shares[ranks.rank]]
            _exchange(one, values, wanted, views, ranks, place, is_last=one is rounds[-1])
    for device in {move.device for move in shared if move.device.type == "cuda"}:
        torch.cuda.current_stream(device).synchronize()
    return made


def _allocate(move: Move) -> torch.Tensor:
    return torch.empty(move.shape, dtype=move.dtype, device=move.device)


def _agree(
    own: dict[str, list[Move]], ranks: Ranks, place: torch.device
) -> tuple[Wanted, dict[Move, list[Move]]]:
    """The tensors in which every rank wants something, and some would read the same bytes."""
    asked = {
        key: [[(axis.start, axis.stop, axis.step) for axis in _box(move)] for move in each]
        for key, each in own.items()
    }
    everyone = [json.loads(text) for text in ranks.gather_bytes(json.dumps(asked).encode())]
    wanted, receivers = {}, {}
    for key in everyone[0]:
        if not all(key in theirs for theirs in everyone):
            continue
        boxes = [[Box(slice(*axis) for axis in box) for box in theirs[key]] for theirs in everyone]
        move, every = own[key][0], [box for theirs in boxes for box in theirs]
        if _interleave(every, move.info.shape):
            axes = zip(*every, strict=True)
            part = Box(slice(min(a.start for a in x), max(a.stop for a in x), 1) for x in axes)
            shape, size = part.shape, math.prod(part.shape) * move.dtype.itemsize
            cover = replace(move, shape=shape, nbytes=size, device=place, into=None)
            cover = replace(cover, part=None if shape == move.info.shape else part)
            wanted[cover], receivers[cover] = boxes, own[key]
    return wanted, receivers


def _box(move: Move) -> Box:
    return Box.whole(move.shape) if move.part is None else move.part


def _interleave(boxes: list[Box], shape: Shape) -> bool:
    strides = row_major_strides(shape)
    ranges = sorted(
        (sum(map(mul, box.offsets, strides)), sum(map(mul, (a.stop - 1 for a in box), strides)))
        for box in boxes
    )
    return any(first <= last for (_, last), (first, _) in pairwise(ranges))


def _meetings(portion: Portion, boxes: list[Box]) -> Iterator[tuple[int, Box, Box]]:
    """For each box that meets the portion: its number, and the meeting in it and in the portion."""
    held = _box(portion.move)
    held = held if portion.index is None else held.narrow(portion.index)
    for number, box in enumerate(boxes):
        if all(a.start < b.stop and b.start < a.stop for a, b in zip(box, held, strict=True)):
            inner = box.inside(held)
            pairs = zip(box.narrow(inner), held.offsets, strict=True)
            if 0 not in inner.shape:
                yield number, inner, Box(slice(a.start - o, a.stop - o, a.step) for a, o in pairs)


def _exchange(
    one: Round,
    values: list[torch.Tensor],
    wanted: Wanted,
    views: dict[Move, list[torch.Tensor]],
    ranks: Ranks,
    place: torch.device,
    is_last: bool,
) -> None:
    read = list(zip(one.shares[ranks.rank], values, strict=True))
    sent = [
        [
            tensor[box]
            for own, tensor in read
            for _, _, box in _meetings(own, wanted[own.move][rank])
        ]
        for rank in range(ranks.size)
    ]
    received = [
        [
            views[portion.move][number][box]
            for portion in share
            for number, box, _ in _meetings(portion, wanted[portion.move][ranks.rank])
        ]
        for share in one.shares
    ]
    with torch.inference_mode():
        for view, tensor in zip(received[ranks.rank], sent[ranks.rank], strict=True):
            view.copy_(tensor)
        sent[ranks.rank], received[ranks.rank] = [], []
        outgoing, sent_sizes, rooms = _message(sent, place)
        for room, tensor in rooms:
            room.copy_(tensor)
        incoming, received_sizes, rooms = _message(received, place)
        ranks.roll_call()
        ranks.awaited = not is_last
        if wanted:
            ranks.all_to_all(incoming, outgoing, received_sizes, sent_sizes)
        for room, view in rooms:
            view.copy_(room)


def _message(
    tensors: list[list[torch.Tensor]], place: torch.device
) -> tuple[torch.Tensor, list[int], list[tuple[torch.Tensor, torch.Tensor]]]:
    """A buffer, how many of its bytes are each rank's, and the room in it for each tensor."""
    padded = [[each.nbytes + -each.nbytes % _ALIGNMENT for each in own] for own in tensors]
    buffer = torch.empty(sum(map(sum, padded)), dtype=torch.uint8, device=place)
    rooms, offset = [], 0
    for own, sizes in zip(tensors, padded, strict=True):
        for tensor, size in zip(own, sizes, strict=True):
            room = buffer[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            rooms.append((room, tensor))
            offset += size
    return buffer, list(map(sum, padded)), rooms
