"""Casts that would ruin a quantised model: scales are left alone, and the others give a warning."""

import warnings
from dataclasses import replace

import torch

from ..catalog import Catalog, TensorInfo
from ..dtypes import CASTABLE, dtype_name, is_scale
from ..errors import format_names
from .moves import Moves
from .options import Options

_CODES = (torch.int8, torch.uint8, torch.float8_e4m3fn)
_FLOAT8 = {torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz}


def sparing_keras_scales(options: Options, catalog: Catalog) -> Options:
    """Keras numbers a layer's variables, so a scale is known only by the codes that come first."""
    if not isinstance(options.dtype, torch.dtype):
        return options
    if not any(found.file.name.endswith((".h5", ".keras")) for found in catalog.files):
        return options

    def dtype_of(info: TensorInfo) -> torch.dtype | None:
        first = catalog.tensors.get(info.name.rpartition("/")[0] + "/0")
        if info.dtype is None or (first and first.dtype in _CODES and len(first.shape) > 1):
            return None
        return options.dtype_for(info, info.dtype)

    return replace(options, dtype=dtype_of)


def warn_of_lost_scales(moves: Moves, options: Options, catalog: Catalog) -> None:
    if not (callable(options.dtype) or options.dtype in _FLOAT8):
        return
    casts = [
        (info, dtype)
        for info, dtype in zip(moves.infos, moves.dtypes, strict=True)
        if len(info.shape) > 1 and dtype is not info.dtype
    ]
    if cut := {info.name: to for info, to in casts if info.dtype in CASTABLE and to in _FLOAT8}:
        warnings.warn(
            f"A cast to {dtype_name(next(iter(cut.values())))} does not quantise: "
            f"{format_names(cut, 3)} in {catalog.name} get no scales, so small values are lost, "
            "and most engines cannot run the result. Pass quantize='fp8' instead.",
            stacklevel=4,
        )
    widened = [info.name for info, to in casts if info.dtype in _FLOAT8 and to in CASTABLE]
    if codes := [name for name in widened if _has_scale(name, catalog)]:
        warnings.warn(
            f"{format_names(codes, 3)} in {catalog.name} hold quantised codes, and a cast does not "
            "apply their scales, so the results are not the weights. Return None for them from "
            "the dtype function, or pass dequantize=True.",
            stacklevel=4,
        )


def _has_scale(name: str, catalog: Catalog) -> bool:
    beside = catalog.index.starting_with(name.removesuffix("weight"))
    return any(is_scale(other) or other.endswith(".scale") for other in beside)
