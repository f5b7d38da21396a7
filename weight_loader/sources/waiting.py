"""Waiting for a network in a way that Ctrl-C ends at once.

A stalled request cannot be interrupted, so it runs on a daemon thread that can be left behind.
Each such thread has an event that tells it to give up, which it looks at between chunks and tries.
"""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 32
_POLL_SECONDS = 0.1


class Worker(threading.Thread):
    def __init__(self, work: Callable[[], None], abandoned: threading.Event) -> None:
        super().__init__(target=work, name="weight-loader", daemon=True)
        self.abandoned = abandoned


def pause(seconds: float = 0) -> None:
    """Sleeps, and raises if nobody waits for this thread any longer."""
    thread = threading.current_thread()
    if not isinstance(thread, Worker):
        time.sleep(seconds)
    elif thread.abandoned.wait(seconds):
        raise CancelledError


def concurrently(
    function: Callable[[Item], Result], items: Iterable[Item], seconds: float = float("inf")
) -> list[Result]:
    """A map on threads. The first error ends it, and so does a TimeoutError after `seconds`."""
    tasks = list(enumerate(items))[::-1]
    count, deadline = len(tasks), time.monotonic() + seconds
    results: dict[int, Result] = {}
    errors: list[BaseException] = []
    over = threading.Event()

    def work() -> None:
        while not over.is_set():
            try:
                number, item = tasks.pop()
            except IndexError:
                return
            try:
                results[number] = function(item)
            except BaseException as error:  # handed to the thread that waits
                errors.append(error)
            if errors or len(results) == count:
                over.set()

    workers = [Worker(work, over) for _ in range(min(count, _MOST_THREADS))]
    try:
        for worker in workers:
            worker.start()
        while count and not over.wait(_POLL_SECONDS):
            pause()
            if time.monotonic() > deadline:
                raise TimeoutError
    finally:
        over.set()
    if errors:
        raise errors[0]
    for worker in workers:
        worker.join()
    return [results[number] for number in range(count)]


def interruptibly(function: Callable[[], Result], seconds: float = float("inf")) -> Result:
    """Calls a function that does not answer Ctrl-C itself."""
    if isinstance(threading.current_thread(), Worker) and seconds == float("inf"):
        return function()
    return concurrently(lambda _: function(), [None], seconds)[0]
