"""vLLM's own reload, which quantises and repacks, and what it leaves undone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import nn
from vllm import _custom_ops
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

from ..serving.protocol import NotSwappable
from ..serving.rank import Rank
from ..serving.reloading import NamedTensors, Reloader
from .experts import check_experts, packing_experts


def check_reload(model: nn.Module, config: Any) -> None:
    offload = config.offload_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        raise NotSwappable(
            "This change needs vLLM's reload, which cannot reach weights that are offloaded to "
            "the CPU. Start without offloading, or restart the engine with the change."
        )
    check_experts(model)


def reloader(model: nn.Module, config: Any, rank: Rank) -> Reloader:
    """For a model that has no worker yet."""
    own = partial(reload_weights, config, model, weights_path=None, is_checkpoint_format=True)
    write, check = partial(reload, model, config, own), partial(check_reload, model, config)
    return Reloader(
        rank, config.model_config.dtype, config.parallel_config.world_size, write, check
    )


def reload(
    model: nn.Module, config: Any, own: Callable[..., None], tensors: NamedTensors, **options: Any
) -> None:
    """`own`: `reload_weights`, as vLLM made it."""
    is_packed = options.get("is_checkpoint_format") is False
    # As at the start, where some kernels take their output's dtype from the default.
    with (
        set_default_torch_dtype(config.model_config.dtype),
        _keeping_scales() if current_platform.is_cpu() else nullcontext(),
        nullcontext() if is_packed else packing_experts(model),
    ):
        try:
            own(weights_iterator=tensors, **options)
        except Exception:
            # Or its layers would stay on the meta device, where no later reload can mend them.
            finalize_layerwise_reload(model, config.model_config)
            raise
        finally:
            # A reload passes over a tied head, whose packed copy would keep the old values.
            head: Any
            for head in tied_heads(model):
                if hasattr(head, "cpu_linear"):
                    head.quant_method.process_weights_after_loading(head)


@contextmanager
def _keeping_scales() -> Iterator[None]:
    """A CPU's int8 kernel holds the address of its scales, and a reload would free those."""
    create = _custom_ops.create_onednn_scaled_mm

    def create_and_keep(weight: Any, scales: Any, *arguments: Any) -> Any:
        handler = create(weight, scales, *arguments)
        handler.kept_scales = scales.data
        return handler

    _custom_ops.create_onednn_scaled_mm = create_and_keep
    try:
        yield
    finally:
        _custom_ops.create_onednn_scaled_mm = create


def tied_heads(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """Each head that shares its weight, and the embedding that it shares it with."""
    layers = [layer for layer in model.modules() if layer._parameters.get("weight") is not None]
    owners = {id(layer.weight): layer for layer in layers if not isinstance(layer, ParallelLMHead)}
    heads = (layer for layer in layers if isinstance(layer, ParallelLMHead))
    return {head: owners[id(head.weight)] for head in heads if id(head.weight) in owners}
