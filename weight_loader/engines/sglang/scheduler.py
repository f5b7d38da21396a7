"""What the plugin adds to each scheduler: the steps of a change, and care around its own writes."""

import json
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS
from sglang.srt.distributed.communication_op import control_request_all_gather_object
from sglang.srt.managers import io_struct
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.runtime_context import get_parallel

from ...errors import WeightLoaderError
from ..serving import steps
from ..serving.folders import checkpoint_name
from ..serving.protocol import Answer, Diverged, NewCheckpoint, NotSwappable, results
from ..serving.rank import rank_of
from ..serving.settings import METHOD, NAME
from ..serving.updates import NamedTensors, Updates
from .hooks import around
from .limits import check_cache_can_be_cleared, check_writable
from .loader import CONFIG

_UPDATES = "_weight_loader_updates"  # of the model
_COMMITS = ("commit", "update.commit")

_logger = logging.getLogger(f"sglang.{NAME}")


def attach() -> None:
    around(Scheduler, "handle_rpc_request", _take_step)
    around(WeightUpdater, "update_weights_from_disk", _update_from_disk)
    for method, reply, before in (
        ("update_weights_from_disk", io_struct.UpdateWeightFromDiskReqOutput, _before_disk),
        ("begin_weight_update", io_struct.BeginWeightUpdateReqOutput, _before_tensors),
        ("end_weight_update", io_struct.EndWeightUpdateReqOutput, _after_tensors),
        ("update_weights_from_ipc", io_struct.UpdateWeightsFromIPCReqOutput, _before_tensors),
        ("release_memory_occupation", io_struct.ReleaseMemoryOccupationReqOutput, _before_release),
        ("check_weights", io_struct.CheckWeightsReqOutput, _before_check),
    ):
        around(SchedulerWeightUpdaterManager, method, partial(_guarded, before, reply))


def _updates_of(runner: Any) -> Updates | None:
    """None for a draft, and for a model that another loader has loaded."""
    model, parallel = runner.model, get_parallel()
    if (rank := rank_of(model)) is None or runner.is_draft_worker:
        return None
    if not hasattr(model, _UPDATES):
        ranks = parallel.tp_size * parallel.pp_size * parallel.dp_size
        config, dtype = getattr(model, CONFIG), runner.model_config.dtype
        setattr(model, _UPDATES, Updates(rank, config, dtype, ranks, partial(_reload, runner)))
    updates: Updates = getattr(model, _UPDATES)
    return updates


def _reload(runner: Any, tensors: NamedTensors) -> None:
    """Through SGLang's own code, which quantises and repacks."""
    runner.weight_updater.begin_weight_update()  # which undoes its packing
    with runner.weight_update_scope(), set_default_torch_dtype(runner.model_config.dtype):
        device = torch.device(runner.device)
        DefaultModelLoader.load_weights_and_postprocess(runner.model, tensors, device)


def _from_every_rank(what: str, run: Callable[[], object]) -> list[Answer]:
    own = steps.answer(run, what, get_parallel().tp_rank, _logger)
    return list(control_request_all_gather_object(own))


def _take_step(handle: Callable[..., Any], scheduler: Any, request: Any) -> Any:
    if request.method != METHOD:
        return handle(scheduler, request)
    step, *argument = json.loads(request.parameters["arguments"])
    runner = scheduler.tp_worker.model_runner

    def run() -> object:
        if step == "is_idle":
            return bool(scheduler.is_fully_idle())
        if step in steps.BEGINNINGS:
            check_cache_can_be_cleared()
        if step in steps.BEGINNINGS + _COMMITS:  # SGLang's own routes can come between the two
            check_writable(scheduler.weight_updater)
        if step in _COMMITS:
            scheduler.wait_for_launched_forward()
        result = steps.take(_updates_of(runner), step, *argument)
        if step == "update.commit":
            runner.model._weights_invalid_error = None
        return result

    return io_struct.RpcReqOutput(success=True, message=json.dumps(_from_every_rank(step, run)))


def _update_from_disk(
    own: Callable[..., tuple[bool, str]],
    updater: Any,
    model_path: str,
    load_format: str,
    weight_name_filter: object = None,
    recapture_cuda_graph: bool = False,
) -> tuple[bool, str]:
    """SGLang's own, as an update. The filter is for the experts that a rank has lost."""
    runner = updater.get_model_runner()
    if (updates := _updates_of(runner)) is None or weight_name_filter is not None:
        return own(updater, model_path, load_format, weight_name_filter, recapture_cuda_graph)
    new = NewCheckpoint(checkpoint_name(model_path), model_path)

    def call(step: str) -> list[Answer]:
        return _from_every_rank(step, partial(steps.take, updates, step))

    try:
        steps.update_now(updates, partial(updates.stage_files, new), call)
    except WeightLoaderError as error:
        if isinstance(error, Diverged):
            runner.model._weights_invalid_error = str(error)  # SGLang then runs no forward pass
        return False, str(error)
    runner.model._weights_invalid_error, runner.model_config.model_path = None, model_path
    updater.update_model_fields(
        runner.model, model_path=model_path, load_format=load_format, load_config=runner.load_config
    )
    if recapture_cuda_graph and runner.device != "cpu":
        updater.recapture_cuda_graph()
    return True, "Succeeded to update model weights."


def _guarded(before: Any, reply: Any, own: Any, manager: Any, request: Any) -> Any:
    """Calls one of SGLang's own routes, unless `before` refuses on any rank."""
    if (updates := _updates_of(manager.tp_worker.model_runner)) is not None:
        try:
            results(_from_every_rank(own.__name__, partial(before, manager, updates, request)))
        except WeightLoaderError as error:
            return reply(success=False, message=str(error))
    return own(manager, request)


def _before_disk(manager: Any, updates: Updates, request: Any) -> None:
    if GPU_MEMORY_TYPE_WEIGHTS in manager.offload_tags:
        check_writable(manager)
    if manager.draft_worker is not None and updates.rank.active:
        raise NotSwappable(
            "SGLang reloads its draft too, which can share weights that an adapter is fused into. "
            "Swap to the base first, or use PUT /v1/weight_loader/checkpoint."
        )


def _before_tensors(manager: Any, updates: Updates, request: Any) -> None:
    updates.hand_over()


def _after_tensors(manager: Any, updates: Updates, request: Any) -> None:
    if manager._session is not None:  # an update from disk may have come in between
        updates.hand_over()


def _before_check(manager: Any, updates: Updates, request: Any) -> None:
    if request.action == "reset_tensors":
        updates.hand_over()


def _before_release(manager: Any, updates: Updates, request: Any) -> None:
    if not request.tags or GPU_MEMORY_TYPE_WEIGHTS in request.tags:
        updates.check_not_under_way()
        updates.needs_reload = True  # only SGLang's own code fills the padding again
