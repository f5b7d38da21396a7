"""A tensor as memory: its layout, and its bits whatever they mean."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch

_BLOCK = 1 << 20  # elements
# Without its sign bit, a code from this one on is a NaN or an infinity.
_FIRST_NOT_FINITE = {torch.float8_e4m3fn: 0x7F, torch.float8_e5m2: 0x7C}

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
    return bool(_finite_flag(tensor))


def not_finite(tensors: Mapping[str, torch.Tensor]) -> list[str]:
    """The names of those that hold a NaN or an infinity. It waits once for each GPU."""
    by_device: dict[torch.device, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        flag = _finite_flag(tensor)
        by_device[flag.device][name] = flag
    answers: dict[str, bool] = {}
    for flags in by_device.values():
        answers.update(zip(flags, torch.stack(list(flags.values())).tolist(), strict=True))
    return [name for name in tensors if not answers[name]]


def _finite_flag(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    if tensor.is_complex():
        return tensor.isfinite().all()
    has_no_nan = not tensor.is_floating_point() or tensor.dtype is torch.float4_e2m1fn_x2
    if has_no_nan or not tensor.numel():
        return torch.tensor(True, device="cpu")
    if tensor.dtype is torch.float32 and tensor.is_cpu:  # several times faster than torch
        values = tensor.resolve_neg().numpy()
        is_bounded = np.isfinite(values.min()) and np.isfinite(values.max())
        return torch.tensor(bool(is_bounded), device="cpu")
    if first := _FIRST_NOT_FINITE.get(tensor.dtype):
        codes = as_words(tensor)  # negative values come last as uint8, and positive as int8
        return (codes.aminmax().max < 0x80 + first) & (codes.view(torch.int8).aminmax().max < first)
    if tensor.itemsize == 1:  # torch cannot reduce these
        blocks = tensor.reshape(-1).split(_BLOCK)
        return torch.stack([_finite_flag(block.bfloat16()) for block in blocks]).all()
    return torch.stack(tuple(tensor.aminmax())).isfinite().all()
