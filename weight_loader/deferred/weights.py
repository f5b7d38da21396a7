"""The mapping that `ckpt.deferred()` gives."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

import torch

from ..execute import Executor
from ..plan.moves import Moves
from ..plan.options import Options
from ..target.recording import Recording
from .backlog import Backlog
from .placeholder import Contents
from .recorder import Recorder


class Deferred(Mapping[str, torch.Tensor]):
    """Names and placeholders, in read order. `target` is where the engine put them."""

    def __init__(self, executor: Executor, moves: Moves, options: Options) -> None:
        self.target = Recording({info.name: info for info in moves.infos})
        self._moves, self._backlog = moves, Backlog(executor, moves, options)
        self._recorder = Recorder(self.target, self._backlog)
        self._alive: dict[str, weakref.ref[Contents]] = {}

    def __getitem__(self, name: str) -> torch.Tensor:
        number = self._backlog.numbers[name]
        if not self._backlog.is_open:
            raise ValueError(f"{name!r} can be looked up only inside its deferred() block")
        if (known := self._alive.get(name)) is None or (contents := known()) is None:
            contents = self._backlog.hand_out(self._moves[number], self._recorder)
            self._alive[name] = weakref.ref(contents)
        return contents.whole()

    def __contains__(self, name: object) -> bool:
        return name in self._backlog.numbers

    def __iter__(self) -> Iterator[str]:
        return iter(self._moves.names)

    def __len__(self) -> int:
        return len(self._moves)


@contextmanager
def deferring(executor: Executor, moves: Moves, options: Options) -> Iterator[Deferred]:
    weights = Deferred(executor, moves, options)
    try:
        weights._backlog.pause_collector()
        with weights._recorder:
            yield weights
        for contents in weights._backlog.finish():
            weights._recorder.note_kept(contents)
    finally:
        weights._backlog.close()
        weights._recorder.changed.clear()


def watching(weights: Deferred) -> AbstractContextManager[object]:
    """After the block: inside this, the recording goes on noting what is made from the weights."""
    return weights._recorder
