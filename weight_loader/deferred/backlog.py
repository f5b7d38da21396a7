"""The reads that are put off: writes into the model, and placeholders that may yet be kept."""

from __future__ import annotations

import gc
import math
import re
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..box import Box, Shape
from ..execute.executor import Executor, releasing
from ..execute.scatter import scatter
from ..plan.moves import Move, Moves
from ..plan.options import Options
from ..target.recording import Write
from .placeholder import Contents, Owner

# A run costs about as much as reading this, so smaller tensors are read with others of their kind.
_SMALL_BYTES = 1 << 20


def narrowed(
    move: Move,
    box: Box,
    shape: Shape,
    dtype: torch.dtype,
    device: torch.device,
    into: torch.Tensor | None = None,
) -> Move:
    """The move for a box of this one's result."""
    part = move.part
    if shape != move.shape:
        part = box if part is None else part.narrow(box)
    size = math.prod(shape) * dtype.itemsize
    return Move(move.name, move.info, part, move.delta, shape, dtype, size, device, into)


class Backlog:
    def __init__(self, executor: Executor, moves: Moves, options: Options) -> None:
        self._executor, self._moves, self._options = executor, moves, options
        self._pending: dict[Write, Move] = {}
        self._handed: list[weakref.ref[Contents]] = []
        self._ahead: dict[str, torch.Tensor] = {}
        self.is_open = True
        self._has_paused_collector = False

    def hand_out(self, move: Move, owner: Owner) -> Contents:
        self._handed.append(weakref.ref(contents := Contents(move, owner)))
        return contents

    def add(self, write: Write, move: Move) -> None:
        self._check_open(move.name)
        self._pending[write] = move

    def waiting(self) -> list[Write]:
        return list(self._pending)

    def run(self, writes: Iterable[Write]) -> None:
        """Makes those that are pending. If it fails, they still are."""
        if not (due := [write for write in writes if write in self._pending]):
            return
        moves = [self._pending[write] for write in due]
        with _unwatched():
            if len(moves) == 1 and (values := self._small(moves[0])) is not None:
                _write(moves[0], values)
            else:
                self._load(moves, self._options.alone())
        for write in due:
            del self._pending[write]

    def read(self, contents: Contents) -> None:
        if contents.values is not None:
            return
        self._check_open((move := contents.move).name)
        self._resume_collector()  # from here on, garbage may hold real tensors
        with _unwatched():
            if (values := self._small(move)) is None:
                [values] = self._load([move], self._options.alone())
            contents.fill(values.to(move.device, move.dtype))

    def finish(self) -> list[Contents]:
        """Makes every write, and reads what is kept, as one plan. Gives what is kept."""
        self._ahead.clear()
        if (
            sum(c.move.nbytes for c in self._kept() if c.values is None)
            > self._options.staging_bytes
        ):
            gc.collect()  # garbage may be all that holds them
        kept = self._kept()
        unread = [contents for contents in kept if contents.values is None]
        # What is kept is read once, and its writes are made from that.
        whole = {c.move.name: c for c in unread if c.order is None and self._is_whole(c.move)}
        moves = list(self._pending.values())
        copied = [m for m in moves if m.name in whole and m.dtype is whole[m.name].move.dtype]
        if copied:
            moves = list(dict.fromkeys(moves).keys() - copied)
        with _unwatched():
            results = self._load([*(contents.move for contents in unread), *moves], self._options)
            for contents, values in zip(unread, results, strict=True):
                contents.fill(values)
            for move in copied:
                own = whole[move.name].values
                assert own is not None
                _write(move, own if move.part is None else own[move.part])
        for contents in kept:
            contents.become_real()
        return kept

    def close(self) -> None:
        self.is_open = False
        self._pending.clear()
        self._ahead.clear()
        self._handed.clear()
        self._resume_collector()

    def pause_collector(self) -> None:
        """Noting thousands of writes would set off collections of the whole heap, for nothing."""
        self._has_paused_collector = gc.isenabled()
        gc.disable()

    def _resume_collector(self) -> None:
        if self._has_paused_collector:
            self._has_paused_collector = False
            gc.enable()

    def _is_whole(self, move: Move) -> bool:
        return move.part is None and move.dtype is self._moves.dtypes[self.numbers[move.name]]

    def _kept(self) -> list[Contents]:
        alive = filter(None, (reference() for reference in self._handed))
        return [each for each in alive if any(view() is not None for view in each.views)]

    def _check_open(self, name: str) -> None:
        if not self.is_open:
            raise ValueError(f"{name!r} was never read: its deferred() block has ended")

    def _load(self, moves: Sequence[Move], options: Options) -> list[torch.Tensor]:
        """The new tensors among the results."""
        order = sorted(moves, key=lambda move: self.numbers[move.name])
        if options.group is not None:
            made = scatter(self._executor, order, options)
        else:
            devices = list(dict.fromkeys(move.device for move in order))
            if len(devices) > 1:  # as the results come
                order.sort(key=lambda move: devices.index(move.device))
            with releasing(self._executor.run(order, options)) as results:
                tensors = [tensor for _, own in results for tensor in own]
            made = dict(zip(order, tensors, strict=True))
        return [made[move] for move in moves if move.into is None]

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self._moves.names)}

    @cached_property
    def _kinds(self) -> dict[str, Iterator[int]]:
        """The small tensors that are not read ahead yet, by their names without the numbers."""
        kinds = defaultdict(list)
        for number, name in enumerate(self._moves.names):
            if self._moves.sizes[number] < _SMALL_BYTES:
                kinds[_kind(name)].append(number)
        return {kind: iter(numbers) for kind, numbers in kinds.items()}

    def _small(self, move: Move) -> torch.Tensor | None:
        """A small tensor's values. What a loader does to one expert's scale, it does to all."""
        number = self.numbers[move.name]
        if move.part is not None or number in self._moves.parts:
            return None
        if move.name not in self._ahead and self._moves.sizes[number] < _SMALL_BYTES:
            held = sum(tensor.nbytes for tensor in self._ahead.values())
            batch, room = {number}, (self._options.staging_bytes // 4 - held) // 4
            for other in self._kinds[_kind(move.name)]:
                if (room := room - self._moves.sizes[other]) < 0:
                    break
                if other > number:
                    batch.add(other)
            # On the host: no more goes to a device than is asked for there.
            moves = [replace(self._moves[n], device=torch.device("cpu")) for n in sorted(batch)]
            if any(each.is_computed for each in moves) and move.device.type != "cpu":
                return None  # the result may differ by the kind of device
            self._ahead |= self._executor.load(moves, self._options.alone())
        return self._ahead.pop(move.name, None)


def _kind(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _write(move: Move, values: torch.Tensor) -> None:
    assert move.into is not None
    with torch.inference_mode():
        move.into.copy_(values)


@contextmanager
def _unwatched() -> Iterator[None]:
    """No mode has any business in the executor, ours or the engine's."""
    has_modes = torch._C._len_torch_dispatch_stack()
    with (
        torch._C.DisableTorchFunction(),
        _disable_current_modes() if has_modes else nullcontext(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield
