"""Call a function in a process of its own, which inherits no allocator, pool or cache."""

import multiprocessing
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TypeVar

from benchmarks import host

T = TypeVar("T")

# Only what every trial needs, and nothing that starts CUDA, which a forked child could not use.
_PRELOAD = ["numpy", "torch", "safetensors.torch"]
_TIMEOUT_SECONDS = 1800


class TrialError(Exception):
    """The function raised, crashed or hung. The message fits a table's cell."""


def call_fresh(function: Callable[[], T], *, spawn: bool = False) -> T:
    """The result of a picklable function, from a new process.

    The process is forked from a server that has only imported torch, which saves seconds.
    `spawn` starts a new interpreter instead, to check that forking changes no figure.
    """
    multiprocessing.set_forkserver_preload(_PRELOAD)
    start = (
        multiprocessing.get_context("spawn").Process
        if spawn
        else multiprocessing.get_context("forkserver").Process
    )
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = start(target=_answer, args=(function, sender))
    with sender:
        child.start()
    result: T
    try:
        if not receiver.poll(_TIMEOUT_SECONDS):
            raise TrialError(f"no answer in {_TIMEOUT_SECONDS} s")
        result, error = receiver.recv()
        child.join(30)  # lets it remove its temporary files
    except EOFError:
        child.join()
        raise TrialError(f"the process died with status {child.exitcode}") from None
    finally:
        child.kill()
        child.join()
        receiver.close()
    if error:
        raise TrialError(error)
    return result


def _answer(function: Callable[[], object], sender: Connection) -> None:
    host.unshare_pages()
    try:
        sender.send((function(), None))
    except Exception as error:
        traceback.print_exc()
        sender.send((None, " ".join(f"{type(error).__name__}: {error}".split())[:300]))
