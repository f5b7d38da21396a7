"""Stops a start whose checkpoint lacks a weight. SGLang would serve whatever the memory held."""

import re

from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding
from torch import nn

from ...dtypes import CASTABLE
from ...errors import MismatchError, format_names
from ..serving.coverage import WEIGHTS, is_partly_written, lacking_scales, refuse_lacking
from ..serving.parameters import Parameter

_SCALES = ("weight_scale", "weight_scale_inv", "scales")


def check_coverage(parameters: list[Parameter], source: str, is_draft: bool) -> None:
    """Few of its models say what they have loaded, so the recording alone has to tell."""
    filled = {_role(parameter) for parameter in parameters if parameter.writes}
    lacking = [p for p in parameters if _is_stored(p) and _lacks_values(p, filled, is_draft)]
    refuse_lacking(lacking + lacking_scales(parameters), source)
    if unscaled := _unscaled(parameters):
        raise MismatchError(
            f"SGLang has loaded no scales from {source} for {format_names(unscaled)}. Either the "
            "checkpoint lacks them, or SGLang's code for this model passes over their names."
        )


def _unscaled(parameters: list[Parameter]) -> list[str]:
    """The weights that were loaded as codes, while all that could scale them stayed empty."""
    is_scaled: dict[nn.Module, bool] = {}
    for p in parameters:
        if p.leaf.endswith(_SCALES) and _is_stored(p):
            is_scaled[p.module] = is_scaled.get(p.module, False) or bool(p.writes)
    return [
        p.name
        for p in parameters
        if p.leaf in WEIGHTS and p.dtype not in CASTABLE and not is_scaled.get(p.module, True)
        if any(write.name for write in p.writes)
    ]


def _is_stored(parameter: Parameter) -> bool:
    """Not a buffer, an optional scale of the cache, or one that the model has replaced."""
    module = parameter.module
    if parameter.leaf not in module._parameters or isinstance(module, RadixAttention):
        return False
    return parameter.span.numel > 0 and (bool(parameter.writes) or parameter.is_in_place())


def _role(parameter: Parameter) -> object:
    """The same for the like parameters of all layers."""
    method = getattr(parameter.module, "quant_method", None)
    scheme = getattr(parameter.module, "scheme", None)
    return re.sub(r"\d+", "", parameter.name), type(method), type(scheme)


def _lacks_values(parameter: Parameter, filled: set[object], is_draft: bool) -> bool:
    if isinstance(parameter.module, VocabParallelEmbedding):
        # It is padded and has one source. A draft may borrow the target's once both are loaded.
        return not (parameter.writes or is_draft)
    if getattr(parameter.module, "quant_method", None) is None:
        return not parameter.writes
    if parameter.leaf in WEIGHTS:
        return not parameter.writes or is_partly_written(parameter)
    if parameter.leaf.endswith("g_idx") and parameter.writes:
        return is_partly_written(parameter)
    # Each scheme has its own rules for scales and zero points, but they hold for every layer.
    return not parameter.writes and _role(parameter) in filled
