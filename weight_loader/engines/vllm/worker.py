"""What the plugin adds to a vLLM worker: the steps of a change, and care around its own loads."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from vllm.config import CompilationMode, set_current_vllm_config
from vllm.distributed import get_pp_group, get_tp_group
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from ...checkpoint import quantisation_of, stored_of
from ...errors import WeightLoaderError
from ..serving import steps
from ..serving.folders import checkpoint_name
from ..serving.protocol import IN_MEMORY, Answer, Diverged, NewCheckpoint, NotSwappable
from ..serving.rank import rank_of
from ..serving.settings import NAME, parse_settings
from ..serving.updates import NamedTensors, Updates
from .reload import check_reload, reload

_UPDATES = "_weight_loader_updates"  # of the worker

_logger = logging.getLogger(f"vllm.{NAME}")


def answer(worker: Any, step: str, argument: Any = None) -> Answer:
    def run() -> object:
        if (updates := getattr(worker, _UPDATES, None)) and step in steps.BEGINNINGS:
            _check_engine(worker.vllm_config)
        with set_current_vllm_config(worker.vllm_config):
            return steps.take(updates, step, argument)

    return steps.answer(run, step, worker.rank, _logger)


def _check_engine(config: Any) -> None:
    if config.parallel_config.data_parallel_size > 1:
        raise NotSwappable(
            "With data parallelism, vLLM reports the outcome of only one replica, so a failed "
            "change could go unseen. Run each replica as a server of its own."
        )
    if config.parallel_config.enable_eplb:
        raise NotSwappable("--enable-eplb moves experts between ranks, where no change can follow.")
    on_cpu = config.device_config.device_type == "cpu"
    if on_cpu and config.compilation_config.mode != CompilationMode.NONE:
        raise NotSwappable(
            "On a CPU, vLLM compiles copies of the weights into its graph, where no change can "
            "reach them. Start it with --enforce-eager."
        )


def attach(worker: Any) -> None:
    """Keeps the active adapters and the pristine base true when vLLM itself writes weights."""
    for method, around in (("load_model", _loading), ("start_weight_update", _updating)):
        if hasattr(worker, method):
            # As a decorator, a context manager starts afresh at each call.
            setattr(worker, method, around(worker)(getattr(worker, method)))


@contextmanager
def _loading(worker: Any) -> Iterator[None]:
    yield
    rank = rank_of(worker.get_model())
    if rank is None or rank.checkpoint is None or hasattr(worker, _UPDATES):
        return
    # These are read now, since the files may be gone by the first update.
    stored_of(rank.checkpoint)
    quantisation_of(rank.checkpoint)
    model = worker.model_config
    config = get_hf_file_to_dict("config.json", model.hf_config_path or model.model, model.revision)
    own = partial(reload, worker.get_model(), worker.vllm_config, worker.reload_weights)
    check = partial(check_reload, worker.get_model(), worker.vllm_config)
    ranks = worker.parallel_config.world_size
    setattr(worker, _UPDATES, Updates(rank, config, model.dtype, ranks, own, check))
    worker.reload_weights = partial(_reload_weights, worker)
    worker.execute_model = partial(_execute, getattr(worker, _UPDATES), worker.execute_model)


def _execute(updates: Updates, own: Callable[..., Any], scheduled: Any, *more: Any) -> Any:
    """The last resort, for a request that no server has turned away."""
    if updates.failure is not None and scheduled.total_num_scheduled_tokens:
        raise Diverged(updates.failure)
    return own(scheduled, *more)


def _reload_weights(
    worker: Any,
    weights_iterator: NamedTensors | None = None,
    weights_path: str | None = None,
    is_checkpoint_format: bool = True,
) -> None:
    """vLLM's own, as an update."""
    updates: Updates = getattr(worker, _UPDATES)
    updates.check_not_under_way()
    if weights_iterator is not None and not is_checkpoint_format:
        with set_current_vllm_config(worker.vllm_config):
            return updates.reload_parameters(weights_iterator)

    def stage() -> Any:
        if weights_iterator is None:
            return updates.stage_files(_to_reload(worker, weights_path), may_write_in_place=False)
        # The sender may use one buffer for them all.
        tensors = {name: tensor.to("cpu", copy=True) for name, tensor in weights_iterator}
        return updates.stage_tensors(IN_MEMORY, tensors, may_write_in_place=False)

    def call(step: str) -> list[Answer]:
        return _from_every_rank(answer(worker, step))

    try:
        steps.update_now(updates, stage, call)
    except WeightLoaderError:
        # This executor stops at the first rank's error, and would take the others' answers for
        # those to its next call.
        parallel = worker.parallel_config
        if parallel.distributed_executor_backend != "mp" or worker.rank == parallel.world_size - 1:
            raise
        return None
    if weights_path is not None:  # as vLLM does
        model = worker.model_config
        model.model, model.model_weights, model.revision = weights_path, "", None
    return None


def _to_reload(worker: Any, path: str | None) -> NewCheckpoint:
    model, rank = worker.model_config, rank_of(worker.get_model())
    if path is not None:
        return NewCheckpoint(checkpoint_name(path), path)
    if rank is None or model.model != rank.model_path:
        return NewCheckpoint(checkpoint_name(model.model), model.model)
    if source := parse_settings(worker.load_config.model_loader_extra_config).source:
        return NewCheckpoint(None, source)
    return NewCheckpoint(None, model.model, None if os.path.exists(model.model) else model.revision)


def _from_every_rank(own: Answer) -> list[Answer]:
    answers = [own]
    for group in (get_tp_group(), get_pp_group()):
        if group.world_size > 1:
            gathered: list[Any] = [None] * group.world_size
            torch.distributed.all_gather_object(gathered, answers, group.cpu_group)
            answers = [answer for theirs in gathered for answer in theirs]
    return answers


@contextmanager
def _updating(worker: Any) -> Iterator[None]:
    if updates := getattr(worker, _UPDATES, None):
        updates.hand_over()
    yield
