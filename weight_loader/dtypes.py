"""The one table of dtypes, and the rule for which tensors a cast applies to."""

from dataclasses import dataclass

import numpy as np
import torch

# DLPack's type codes, shifted to leave room for an element's bits.
_INT, _UINT, _FLOAT, _BFLOAT, _COMPLEX, _BOOL = (code << 8 for code in (0, 1, 2, 4, 5, 6))


@dataclass(frozen=True)
class DType:
    name: str  # as safetensors spells it
    bits: int  # of one stored element
    torch: torch.dtype | None
    dlpack: int | None = None  # None where DLPack's support depends on the torch version
    kernel: int = 0  # the cast kernels' number for it (csrc/convert.h); 0 where they have none


DTYPES = (
    DType("F64", 64, torch.float64, _FLOAT | 64, kernel=1),
    DType("F32", 32, torch.float32, _FLOAT | 32, kernel=2),
    DType("F16", 16, torch.float16, _FLOAT | 16, kernel=3),
    DType("BF16", 16, torch.bfloat16, _BFLOAT | 16, kernel=4),
    DType("F8_E4M3", 8, torch.float8_e4m3fn),
    DType("F8_E4M3FNUZ", 8, torch.float8_e4m3fnuz),
    DType("F8_E5M2", 8, torch.float8_e5m2),
    DType("F8_E5M2FNUZ", 8, torch.float8_e5m2fnuz),
    DType("F8_E8M0", 8, torch.float8_e8m0fnu),
    DType("F6_E2M3", 6, None),
    DType("F6_E3M2", 6, None),
    DType("F4", 4, torch.float4_e2m1fn_x2),  # torch packs two, and halves the last dimension
    DType("C64", 64, torch.complex64, _COMPLEX | 64),
    DType("I64", 64, torch.int64, _INT | 64),
    DType("I32", 32, torch.int32, _INT | 32),
    DType("I16", 16, torch.int16, _INT | 16),
    DType("I8", 8, torch.int8, _INT | 8),
    DType("U64", 64, torch.uint64, _UINT | 64),
    DType("U32", 32, torch.uint32, _UINT | 32),
    DType("U16", 16, torch.uint16, _UINT | 16),
    DType("U8", 8, torch.uint8, _UINT | 8),
    DType("BOOL", 8, torch.bool, _BOOL | 8),
)

BY_NAME = {dtype.name: dtype for dtype in DTYPES}
BY_TORCH = {dtype.torch: dtype for dtype in DTYPES if dtype.torch is not None}
CASTABLE = {key: dtype.kernel for key, dtype in BY_TORCH.items() if dtype.kernel}
# By the kernels' number. 0 stands for bytes that are copied as they are.
KERNEL_DTYPES = (torch.uint8, *CASTABLE)
KERNEL_SIZES = np.array([dtype.itemsize for dtype in KERNEL_DTYPES], np.int64)

# Kernels expect the scales of quantised weights exactly as they were stored.
_SCALES = (
    *("weight_scale", "weight_scale_inv", "input_scale", "activation_scale", "scales"),
    *("q_scale", "k_scale", "v_scale", "kv_scale", "scale_weight", "scale_input"),
    *("absmax", "quant_map", "nested_absmax", "nested_quant_map", "SCB"),  # bitsandbytes
)
_SCALE_ENDINGS = (
    *(separator + scale for scale in _SCALES for separator in "./"),
    # Stacked experts and NVFP4 put more in front: gate_up_proj_scale_inv, w13_weight_scale.
    *("_scale_inv", "_proj_scale", "_weight_scale", "_input_scale", "_activation_scale"),
    *("weight_scale_2", "_global_scale"),
)

_ALIASES = {"fp64": "f64", "fp32": "f32", "fp16": "f16"}


def takes_cast(name: str, dtype: torch.dtype) -> bool:
    """Whether `dtype=` applies to a tensor that is stored with this name and dtype."""
    return dtype in CASTABLE and not name.endswith(_SCALE_ENDINGS) and name not in _SCALES


def is_scale(name: str) -> bool:
    return not takes_cast(name, torch.float32)


def parse_dtype(value: object) -> torch.dtype:
    """A torch dtype, from itself or a name such as "bfloat16", "bf16" or "torch.bfloat16"."""
    if isinstance(value, torch.dtype):
        return value
    if not isinstance(value, str):
        raise TypeError(f"dtype must be a torch.dtype or its name, not {type(value).__name__}")
    name = value.lower().removeprefix("torch.")
    stored = BY_NAME.get(_ALIASES.get(name, name).upper())
    found = vars(torch).get(name, stored and stored.torch)
    if not isinstance(found, torch.dtype):
        raise ValueError(f"{value!r} is not a dtype; try bfloat16, float16 or float32")
    return found


def dtype_name(dtype: torch.dtype | None) -> str:
    return "unsupported" if dtype is None else str(dtype).removeprefix("torch.")
