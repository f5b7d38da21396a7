"""Which of a checkpoint's tensors belong to other ranks."""

from collections.abc import Iterable

from torch import nn
from vllm.model_executor.model_loader.ep_weight_filter import parse_expert_id
from vllm.model_executor.models.utils import PPMissingLayer


def of_other_stages(model: nn.Module, names: Iterable[str]) -> set[str]:
    """The tensors of the layers that pipeline parallelism leaves out of this rank."""
    modules = model.named_modules(remove_duplicate=False)
    missing = tuple(f"{path}." for path, module in modules if isinstance(module, PPMissingLayer))
    if not missing:
        return set()
    mapper = getattr(model, "hf_to_vllm_mapper", None)

    def is_missing(name: str) -> bool:
        mapped = (mapper and mapper.map_name(name)) or name
        # A checkpoint of the body alone lacks the body's own name.
        return any(f"{body}{mapped}".startswith(missing) for body in ("", "model.", "transformer."))

    return set(filter(is_missing, names))


def is_numbered(name: str) -> bool:
    return any(component.isdigit() for component in name.split("."))


def of_single_experts(names: Iterable[str]) -> set[str]:
    return {name for name in names if parse_expert_id(name) is not None}
