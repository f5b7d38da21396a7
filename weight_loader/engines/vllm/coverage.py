"""Stops a start whose checkpoint lacks a weight. vLLM's own check exempts every linear layer."""

from collections.abc import Collection

from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from ...dtypes import CASTABLE
from ...errors import MismatchError, format_names
from .trace import Parameter, Trace

_STACKS = ("w13_", "w2_")
# Scales and zero points are left to vLLM's check: each scheme has rules of its own for them.
_WEIGHTS = {
    prefix + leaf
    for prefix in ("", *_STACKS)
    for leaf in ("weight", "qweight", "weight_packed", "bias")
}


def check_coverage(trace: Trace, claimed: Collection[str], source: str, is_draft: bool) -> None:
    """`claimed`: the parameters that the model says it loaded, if only in part."""
    lacking = [p for p in trace.parameters.values() if _lacks_values(p, claimed, is_draft)]
    if not lacking:
        return
    names = [parameter.name for parameter in lacking]
    given = [name for name, own in trace.pieces.items() if own[0].parameter == names[0]]
    hint = f" Of the first, it holds only {format_names(given, 4)}." if given else ""
    raise MismatchError(
        f"{source} lacks weights for the model's {format_names(names)}.{hint} Check that the "
        "checkpoint is complete, and that config.json belongs to it."
    )


def _lacks_values(parameter: Parameter, claimed: Collection[str], is_draft: bool) -> bool:
    module = parameter.module
    if parameter.leaf not in _WEIGHTS or getattr(module, "quant_method", None) is None:
        return False
    is_vocabulary = isinstance(module, VocabParallelEmbedding)
    if not parameter.writes:
        # A draft model may borrow its vocabulary from the target once both are loaded.
        exempt = parameter.name in claimed or (is_draft and is_vocabulary)
        return not exempt and parameter.span.numel > 0 and parameter.leaf in module._parameters
    # A vocabulary is padded and has one source. What other operations wrote cannot be counted.
    if is_vocabulary or parameter.spoiled_by:
        return False
    if parameter.leaf.startswith(_STACKS):
        return _lacks_experts(parameter)
    return sum(span.numel for span in set(parameter.writes)) < parameter.span.numel


def _lacks_experts(parameter: Parameter) -> bool:
    """Kernels pad the experts in ways of their own, but each expert gets as much as the next."""
    count, step = parameter.span.shape[0], parameter.span.strides[0]
    written = [0] * count
    for span in set(parameter.writes):
        experts = range(span.offset // step, (span.end - 1) // step + 1)
        for expert in experts:
            written[expert] += span.numel // len(experts)
    # Plain floats are never half padding, so then the gate or the up projection is missing.
    is_plain = parameter.dtype in CASTABLE
    return min(written) < max(written) or (is_plain and 2 * sum(written) <= parameter.span.numel)
