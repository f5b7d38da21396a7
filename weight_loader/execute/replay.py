"""A rehearsed swap, launched again with no plan: making one takes longer than the GPU's work.

It is found by everything that its table was made from, so it cannot be stale.
"""

from collections.abc import Callable, Hashable, Sequence
from weakref import WeakKeyDictionary, ref

import torch

from ..bits import is_dense
from ..catalog import Memory
from ..delta import LowRank
from ..encoding import Recoded
from ..plan.moves import Move

# Queues the kernels at a strength, with a flag for each move to raise on overflow.
Launches = Callable[[float, torch.Tensor], None]


class Replays:
    """Each lasts as long as its first factors."""

    def __init__(self) -> None:
        self._kept: WeakKeyDictionary[LowRank, tuple[Hashable, Launches]] = WeakKeyDictionary()

    def keep(self, moves: Sequence[Move], launches: Launches) -> None:
        if (first := _first_term(moves)) and (key := _key(moves, first[1])):
            self._kept[first[0]] = key, launches

    def find(self, moves: Sequence[Move]) -> Callable[[torch.Tensor], None] | None:
        if not ((first := _first_term(moves)) and (kept := self._kept.get(first[0]))):
            return None
        (key, launches), strength = kept, first[1]
        return (lambda flags: launches(strength, flags)) if key == _key(moves, strength) else None


def _first_term(moves: Sequence[Move]) -> tuple[LowRank, float] | None:
    return next(iter(moves[0].delta.terms), None) if moves and moves[0].delta else None


def _key(moves: Sequence[Move], strength: float) -> Hashable | None:
    """None unless each move adds one product, at this strength, within the GPU's memory."""
    key = []
    for move in moves:
        delta, file, target = move.delta, move.info._file, move.into
        if delta is None or target is None or not isinstance(file, Memory) or move.part:
            return None
        if len(delta.terms) != 1 or delta.terms[0][1] != strength or delta.rows:
            return None
        if not (delta.row_scale is delta.column_scale is delta.magnitude is None):
            return None
        source = file.tensor
        if isinstance(move.info._layout, Recoded) or source.device != move.device:
            return None
        if not (is_dense(source) and is_dense(target)):
            return None
        places = source.data_ptr(), target.data_ptr(), move.device
        key.append((ref(delta.terms[0][0]), *places, source.dtype, move.dtype, move.shape))
    return tuple(key)
