"""What of a running SGLang cannot be changed, and why."""

from typing import Any

from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS
from sglang.srt.runtime_context import get_context, get_parallel
from torch import nn

from ..serving.protocol import NotSwappable

_MOVES_EXPERTS = ("enable_eplb", "elastic_ep_backend")
_KEEPS_CACHE = (
    *("hicache_storage_backend", "enable_lmcache", "enable_flexkv"),
    "enable_unified_cache_external_linker",
)


def why_not_in_place(model: nn.Module, model_config: Any) -> str | None:
    """Why no adapter can be swapped into this model, and an update needs SGLang's own loading."""
    if model_config.is_draft_model:
        return "The model is a draft."
    if model_config.quantization is not None:
        return (
            f"The model is quantised ({model_config.quantization}), so its weights cannot be "
            "updated in place. Serve the unquantised model, or use SGLang's own --enable-lora."
        )
    if get_parallel().pp_size > 1:
        return "Swaps need one stage: --pp-size 1."
    if flag := _first_set(_MOVES_EXPERTS):
        return f"{flag} moves experts between ranks, where no swap can follow."
    for module in model.modules():
        if hasattr(module, "_refresh_after_direct_weight_update") or getattr(
            module, "_direct_weight_update_error", None
        ):
            return (
                f"SGLang's {type(module).__name__} keeps values that it derives from the weights "
                "as it loads them. Name the adapter as lora in the extra config."
            )
    return None


def check_writable(manager: Any) -> None:
    """`manager`: a scheduler's `weight_updater`."""
    if GPU_MEMORY_TYPE_WEIGHTS in manager.offload_tags:
        raise NotSwappable("The weights' memory is released. Resume it, then try again.")
    if manager._session is not None:
        raise NotSwappable("A trainer is sending weights. Wait for its end_weight_update.")
    if error := manager._weight_update_error("a change of the weights"):
        raise NotSwappable(error)


def check_cache_can_be_cleared() -> None:
    if flag := _first_set(_KEEPS_CACHE):
        raise NotSwappable(
            f"With {flag}, keys and values of the old weights stay where SGLang cannot clear them."
        )
    if get_context().config_leaf("disaggregation_mode") != "null":
        raise NotSwappable(
            "With --disaggregation-mode, a request is served by two servers, which cannot change "
            "at one moment."
        )


def _first_set(fields: tuple[str, ...]) -> str | None:
    found = next(filter(get_context().config_leaf, fields), None)
    return found and f"--{found.replace('_', '-')}"
