"""On a CPU, vLLM packs a mixture's experts at the start, but its reload leaves them unpacked."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.platforms import current_platform

from ...errors import quote
from ..serving.protocol import NotSwappable


def _packed_experts(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for name, layer in model.named_modules() if current_platform.is_cpu() else ():
        method = getattr(layer, "quant_method", None)
        if isinstance(method, UnquantizedFusedMoEMethod) and "w2_weight" in layer._parameters:
            yield name, layer


def check_experts(model: nn.Module) -> None:
    for name, layer in _packed_experts(model):
        if layer.w2_weight.shape[-1] != layer.moe_config.intermediate_size_per_partition:
            raise NotSwappable(
                f"vLLM has padded the experts of {quote(name)} for this CPU, and cannot load into "
                "them again. Restart the engine with the new checkpoint."
            )


@contextmanager
def packing_experts(model: nn.Module) -> Iterator[None]:
    """Around a reload of every layer. It watches, so that none is ever packed twice."""
    unpacked = {
        layer: layer.quant_method.moe_kernel.fused_experts for _, layer in _packed_experts(model)
    }
    kernels = list(unpacked.values())

    def pack(layer: nn.Module) -> None:
        kernel = unpacked.pop(layer)
        type(kernel).process_weights_after_loading(kernel, layer)

    for kernel in kernels:
        kernel.process_weights_after_loading = pack
    try:
        yield
    finally:
        for kernel in kernels:
            del kernel.process_weights_after_loading
    for layer in list(unpacked):
        pack(layer)
