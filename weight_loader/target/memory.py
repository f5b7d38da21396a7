"""Which memory a tensor is, whatever object stands for it."""

from collections.abc import Hashable

import torch
from torch import nn

from ..bits import is_wrapper
from .dtensor import local

_PLAIN = (torch.Tensor, nn.Parameter)


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether its values are strided elements of its storage."""
    if type(tensor) not in _PLAIN and (nn.parameter.is_lazy(tensor) or is_wrapper(tensor)):
        return False
    return tensor.layout is torch.strided


def storage_of(tensor: torch.Tensor) -> int:
    """Equal for views of one storage. Meta tensors have no address, but do have this."""
    own = tensor if type(tensor) in _PLAIN else local(tensor)
    return torch._C._storage_address(own) if has_memory(own) else id(tensor)  # type: ignore[attr-defined]


def start_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Equal wherever `identity` is, and several times quicker to find."""
    own = tensor if type(tensor) in _PLAIN else local(tensor)
    if not has_memory(own):
        return id(tensor), 0
    return torch._C._storage_address(own), own.storage_offset()  # type: ignore[attr-defined, return-value]


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are the same elements, as two entries of a state dict can be."""
    own = local(tensor)
    if not has_memory(own) or not tensor.numel():
        return id(tensor)
    return start_of(own), tensor.shape, own.stride(), own.dtype


def storage_users(tensor: torch.Tensor) -> int:
    """A count that grows by one with each view of its storage."""
    own = local(tensor)
    return torch._C._storage_Use_Count(own.untyped_storage()._cdata) if has_memory(own) else 0
