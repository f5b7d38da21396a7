"""Reports progress, in the caller's thread."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Meter:
    def __init__(self, report: Callable[[int, int], object] | None, total: int) -> None:
        self._report, self._total = report, total
        self._done, self._reported = 0, -1

    @property
    def active(self) -> bool:
        return self._report is not None

    def show(self, under_way: int = 0) -> None:
        done = min(self._done + under_way, self._total)
        if self._report is not None and done > self._reported:
            self._reported = done
            self._report(done, self._total)

    def advance(self, finished: int) -> None:
        self._done += finished
        self.show()


@contextmanager
def reporting(
    progress: bool | Callable[[int, int], object],
) -> Iterator[Callable[[int, int], object] | None]:
    if progress is not True:
        yield progress or None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = bars.BarColumn(), bars.DownloadColumn(), bars.TransferSpeedColumn()
    console = Console(stderr=True)
    with bars.Progress("Loading", *columns, console=console, redirect_stdout=False) as bar:
        task = bar.add_task("")
        yield lambda done, total: bar.update(task, completed=done, total=total)
