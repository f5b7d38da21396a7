"""Reports progress, in the caller's thread."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from ..plan.moves import Move


class Meter:
    def __init__(self, report: Callable[[int, int], object], total: int) -> None:
        self._report, self._total = report, total
        self._done, self._reported = 0, -1
        self.show()

    def show(self, under_way: int = 0) -> None:
        done = min(self._done + under_way, self._total)
        if done > self._reported:
            self._reported = done
            self._report(done, self._total)

    def advance(self, finished: int) -> None:
        self._done += finished
        self.show()


@contextmanager
def metering(
    progress: bool | Callable[[int, int], object], moves: Iterable[Move]
) -> Iterator[Meter]:
    """To the caller's function, or else to a bar."""
    total = sum(move.stored_bytes for move in moves)
    if callable(progress):
        yield Meter(progress, total)
        return
    from rich import progress as bars
    from rich.console import Console

    columns = bars.BarColumn(), bars.DownloadColumn(), bars.TransferSpeedColumn()
    console = Console(stderr=True)
    with bars.Progress("Loading", *columns, console=console, redirect_stdout=False) as bar:
        task = bar.add_task("")
        yield Meter(lambda done, total: bar.update(task, completed=done, total=total), total)
