"""ComfyUI's scaled FP8: with the old marker tensor, or with a format stated for each layer."""

import json
from collections.abc import Iterator, Mapping

from ..encoding import FP8, Encoded, Encoding
from ..errors import quote
from .tensors import (
    Tensors,
    Unsupported,
    ending,
    matrix_shape,
    misfit,
    peek_json,
    present,
    required,
    scaled,
)

MARKER, METADATA = "scaled_fp8", "_quantization_metadata"
_SPENT = ("scale_input", "input_scale", "comfy_quant")


def is_used(metadata: Mapping[str, str], tensors: Tensors) -> bool:
    return METADATA in metadata or any(name.endswith((MARKER, "comfy_quant")) for name in tensors)


def find(metadata: Mapping[str, str], tensors: Tensors) -> Iterator[Encoded]:
    listed = json.loads(metadata.get(METADATA, "{}")).get("layers", {})
    layers = {f"{name}.": layer for name, layer in listed.items()}
    layers |= {module: peek_json(info) for module, info in ending(tensors, "comfy_quant")}
    for layer in layers.values():
        if layer.get("format") not in ("float8_e4m3fn", "float8_e5m2") or layer.get("convrot"):
            raise Unsupported(f"ComfyUI's {quote(str(layer.get('format')))}")
    for module, codes in ending(tensors, "weight"):
        found = present(tensors, module, "scale_weight", "weight_scale")
        if codes.dtype in FP8:
            scales = required(tensors, found[0] if found else module + "weight_scale", codes)
            encoding = Encoding("ComfyUI scaled FP8", FP8[codes.dtype])
            spent = present(tensors, module, *_SPENT)
            yield scaled(codes.name, matrix_shape(codes), encoding, codes, scales, spent)
        elif module in layers:
            raise misfit(codes, "8-bit floats")
