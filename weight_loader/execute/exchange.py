"""group=: each rank reads its share, casts and fuses it, and the ranks exchange the results."""

import hashlib
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, nullcontext
from functools import cache

import torch

from ..devices import HOST
from ..devices.ranks import Ranks
from ..encoding import Recoded
from ..errors import MismatchError
from ..plan.load_plan import LoadPlan
from ..plan.moves import Move
from ..plan.options import Options
from ..plan.shares import Round, divide, own_plan
from .cpu import Allocator
from .progress import metering
from .windows import Finished

Stream = Callable[[LoadPlan], Generator[tuple[str, torch.Tensor], None, None]]


def exchange(
    moves: Sequence[Move], options: Options, streaming: bool, stream: Stream
) -> Generator[Finished, None, None]:
    """Agrees with the other ranks now, and returns a generator that makes every move."""
    ranks, progress = options.group, options.progress
    assert ranks is not None
    place = ranks.aim_at(moves[0].device if moves else options.device or HOST)
    answers = ranks.roll_call(fingerprint(moves, place), options.staging_bytes)
    if odd := [rank for rank, answer in enumerate(answers) if answer[0] != answers[0][0]]:
        ranks.awaited = False
        raise MismatchError(
            "With group=, every rank must ask for the same tensors, slices, dtypes and adapters, "
            f"but rank {odd[0]} differs from rank 0. Give each set of ranks that agree a group of "
            "its own. A model of DTensors needs no group."
        )
    rounds = divide(moves, ranks.size, min(staging for _, staging in answers))
    own = stream(own_plan(rounds, ranks.rank, place, options))

    def deliver() -> Generator[Finished, None, None]:
        try:
            yield [], []
            with (
                closing(own),
                metering(progress, moves) if progress else nullcontext() as meter,
                closing(_Exchange(rounds, ranks, place)) as running,
            ):
                for one in rounds:
                    results = running.run(one, (tensor for _, tensor in own), streaming)
                    if meter:
                        meter.advance(sum(move.stored_bytes for move in one.finished))
                    yield [move.name for move in one.finished], results
        except BaseException as error:
            ranks.report(error)
            raise

    # Started here, so that closing it tells the others even if nothing was taken from it.
    results = deliver()
    next(results)
    return results


def fingerprint(moves: Sequence[Move], place: torch.device) -> int:
    digest = hashlib.blake2b(place.type.encode(), digest_size=7)
    for move in moves:
        info = move.info
        digest.update(repr((info.name, info.dtype, info.shape, move.part, move.dtype)).encode())
        delta = move.delta or (info._layout.delta if isinstance(info._layout, Recoded) else None)
        for data in delta.as_bytes() if delta else ():
            digest.update(data)
    return int.from_bytes(digest.digest(), "little")


@cache
def _exchange_stream(place: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(place)


class _Exchange:
    """On a GPU it has its own stream, so a collective holds up neither reads nor the caller."""

    def __init__(self, rounds: list[Round], ranks: Ranks, place: torch.device) -> None:
        self._ranks, self._last = ranks, rounds[-1]
        largest = max(one.share_bytes for one in rounds)
        self._outgoing = torch.empty(largest, dtype=torch.uint8, device=place)
        self._incoming = torch.empty(largest * ranks.size, dtype=torch.uint8, device=place)
        self._stream = _exchange_stream(place) if place.type == "cuda" else None
        self._allocator = Allocator()
        self._results: dict[Move, torch.Tensor] = {}
        self._written: set[torch.cuda.Stream] = set()

    def run(self, one: Round, own: Iterator[torch.Tensor], streaming: bool) -> list[torch.Tensor]:
        ranks, size = self._ranks, one.share_bytes
        portions = [(rank, portion) for rank, share in enumerate(one.shares) for portion in share]
        for move in (*one.unshared, *(portion.move for _, portion in portions)):
            self._allocate(move)
        self._wait_for_caller()

        for portion in one.shares[ranks.rank]:
            room = self._outgoing[portion.offset :][: portion.nbytes]
            self._write(room.view(portion.move.dtype).view(portion.shape), next(own))
        for move in one.unshared:
            self._write(self._results[move], next(own))
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            ranks.roll_call()
            ranks.awaited = one is not self._last
            if size:
                ranks.all_gather(self._incoming[: size * ranks.size], self._outgoing[:size])
        for rank, portion in portions:
            data = self._incoming[rank * size + portion.offset :][: portion.nbytes]
            result, index = self._results[portion.move], portion.index
            values = data.view(portion.move.dtype).view(portion.shape)
            self._write(result if index is None else result.detach()[index], values)
        # As without a group, what is handed over is complete, on whichever stream it is used.
        if streaming or one is self._last:
            self._wait_for_writes()
        return [self._results.pop(move) for move in one.finished]

    def _allocate(self, move: Move) -> None:
        if move in self._results:
            return
        if move.into is not None:
            self._results[move] = move.into
        elif move.device == HOST:
            self._results[move] = self._allocator.allocate([move.shape], [move.dtype])[0][0]
        else:
            self._results[move] = torch.empty(move.shape, dtype=move.dtype, device=move.device)

    def _write(self, target: torch.Tensor, values: torch.Tensor) -> None:
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            with torch.inference_mode():
                target.copy_(values)
            if self._stream is not None:
                values.record_stream(self._stream)
            if target.is_cuda:
                self._written.add(torch.cuda.current_stream(target.device))

    def close(self) -> None:
        self._wait_for_writes()

    def _wait_for_caller(self) -> None:
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))

    def _wait_for_writes(self) -> None:
        while self._written:
            self._written.pop().synchronize()
