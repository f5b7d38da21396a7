"""A tensor as memory: its layout, and its bits whatever they mean."""

import numpy as np
import torch

_BLOCK = 1 << 20  # elements

# torch can index, copy and compare these, which it cannot do with every 8- or 4-bit float.
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the bytes at its address are its values, in row-major order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is a subclass that keeps its values elsewhere, as a DTensor does."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def as_words(tensor: torch.Tensor) -> torch.Tensor:
    """The same bits and shape, in a dtype that every operation takes."""
    return tensor.detach().resolve_conj().resolve_neg().view(_WORDS[tensor.itemsize])


def as_bytes(tensor: torch.Tensor) -> memoryview:
    """Its values in row-major order. They are not copied if it is dense and on the CPU."""
    return _flat(tensor).view(torch.uint8).numpy().data if tensor.numel() else memoryview(b"")


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Unlike torch.equal, it takes a NaN for itself, and tells 0 from -0."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    word = _WORDS[min(first.itemsize, 8)]
    return torch.equal(_flat(first).view(word), _flat(second).view(word))


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    # A dimension of length one can have any stride, which `view` refuses.
    return as_words(tensor).cpu().contiguous().as_strided((tensor.numel(),), (1,))


def is_finite(tensor: torch.Tensor) -> bool:
    if tensor.is_complex():
        return bool(tensor.isfinite().all())
    has_no_nan = not tensor.is_floating_point() or tensor.dtype is torch.float4_e2m1fn_x2
    if has_no_nan or not tensor.numel():
        return True
    if tensor.dtype is torch.float32 and tensor.is_cpu:  # several times faster than torch
        values = tensor.detach().resolve_neg().numpy()
        return bool(np.isfinite(values.min()) and np.isfinite(values.max()))
    if tensor.itemsize == 1:  # torch cannot reduce these
        return all(is_finite(block.bfloat16()) for block in tensor.reshape(-1).split(_BLOCK))
    return all(extreme.isfinite() for extreme in tensor.aminmax())
