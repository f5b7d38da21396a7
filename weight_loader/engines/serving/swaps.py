"""One rank's side of a swap: in place where that can be done, and otherwise by a reload."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import TypeVar

from ...checkpoint import Checkpoint
from ...errors import CheckpointError
from ...live.pristine import check_untouched
from .protocol import Mix, NotSwappable
from .reloading import Reload, Reloader

_Result = TypeVar("_Result")


def off_the_loop(work: Callable[[], _Result]) -> Future[_Result]:
    """On a thread, since a call stops the engine's loop."""
    future = (thread := ThreadPoolExecutor(1, "weight_loader-stage")).submit(work)
    thread.shutdown(wait=False)
    return future


class Swaps:
    def __init__(self, reloader: Reloader) -> None:
        self._reloader, self._rank = reloader, reloader.rank
        self._reload: Future[Reload] | None = None
        self._preparing: Future[None] | None = None  # of a swap in place
        self._base: Checkpoint | None = None  # that the reload was staged from
        self._digest = self._size = 0

    @property
    def reloads(self) -> bool:
        return self._reload is not None

    def stage(self, mix: Mix) -> tuple[int, int] | None:
        """Reads and checks, and answers as `poll` does. No weight changes."""
        self.wait()
        self._reload = self._preparing = None
        self._digest, self._size, to_fuse = self._rank.stage(mix)
        if to_fuse is not None:
            self._base = base = self._base_on_disk()
            self._reload = off_the_loop(partial(Reload, self._reloader, base, base, to_fuse))
        else:
            self._preparing = off_the_loop(self._rank.prepare)
        return self.poll()

    def wait(self) -> None:
        """Until no thread is using the rank's swappers."""
        wait([self._preparing] if self._preparing else [])

    def _base_on_disk(self) -> Checkpoint:
        cause = "This swap reads the base again, as the engine quantises or repacks what it changes"
        if (base := self._rank.on_disk) is None:
            raise NotSwappable(f"{cause}, but the base came as tensors. Update from files first.")
        try:
            check_untouched(base.values())
        except CheckpointError as error:
            lost = str(error).partition(". ")[0].rstrip(".")
            raise NotSwappable(f"{cause}. {lost}. Update from files first.") from None
        return base

    def poll(self) -> tuple[int, int] | None:
        """A digest of the adapters and the bytes that were read, or None until it is staged."""
        if self._preparing is not None:
            if not self._preparing.done():
                return None
            self._preparing.result()
        if self._reload is None:
            return self._digest, self._size
        if not self._reload.done():
            return None
        return self._digest, self._size + self._reload.result().bytes_read

    def commit(self) -> None:
        if self._preparing is not None:
            self._preparing.result()  # at the start, no poll has come first to raise its error
        if self._reload is not None:
            reload = self._reload.result()
            if self._rank.on_disk is not self._base:
                raise NotSwappable("The base was replaced while the swap was staged. Swap again.")
            self._write(reload.commit)
        self._rank.commit()

    def revert(self) -> None:
        if self._reload is not None and (reload := self._reload.result()).has_written:
            self._write(reload.revert)
        self._rank.revert()

    def _write(self, write: Callable[[], None]) -> None:
        self._rank.take_out()
        self._rank.is_torn = True  # until one has gone through
        try:
            write()
        finally:
            self._rank.on_disk = self._base

    def settle(self) -> None:
        self.wait()
        if self._reload is not None and self._reload.done() and not self._reload.exception():
            off_the_loop(self._reload.result().settle().clear)
        self._reload = self._preparing = self._base = None
        self._rank.settle()
