"""vLLM's CPU build packs each linear layer into a private layout, and drops the plain weight."""

import copy
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.platforms import current_platform

from ...live.staging import fits_in_memory
from ..serving.placement import Packing

_PLAIN_METHODS = (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)
_ROWS_AT_ONCE = 1024


class Prepacked(Packing):
    """Plain copies of the packed layers' tensors, which a swap edits and then packs again.

    `hold` keeps each from the moment that vLLM packs it. Otherwise it is unpacked on demand, which
    costs no memory until then but takes a multiplication by the identity.

    Packing takes several times as long as writing. No request reads a plain copy, so both can be
    done while the old packed layer serves.
    """

    def __init__(self, model: nn.Module, hold: bool, ranks: int) -> None:
        self._hold, self._ranks = hold, ranks
        self._is_copied: dict[object, bool] = {}  # by shape and dtype, which choose the kernel
        self._ahead: dict[nn.Module, Any] = {}  # the packed twin that will replace each
        self._retired: list[object] = []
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
        if "weight" in plain and self._hold and _kind(plain["weight"]) not in self._is_copied:
            self._is_copied[_kind(plain["weight"])] = _is_copied(layer, plain["weight"])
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
        if twin := self._ahead.pop(layer, None):
            self._retired.append(layer.cpu_linear)
            layer.cpu_linear = twin.cpu_linear
            for leaf in self._plain[layer]:
                getattr(layer, leaf).data = getattr(twin, leaf).data
            return
        self.unpack(layer)
        for leaf, tensor in self._plain.get(layer, {}).items():
            getattr(layer, leaf).data = tensor
        self._pack[layer](layer)

    def is_idle(self, layer: nn.Module, leaf: str) -> bool:
        plain = self._plain.get(layer, {})
        return plain.keys() >= {leaf, "weight"} and bool(
            self._is_copied.get(_kind(plain["weight"]))
        )

    def pack_ahead(self, layers: Iterable[nn.Module]) -> None:
        """As many as there is room for. `repack` packs the rest."""
        size, chosen = 0, []
        for layer in layers:
            size += self._plain[layer]["weight"].nbytes
            if not fits_in_memory(size, self._ranks):
                break
            chosen.append(layer)
        for layer in chosen:
            twin = copy.copy(layer)
            twin._parameters = {
                leaf: own if own is None else nn.Parameter(self.tensor(layer, leaf), False)
                for leaf, own in layer._parameters.items()
            }
            self._pack[layer](twin)
            self._ahead[layer] = twin

    def drop_ahead(self) -> None:
        unused, self._ahead, self._retired = [*self._retired, *self._ahead.values()], {}, []
        if unused:  # freeing gigabytes would stop the engine's loop for a while
            threading.Thread(target=unused.clear, name="weight_loader-free").start()


def _kind(weight: torch.Tensor) -> object:
    return weight.shape, weight.dtype


def _is_copied(layer: Any, weight: torch.Tensor) -> bool:
    """Whether the packed layer has a copy of its own. Some kernels go on reading the plain one."""
    with torch._C.DisableTorchFunction(), torch.inference_mode():
        first, row = weight[0, 0].item(), weight.new_zeros(1, weight.shape[1])
        row[0, 0], weight[0, 0] = 1, 1 if first == 0 else 0
        try:
            return bool(layer.cpu_linear(row, layer.weight, None)[0, 0] == first)
        finally:
            weight[0, 0] = first
