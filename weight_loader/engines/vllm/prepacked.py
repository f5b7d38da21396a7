"""vLLM's CPU build packs each linear layer into a private layout, and drops the plain weight."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.platforms import current_platform

from ..serving.placement import Packing

_PLAIN_METHODS = (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)
_ROWS_AT_ONCE = 1024


class Prepacked(Packing):
    """Plain copies of the packed layers' tensors, which a swap edits and then packs again.

    `hold` keeps each from the moment that vLLM packs it. Otherwise it is unpacked on demand, which
    costs no memory until then but takes a multiplication by the identity.
    """

    def __init__(self, model: nn.Module, hold: bool) -> None:
        self._hold = hold
        self._plain: dict[nn.Module, dict[str, torch.Tensor]] = {}
        self._packed_only: set[nn.Module] = set()  # their plain weights are not filled in yet
        self._pack: dict[nn.Module, Callable[[nn.Module], None]] = {}
        for layer in model.modules() if current_platform.is_cpu() else ():
            method: Any = getattr(layer, "quant_method", None)
            weight = layer._parameters.get("weight")
            if type(method) in _PLAIN_METHODS and weight is not None and weight.dim() == 2:
                self._pack[layer] = partial(type(method).process_weights_after_loading, method)
                method.process_weights_after_loading = partial(self._on_load, method)

    def __contains__(self, layer: nn.Module) -> bool:
        return layer in self._pack

    def _on_load(self, method: Any, layer: nn.Module) -> None:
        before = {leaf: tensor.data for leaf, tensor in layer.named_parameters(recurse=False)}
        with (
            torch._C.DisableTorchFunction()
        ):  # a swap can redo this, so the recording need not object
            type(method).process_weights_after_loading(method, layer)
        plain = self._plain[layer] = {
            leaf: tensor
            for leaf, tensor in before.items()
            if getattr(layer, leaf).data_ptr() != tensor.data_ptr()
        }
        self._packed_only.discard(layer)
        if "weight" in plain and not self._hold:
            plain["weight"] = torch.empty_like(plain["weight"])  # no page is touched
            self._packed_only.add(layer)

    def tensor(self, layer: nn.Module, leaf: str) -> torch.Tensor:
        plain = self._plain.get(layer, {})
        return plain[leaf] if leaf in plain else super().tensor(layer, leaf)

    def unpack(self, layer: Any) -> None:
        if layer not in self._packed_only:
            return
        # Exact: each result is one weight plus zeros.
        weight = self._plain[layer]["weight"]
        width = weight.shape[1]
        with torch.inference_mode():
            for start in range(0, width, _ROWS_AT_ONCE):
                rows = weight.new_zeros(min(_ROWS_AT_ONCE, width - start), width)
                rows.diagonal(start).fill_(1)
                weight[:, start : start + len(rows)] = layer.cpu_linear(rows, layer.weight, None).T
        self._packed_only.remove(layer)

    def repack(self, layer: nn.Module) -> None:
        if layer not in self._pack:
            return
        self.unpack(layer)
        for leaf, tensor in self._plain.get(layer, {}).items():
            getattr(layer, leaf).data = tensor
        self._pack[layer](layer)
