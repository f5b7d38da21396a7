"""What the plugin adds to a vLLM worker: the steps of a swap, and care around its own loads."""

import logging
from collections.abc import Callable
from functools import wraps
from typing import Any

from vllm.config import CompilationMode, set_current_vllm_config

from ...errors import WeightLoaderError
from .protocol import Answer, NotSwappable
from .rank import Rank, rank_of
from .settings import NAME, Mix

_logger = logging.getLogger(f"vllm.{NAME}")


def answer(worker: Any, step: str, mix: Mix | None = None) -> Answer:
    try:
        with set_current_vllm_config(worker.vllm_config):
            return {"result": _run(worker, step, mix or [])}
    except WeightLoaderError as error:
        return {"error": type(error).__name__, "message": str(error)}
    except Exception as error:
        _logger.exception("The %s step of a swap failed.", step)
        return {"error": "", "message": f"{type(error).__name__} on rank {worker.rank}: {error}"}


def _run(worker: Any, step: str, mix: Mix) -> object:
    rank = rank_of(worker.get_model())
    if step == "active":
        return {} if rank is None else rank.active
    if rank is None:
        raise NotSwappable(f"Swaps need the model to be loaded with --load-format {NAME}.")
    if step == "stage":
        _check_engine(worker.vllm_config)
        return rank.stage(mix)
    return {"commit": rank.commit, "revert": rank.revert, "settle": rank.settle}[step]()


def _check_engine(config: Any) -> None:
    if config.parallel_config.data_parallel_size > 1:
        raise NotSwappable(
            "With data parallelism, vLLM reports the outcome of only one replica, so a failed swap "
            "could go unseen. Run each replica as a server of its own."
        )
    on_cpu = config.device_config.device_type == "cpu"
    if on_cpu and config.compilation_config.mode != CompilationMode.NONE:
        raise NotSwappable(
            "On a CPU, vLLM compiles copies of the weights into its graph, where a swap cannot "
            "reach them. Start it with --enforce-eager."
        )


def attach(worker: Any) -> None:
    """Keeps the active adapters and the pristine base true when vLLM itself writes weights."""

    def wrap(method: str, around: Callable[[Rank, Callable[[], Any]], Any]) -> None:
        if (original := getattr(worker, method, None)) is None:
            return

        @wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if (rank := rank_of(worker.get_model())) is None:
                return original(*args, **kwargs)
            with set_current_vllm_config(worker.vllm_config):
                return around(rank, lambda: original(*args, **kwargs))

        setattr(worker, method, wrapped)

    wrap("reload_weights", _reload)
    wrap("start_weight_update", _start_update)


def _reload(rank: Rank, reload: Callable[[], Any]) -> Any:
    with rank.reloading():
        return reload()


def _start_update(rank: Rank, start: Callable[[], Any]) -> Any:
    # Weights then arrive over many calls, from a trainer that knows nothing of the adapters.
    if rank.active:
        raise WeightLoaderError("An adapter is fused into the model. Swap to the base first.")
    rank.forget_base()
    return start()
