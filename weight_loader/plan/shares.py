"""Divides a load among ranks: into rounds, in each of which every rank reads an equal share."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from ..box import Box, Shape
from ..devices import HOST
from .load_plan import LoadPlan, plan_load
from .moves import Move, make_move
from .options import Options
from .reads import spans_of

_ALIGNMENT = 16  # of a portion in its share, so that it can be viewed as any dtype
_SMALLEST_GRAIN = 256  # bytes


@dataclass(frozen=True)
class Portion:
    move: Move
    index: Box | None  # into the move's result; None for all of it
    shape: Shape
    offset: int  # in its share

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.move.dtype.itemsize

    def as_move(self, device: torch.device) -> Move:
        move, part = self.move, self.index or self.move.part
        if self.index is not None and move.part is not None:
            part = move.part.narrow(self.index)
        return make_move(
            move.name, move.info, part=part, delta=move.delta, dtype=move.dtype, device=device
        )


@dataclass(frozen=True)
class Round:
    shares: list[list[Portion]]  # by rank
    unshared: list[Move]  # every rank reads these for itself
    finished: list[Move]  # the moves that are whole after this round, in order

    @property
    def share_bytes(self) -> int:
        return max((_end(share) for share in self.shares), default=0)

    def reads(self, rank: int, device: torch.device) -> list[Move]:
        whole = [Portion(move, None, move.shape, 0) for move in self.unshared]
        return [portion.as_move(device) for portion in (*self.shares[rank], *whole)]


def own_plan(rounds: list[Round], rank: int, device: torch.device, options: Options) -> LoadPlan:
    """What one rank reads: half of the staging is for reading ahead while the ranks exchange."""
    alone = replace(options.alone(), staging_bytes=max(1, options.staging_bytes // 2))
    moves = [move for one in rounds for move in one.reads(rank, device)]
    return plan_load(moves, alone, streaming=True)


def plan_share(moves: Iterable[Move], options: Options) -> LoadPlan:
    """What this rank would read, if the others had its staging."""
    assert options.group is not None
    rounds = divide(list(moves), options.group.size, options.staging_bytes)
    return own_plan(rounds, options.group.rank, options.device or HOST, options)


def _end(share: list[Portion]) -> int:
    end = share[-1].offset + share[-1].nbytes if share else 0
    return end + -end % _ALIGNMENT


def _can_share(move: Move) -> bool:
    """A portion of a compressed, transposed or DoRA-scaled tensor takes reading all of it."""
    plain = move.part is None and move.info._layout is None
    return (
        move.nbytes > 0
        and not move.needs_norm
        and (plain or spans_of(move.info, move.part) is not None)
    )


def divide(moves: Sequence[Move], ranks: int, staging_bytes: int) -> list[Round]:
    """Every rank computes the same rounds. Shares are equal in the bytes that they read."""
    # A round grows with the group, so that a share stays worth a collective.
    round_bytes = max(1 << 15, staging_bytes // 8) * ranks
    shared = [move for move in moves if _can_share(move)]
    stored = sum(move.stored_bytes for move in shared)
    count = max(1, -(-max(stored, sum(move.nbytes for move in shared)) // round_bytes))
    quota = max(1, -(-stored // (count * ranks)))
    rounds = [Round([[] for _ in range(ranks)], [], []) for _ in range(count)]

    is_shared, position, current = set(shared), 0, 0
    for move in moves:
        if move in is_shared:
            for number, index, shape in _cut(move, position, quota):
                current, rank = divmod(number, ranks)
                share = rounds[current].shares[rank]
                share.append(
                    Portion(move, None if shape == move.shape else index, shape, _end(share))
                )
            position += move.stored_bytes
        else:
            rounds[current].unshared.append(move)
        rounds[current].finished.append(move)
    return rounds


def _cut(move: Move, position: int, quota: int) -> Iterator[tuple[int, Box, Shape]]:
    """Cuts a move wherever the running count of stored bytes passes a multiple of `quota`."""
    shape = move.shape
    if not shape or position // quota == (position + move.stored_bytes - 1) // quota:
        yield position // quota, Box.whole(shape), shape
        return
    # Along the outermost axis whose steps are small enough to keep the shares even.
    axis, step = 0, move.stored_bytes // shape[0]
    while step > max(quota // 16, _SMALLEST_GRAIN):
        axis += 1
        step //= shape[axis]
    inner = tuple(slice(0, length, 1) for length in shape[axis + 1 :])
    for indices in itertools.product(*map(range, shape[:axis])):
        outer, start = tuple(slice(at, at + 1, 1) for at in indices), 0
        while start < shape[axis]:
            length = min(shape[axis] - start, -(-(quota - position % quota) // step))
            index = Box((*outer, slice(start, start + length, 1), *inner))
            yield position // quota, index, (*(1,) * axis, length, *shape[axis + 1 :])
            start, position = start + length, position + length * step
