"""Stops a start whose checkpoint lacks a weight. vLLM's own check exempts every linear layer."""

from collections.abc import Collection
from typing import Any

from torch import nn
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from ...dtypes import CASTABLE
from ...errors import MismatchError, format_names
from .parameters import Parameter

_STACKS = ("w13_", "w2_")
# A scale that is wholly absent is left to vLLM's check: each scheme has rules of its own for it.
_WEIGHTS = {
    prefix + leaf
    for prefix in ("", *_STACKS)
    for leaf in ("weight", "qweight", "weight_packed", "bias")
}


def check_coverage(
    parameters: list[Parameter], claimed: Collection[str], source: str, is_draft: bool
) -> None:
    """`claimed`: the parameters that the model says it loaded, if only in part."""
    lacking = [p for p in parameters if _lacks_values(p, claimed, is_draft)]
    lacking += _lacking_scales(parameters)
    if not lacking:
        return
    names = [parameter.name for parameter in lacking]
    given = dict.fromkeys(write.name for write in lacking[0].writes if write.name)
    hint = f" Of the first, it holds only {format_names(given, 4)}." if given else ""
    raise MismatchError(
        f"{source} lacks weights for the model's {format_names(names)}.{hint} Check that the "
        "checkpoint is complete, and that config.json belongs to it."
    )


def optional_parameters(model: nn.Module) -> list[str]:
    """Those that a layer registers in case the checkpoint has them."""
    return [
        f"{path}.{leaf}"
        for path, module in model.named_modules()
        if hasattr(module, "quant_method")
        for leaf in module._parameters
        if _is_optional(module, leaf)
    ]


def _is_optional(module: Any, leaf: str) -> bool:
    method = module.quant_method
    if leaf.endswith("input_scale"):  # of no use where activations stay in 16 bits
        is_weight_only = getattr(getattr(method, "spec", None), "activation", True) is None
        return is_weight_only or getattr(method, "use_a16", False)
    is_bias = leaf.startswith(_STACKS) and leaf.endswith("bias")
    return is_bias and "GPTQ" in type(method).__name__ and not module.moe_config.has_bias


def _lacks_values(parameter: Parameter, claimed: Collection[str], is_draft: bool) -> bool:
    module = parameter.module
    if parameter.leaf not in _WEIGHTS or getattr(module, "quant_method", None) is None:
        return False
    is_vocabulary = isinstance(module, VocabParallelEmbedding)
    if not parameter.writes:
        # A draft model may borrow its vocabulary from the target once both are loaded.
        exempt = parameter.name in claimed or (is_draft and is_vocabulary)
        exempt = exempt or _is_optional(module, parameter.leaf)
        return not exempt and parameter.span.numel > 0 and parameter.leaf in module._parameters
    # A vocabulary is padded and has one source. What other operations wrote cannot be counted.
    if is_vocabulary or parameter.spoiled_by:
        return False
    if parameter.leaf.startswith(_STACKS):
        is_retyped = any(write.dtype is not parameter.dtype for write in parameter.writes)
        return not is_retyped and _lacks_experts(parameter)
    return _has_gaps(parameter)


def _lacking_scales(parameters: list[Parameter]) -> list[Parameter]:
    """Packed scales and zero points that came from fewer stored tensors than their weight did."""
    weights = {
        (p.module, _stack(p)): p
        for p in parameters
        if p.leaf in _WEIGHTS and not p.leaf.endswith("bias")
    }
    return [
        p
        for p in parameters
        # Calibration leaves no input scale for an expert that it never reached.
        if ("scale" in p.leaf or "zero" in p.leaf) and "input" not in p.leaf
        if (weight := weights.get((p.module, _stack(p))))
        if None not in (sources := {write.name for write in p.writes})
        if 0 < len(sources) < len({write.name for write in weight.writes} - {None}) and _has_gaps(p)
    ]


def _stack(parameter: Parameter) -> str:
    return next(filter(parameter.leaf.startswith, _STACKS), "")


def _has_gaps(parameter: Parameter) -> bool:
    written = {(write.span, write.dtype.itemsize) for write in parameter.writes}
    size = parameter.span.numel * parameter.dtype.itemsize
    return sum(span.numel * itemsize for span, itemsize in written) < size


def _lacks_experts(parameter: Parameter) -> bool:
    """Kernels pad the experts in ways of their own, but each expert gets as much as the next."""
    count, step = parameter.span.shape[0], parameter.span.strides[0]
    written = [0] * count
    for span in {write.span for write in parameter.writes}:
        first, last = span.offset - parameter.span.offset, span.end - 1 - parameter.span.offset
        experts = range(first // step, last // step + 1)
        for expert in experts:
            written[expert] += span.numel // len(experts)
    # Plain floats are never half padding, so then the gate or the up projection is missing.
    is_plain = parameter.dtype in CASTABLE
    return min(written) < max(written) or (is_plain and 2 * sum(written) <= parameter.span.numel)
