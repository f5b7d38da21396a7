"""A rank's answers to the steps of the protocol."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from ...errors import WeightLoaderError
from . import protocol
from .protocol import Answer, NewCheckpoint, NotSwappable
from .settings import NAME
from .updates import Updates

BEGINNINGS = ("stage", "update.begin")  # the steps at which an engine checks what it can do


def answer(run: Callable[[], object], step: str, rank: int, logger: logging.Logger) -> Answer:
    try:
        return {"result": run()}
    except WeightLoaderError as error:
        return {"error": type(error).__name__, "message": str(error)}
    except Exception as error:
        logger.exception("The step %s failed.", step)
        return {"error": "", "message": f"{type(error).__name__} on rank {rank}: {error}"}


def take(updates: Updates | None, step: str, argument: Any = None) -> object:
    """`updates` is None where another loader has loaded the model."""
    if step == "state":
        return (updates.name, updates.rank.active) if updates else (None, {})
    if step == "is_mixed":
        return updates is not None and updates.rank.is_mixed
    if updates is None:
        raise NotSwappable(f"The model must be loaded with --load-format {NAME}.")
    if step == "commit" and updates.swaps.reloads:
        updates.check_not_under_way()
    steps: dict[str, Callable[[], object]] = {
        "stage": partial(updates.swaps.stage, argument),
        "poll": updates.swaps.poll,
        "commit": updates.swaps.commit,
        "revert": updates.swaps.revert,
        "settle": updates.swaps.settle,
        "update.begin": lambda: updates.begin(
            partial(updates.stage_files, NewCheckpoint(*argument))
        ),
        "update.poll": updates.poll,
        "update.commit": updates.commit,
        "update.revert": updates.revert,
        "update.settle": updates.settle,
    }
    return steps[step]()


def update_now(updates: Updates, stage: Callable[[], Any], call: protocol.Call) -> None:
    """For an engine's own reload. No one directs the ranks, so `call` has them tell each other."""
    updates.check_not_under_way()
    try:
        updates.stage_now(stage)
        protocol.check_staged(call("update.poll"))
        protocol.commit_update(call)
    except protocol.Diverged as error:
        updates.failure = str(error)
        raise
    finally:
        updates.settle()
