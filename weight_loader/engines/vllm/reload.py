"""vLLM's own reload, which quantises and repacks, and what it leaves undone."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import nn
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload

from ..serving.updates import NamedTensors
from .experts import packing_experts


def reload(worker: Any, own: Callable[..., None], tensors: NamedTensors, **options: Any) -> None:
    """`own`: the worker's `reload_weights`, as vLLM made it."""
    model = worker.get_model()
    is_packed = options.get("is_checkpoint_format") is False
    with nullcontext() if is_packed else packing_experts(model):
        try:
            own(weights_iterator=tensors, **options)
        except Exception:
            # Or its layers would stay on the meta device, where no later reload can mend them.
            finalize_layerwise_reload(model, worker.model_config)
            raise
        finally:
            # A reload passes over a tied head, whose packed copy would keep the old values.
            head: Any
            for head in tied_heads(model):
                if hasattr(head, "cpu_linear"):
                    head.quant_method.process_weights_after_loading(head)


def tied_heads(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """Each head that shares its weight, and the embedding that it shares it with."""
    layers = [layer for layer in model.modules() if layer._parameters.get("weight") is not None]
    owners = {id(layer.weight): layer for layer in layers if not isinstance(layer, ParallelLMHead)}
    heads = (layer for layer in layers if isinstance(layer, ParallelLMHead))
    return {head: owners[id(head.weight)] for head in heads if id(head.weight) in owners}
