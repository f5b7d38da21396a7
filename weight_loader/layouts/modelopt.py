"""NVIDIA's ModelOpt: FP8, MXFP8 and NVFP4."""

from collections.abc import Iterator

import torch

from ..encoding import E2M1, FP8, WHOLE, Encoded, Encoding, Pair
from ..errors import quote
from .tensors import (
    Config,
    Tensors,
    Unsupported,
    count,
    describe,
    ending,
    global_scale,
    matrix_shape,
    misfit,
    present,
    required,
    scaled,
)

_FP8_BLOCKS: dict[str, Pair] = {
    "FP8": (WHOLE, WHOLE),
    "FP8_PER_CHANNEL_PER_TOKEN": (1, WHOLE),
    "FP8_PB_WO": (128, 128),
    "MXFP8": (1, 32),
}
_NVFP4 = ("NVFP4", "W4A16_NVFP4")


def find(config: Config, tensors: Tensors) -> Iterator[Encoded]:
    config = config.get("quantization", config)
    for module, codes in ending(tensors, "weight"):
        if codes.dtype not in FP8 and codes.dtype is not torch.uint8:
            continue
        own = (config.get("quantized_layers") or {}).get(module[:-1]) or config
        algorithm = str(own.get("quant_algo"))
        if algorithm not in (*_FP8_BLOCKS, *_NVFP4) or module + "pre_quant_scale" in tensors:
            raise Unsupported(f"ModelOpt's {quote(algorithm)}")
        scales = required(tensors, module + "weight_scale", codes)
        spent = present(tensors, module, "input_scale", "output_scale")
        if algorithm in _NVFP4 and codes.dtype is torch.uint8:
            shape, block = matrix_shape(codes, 2), (1, count(own.get("group_size") or 16, "group"))
            second = global_scale(required(tensors, module + "weight_scale_2", codes), shape)
            encoding = Encoding(f"ModelOpt NVFP4 {describe(block)}", E2M1, block)
            yield scaled(codes.name, shape, encoding, codes, scales, spent, {"global": second})
        elif algorithm in _FP8_BLOCKS and codes.dtype in FP8:
            block = _FP8_BLOCKS[algorithm]
            encoding = Encoding(f"ModelOpt FP8 {describe(block)}", FP8[codes.dtype], block)
            yield scaled(codes.name, matrix_shape(codes), encoding, codes, scales, spent)
        else:
            raise misfit(codes, f"the codes of {algorithm}")
