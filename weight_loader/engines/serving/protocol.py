"""A change across ranks, in steps, so that either every rank changes or none does.

stage (read and check) → commit (write) → revert, only if a rank failed → settle (free the rest)
"""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import astuple, dataclass
from typing import Any

from ...errors import AdapterError, CheckpointError, WeightLoaderError, error_class

# The name to show for each adapter, its source and its strength. Plain, since it crosses processes.
Mix = list[tuple[str, str, float]]

# {"result": ...} or {"error": the name of its class, "message": ...}. A worker never raises: the
# executor would stop at the first rank's error, and take the others' answers for later ones.
Answer = dict[str, Any]
Call = Callable[..., list[Answer]]
Paused = Callable[[], AbstractContextManager[None]]

IN_MEMORY = "tensors in memory"  # the name of a checkpoint that came as tensors
MIXED = "An update has left the weights a mixture. Update again first."

_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class State:
    checkpoint: str | None  # None: the one that the engine started with
    adapters: dict[str, float]


@dataclass(frozen=True)
class NewCheckpoint:
    name: str | None
    source: str
    revision: str | None = None
    is_temporary: bool = False  # its files go when the update ends


class NotSwappable(AdapterError):
    """The cause lies in the model or the engine, not in the adapter or the checkpoint."""


class Diverged(WeightLoaderError):
    """A change failed and could not be undone, so the model must not serve."""


def state_in(answers: list[Answer]) -> State:
    """Of the answers to the step "state"."""
    return State(*results(answers)[0])


def swap(call: Call, paused: Paused, mix: Mix) -> int:
    """Returns the bytes that the ranks read, as `update` does."""
    try:
        staged = polled = call("stage", mix)
        while {"result": None} in polled:  # from a rank that stages on a thread
            time.sleep(_POLL_SECONDS)
            polled = call("poll")
        results(staged)
        versions, sizes = zip(*results(polled), strict=True)
        if len(set(versions)) > 1:
            raise AdapterError("An adapter was rewritten while the ranks read it. Try again.")
        with paused():
            _commit_swap(call)
        return sum(sizes)
    finally:
        with suppress(Exception):  # it only frees memory, and must not hide the outcome
            call("settle")


def _commit_swap(call: Call) -> None:
    try:
        results(call("commit"))
    except BaseException as error:
        try:
            results(call("revert"))
        except Exception as second:
            raise _diverged("swap", error, second) from error
        raise


def update(call: Call, paused: Paused, new: NewCheckpoint) -> int:
    """The ranks stage it on threads of their own, and answer None to a poll until they are done."""
    try:
        begun = call("update.begin", astuple(new))
        # Also after one has failed: settling would stop the engine until the others are done.
        while {"result": None} in (polled := call("update.poll")):
            time.sleep(_POLL_SECONDS)
        results(begun)
        read = check_staged(polled)
        with paused():
            commit_update(call)
        return read
    finally:
        with suppress(Exception):
            call("update.settle")


def check_staged(polled: list[Answer]) -> int:
    versions, sizes = zip(*results(polled), strict=True)
    if len(set(versions)) > 1:
        raise CheckpointError("The checkpoint was rewritten while the ranks read it. Try again.")
    return sum(sizes)


def commit_update(call: Call) -> None:
    try:
        results(call("update.commit"))
    except BaseException as error:
        try:
            results(call("update.revert"))
        except Exception as second:
            try:  # with no way back, the way out is forward
                results(call("update.commit"))
            except Exception:
                raise _diverged("update", error, second) from error
            if isinstance(error, Exception):
                return
        raise


def _diverged(kind: str, first: BaseException, second: Exception) -> Diverged:
    return Diverged(
        f"The {kind} failed ({first}) and could not be undone ({second}), so the weights are a "
        f"mixture. Remove the cause, and {kind} again before the model is used."
    )


def results(answers: list[Answer]) -> list[Any]:
    for answer in answers:
        if "error" in answer:
            raise error_class(answer["error"], NotSwappable)(answer["message"])
    return [answer["result"] for answer in answers]
