"""Stops a start whose checkpoint lacks a weight. vLLM's own check exempts every linear layer."""

from collections.abc import Collection
from typing import Any

from torch import nn
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from ..serving.coverage import STACKS, WEIGHTS, is_partly_written, lacking_scales, refuse_lacking
from ..serving.parameters import Parameter


def check_coverage(
    parameters: list[Parameter], claimed: Collection[str], source: str, is_draft: bool
) -> None:
    """`claimed`: the parameters that the model says it loaded, if only in part."""
    lacking = [p for p in parameters if _lacks_values(p, claimed, is_draft)]
    refuse_lacking(lacking + lacking_scales(parameters), source)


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
    is_bias = leaf.startswith(STACKS) and leaf.endswith("bias")
    return is_bias and "GPTQ" in type(method).__name__ and not module.moe_config.has_bias


def _lacks_values(parameter: Parameter, claimed: Collection[str], is_draft: bool) -> bool:
    module = parameter.module
    # A scale that is wholly absent is left to vLLM's check: each scheme has its own rules for it.
    if parameter.leaf not in WEIGHTS or getattr(module, "quant_method", None) is None:
        return False
    is_vocabulary = isinstance(module, VocabParallelEmbedding)
    if not parameter.writes:
        # A draft model may borrow its vocabulary from the target once both are loaded.
        exempt = parameter.name in claimed or (is_draft and is_vocabulary)
        exempt = exempt or _is_optional(module, parameter.leaf)
        return not exempt and parameter.span.numel > 0 and parameter.leaf in module._parameters
    return not is_vocabulary and is_partly_written(parameter)  # a vocabulary is padded
