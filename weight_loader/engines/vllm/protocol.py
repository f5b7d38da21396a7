"""A swap across ranks, in steps, so that either every rank changes or none does.

stage (read and check) → commit (write) → revert, only if a rank failed → settle (free the rest)
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

from ...errors import AdapterError, WeightLoaderError, error_class
from .settings import Mix

METHOD = "weight_loader_call"  # the one that the plugin adds to every worker

# {"result": ...} or {"error": the name of its class, "message": ...}. A worker never raises: the
# executor would stop at the first rank's error, and take the others' answers for later ones.
Answer = dict[str, Any]
Call = Callable[..., list[Answer]]


class NotSwappable(AdapterError):
    """The cause lies in the model or the engine, not in the adapter."""


class Diverged(WeightLoaderError):
    """A swap failed and could not be undone, so the model must not serve."""


def active(call: Call) -> dict[str, float]:
    return dict(_results(call("active"))[0])


def swap(call: Call, paused: Callable[[], AbstractContextManager[None]], mix: Mix) -> None:
    try:
        if len(set(_results(call("stage", mix)))) > 1:
            raise AdapterError("An adapter was rewritten while the ranks read it. Try again.")
        with paused():
            _commit(call)
    finally:
        with suppress(Exception):  # it only frees memory, and must not hide the outcome
            call("settle")


def _commit(call: Call) -> None:
    try:
        _results(call("commit"))
    except BaseException as error:
        try:
            _results(call("revert"))
        except Exception as second:
            raise Diverged(
                f"The swap failed ({error}) and could not be undone ({second}), so the weights are "
                "a mixture. Remove the cause, and swap again before the model is used."
            ) from error
        raise


def _results(answers: list[Answer]) -> list[Any]:
    for answer in answers:
        if "error" in answer:
            raise error_class(answer["error"], NotSwappable)(answer["message"])
    return [answer["result"] for answer in answers]
