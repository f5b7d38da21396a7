"""What the plugin adds to a vLLM worker: the steps of a swap, and care around its own loads."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, cast

from vllm.config import CompilationMode, set_current_vllm_config

from ...errors import WeightLoaderError
from .placement import tied_heads
from .protocol import Answer, NotSwappable
from .rank import rank_of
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
    if config.parallel_config.enable_eplb:
        raise NotSwappable("--enable-eplb moves experts between ranks, where a swap cannot follow.")
    on_cpu = config.device_config.device_type == "cpu"
    if on_cpu and config.compilation_config.mode != CompilationMode.NONE:
        raise NotSwappable(
            "On a CPU, vLLM compiles copies of the weights into its graph, where a swap cannot "
            "reach them. Start it with --enforce-eager."
        )


def attach(worker: Any) -> None:
    """Keeps the active adapters and the pristine base true when vLLM itself writes weights."""
    for method, around in (("reload_weights", _reloading), ("start_weight_update", _updating)):
        if hasattr(worker, method):
            # As a decorator, a context manager starts afresh at each call.
            setattr(worker, method, around(worker)(getattr(worker, method)))


@contextmanager
def _reloading(worker: Any) -> Iterator[None]:
    rank = rank_of(model := worker.get_model())
    with set_current_vllm_config(worker.vllm_config), rank.reloading() if rank else nullcontext():
        try:
            yield
        finally:
            # A reload passes over a tied head, whose packed copy would keep the old values.
            for head in cast(Iterable[Any], tied_heads(model)):
                if hasattr(head, "cpu_linear"):
                    head.quant_method.process_weights_after_loading(head)


@contextmanager
def _updating(worker: Any) -> Iterator[None]:
    # Weights then arrive over many calls, from a trainer that knows nothing of the adapters.
    if rank := rank_of(worker.get_model()):
        if rank.active:
            raise WeightLoaderError("An adapter is fused into the model. Swap to the base first.")
        rank.forget_base()
    yield
