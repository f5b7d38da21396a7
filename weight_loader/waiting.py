"""Waiting for a network in a way that Ctrl-C ends at once.

A stalled request cannot be interrupted, so it runs on a daemon thread that can be left behind.
ThreadPoolExecutor will not do: a process waits for its threads before it exits.
"""

import atexit
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable
from concurrent import futures
from functools import partial
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

POLL_SECONDS = 0.1
_GRACE_SECONDS = 0.25
_MOST_THREADS = 32


class DaemonThread(threading.Thread):
    def __init__(self, work: Callable[[], None], abandoned: threading.Event) -> None:
        super().__init__(target=work, name="weight-loader", daemon=True)
        self.abandoned = abandoned


class DaemonPool(futures.Executor):
    """Its threads end when they run out of work. `shutdown` abandons what is not done."""

    def __init__(self, most_threads: int) -> None:
        self._spare = most_threads
        self._tasks: deque[tuple[futures.Future[Any], Callable[[], Any]]] = deque()
        self._threads: list[DaemonThread] = []
        self._lock, self._abandoned = threading.Lock(), threading.Event()

    def submit(self, fn: Callable[..., Result], /, *args: Any) -> futures.Future[Result]:  # type: ignore[override]
        future: futures.Future[Result] = futures.Future()
        with self._lock:
            self._tasks.append((future, partial(fn, *args)))
            if self._spare:
                (thread := DaemonThread(self._work, self._abandoned)).start()
                self._threads = [*filter(DaemonThread.is_alive, self._threads), thread]
                self._spare -= 1
        return future

    def _work(self) -> None:
        while not self._abandoned.is_set():
            with self._lock:
                if not self._tasks:
                    self._spare += 1
                    return
                future, task = self._tasks.popleft()
            try:
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        self._abandoned.set()
        _abandon(self._threads if wait else ())


def _abandon(threads: Collection[DaemonThread]) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    for thread in threads:
        thread.abandoned.set()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))


# A thread that returns from C++ into an interpreter that is ending aborts the process.
atexit.register(lambda: _abandon([t for t in threading.enumerate() if isinstance(t, DaemonThread)]))


def pause(seconds: float = 0) -> None:
    """Sleeps, and raises if nobody waits for this thread any longer."""
    thread = threading.current_thread()
    if not isinstance(thread, DaemonThread):
        time.sleep(seconds)
    elif thread.abandoned.wait(seconds):
        raise futures.CancelledError


def are_done(tasks: Collection[futures.Future[Any]], seconds: float) -> bool:
    """Waits that long at most. The first error ends the wait, and is raised."""
    done, pending = futures.wait(tasks, seconds, futures.FIRST_EXCEPTION)
    for task in filter(done.__contains__, tasks):
        task.result()
    return not pending


def concurrently(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    with DaemonPool(_MOST_THREADS) as pool:
        tasks = [pool.submit(function, item) for item in items]
        while not are_done(tasks, POLL_SECONDS):
            pause()
        return [task.result() for task in tasks]


def interruptibly(function: Callable[[], Result]) -> Result:
    """Calls a function that does not answer Ctrl-C itself."""
    if isinstance(threading.current_thread(), DaemonThread):
        return function()
    return concurrently(lambda _: function(), [None])[0]
