"""compressed-tensors, as llm-compressor writes it: FP8, integers of 1 to 8 bits, NVFP4 and MX."""

from collections.abc import Iterator
from fractions import Fraction

import numpy as np
import torch

from ..box import Shape
from ..catalog import TensorInfo
from ..dtypes import CASTABLE
from ..encoding import (
    E2M1,
    FP8,
    WHOLE,
    Component,
    Element,
    Encoded,
    Encoding,
    Pair,
    Role,
    as_stack,
    per_block,
)
from ..errors import CheckpointError, quote
from .tensors import (
    ONE,
    Config,
    Tensors,
    Unsupported,
    along,
    block_of,
    count,
    describe,
    ending,
    global_scale,
    matrix_shape,
    misfit,
    peek,
    present,
    required,
    scaled,
    whole,
)

_FIELDS = ("type", "num_bits", "symmetric", "strategy", "group_size", "block_structure")
_MOST_SCHEMES = 64
_SPENT = (
    *("weight_shape", "weight_zero_point", "input_scale", "input_zero_point"),
    *("input_global_scale", "output_scale", "output_zero_point"),
)


def find(config: Config, tensors: Tensors) -> Iterator[Encoded]:
    if config.get("transform_config"):
        raise Unsupported("compressed-tensors with rotations (transform_config)")
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise Unsupported("compressed-tensors with sparse storage (sparsity_config)")
    if "marlin" in str(config.get("format")):
        raise Unsupported(f"compressed-tensors in the format {quote(config['format'])}")
    groups = (config.get("config_groups") or {}).values()
    stated = (group["weights"] for group in groups if group.get("weights"))
    # Each weight is tried against each scheme, and some writers give every layer a group.
    schemes = list({repr([one.get(field) for field in _FIELDS]): one for one in stated}.values())
    if len(schemes) > _MOST_SCHEMES:
        raise Unsupported(f"more than {_MOST_SCHEMES} different schemes in config_groups")
    for module, _ in ending(tensors, "weight_scale"):
        codes = tensors.get(module + "weight_packed") or tensors.get(module + "weight")
        if codes is not None and codes.dtype not in CASTABLE:
            yield _fitting(schemes, tensors, module, codes)


def _fitting(schemes: list[Config], tensors: Tensors, module: str, codes: TensorInfo) -> Encoded:
    """Targets name classes, which only the model knows. Dtypes and shapes tell the scheme too."""
    found, errors = {}, []
    for scheme in schemes:
        try:
            weight = _weight(scheme, tensors, module, codes, is_only=len(schemes) == 1)
        except CheckpointError as error:
            errors.append(error)
        else:
            found[weight.encoding] = weight
    if len(found) == 1:
        return found.popitem()[1]
    raise errors[0] if errors and not found else misfit(codes, "one of config_groups to fit it")


def _block(scheme: Config) -> Pair:
    size = scheme.get("group_size")
    strategy = scheme.get("strategy") or {None: "tensor", -1: "channel"}.get(size, "group")
    if strategy in ("group", "tensor_group"):
        return 1, count(size, "group_size")
    if strategy == "block":
        return block_of(scheme.get("block_structure"), "block_structure")
    if strategy not in ("tensor", "channel"):
        raise Unsupported(f"compressed-tensors with the strategy {quote(str(strategy))}")
    return (1 if strategy == "channel" else WHOLE), WHOLE


def _weight(
    scheme: Config, tensors: Tensors, module: str, codes: TensorInfo, is_only: bool
) -> Encoded:
    kind, bits = scheme.get("type", "int"), count(scheme.get("num_bits", 8), "num_bits")
    block, scales = _block(scheme), tensors[module + "weight_scale"]
    more: dict[Role, Component] = {}
    shape, title, zero = matrix_shape(codes), f"int{bits}", 0
    if (kind, bits) == ("float", 8) and codes.dtype in FP8:
        element, title = FP8[codes.dtype], "FP8" if scales.dtype in CASTABLE else "MXFP8"
    elif (kind, bits, codes.dtype) == ("float", 4, torch.uint8):
        element, shape, title = E2M1, matrix_shape(codes, 2), "MXFP4"
        if scheme.get("strategy") == "tensor_group":
            stored = required(tensors, module + "weight_global_scale", codes)
            more["global"], title = global_scale(stored, shape), "NVFP4"
    elif kind == "int" and bits <= 8 and codes.dtype is torch.int8:
        element = Element("signed", bits)
    elif kind == "int" and bits <= 8 and codes.dtype is torch.int32:
        element, zero = Element("unsigned", bits), 1 << bits - 1
        if is_only and block[0] == 1 and block[1] % 32 == 0 and block[1] != WHOLE:
            shape = *shape[:-1], shape[-1] * 32 // bits
        else:
            shape = _stated_shape(required(tensors, module + "weight_shape", codes), codes)
    else:
        raise misfit(codes, f"codes of {bits} bits of the type {quote(str(kind))}")

    stack, (rows, columns) = as_stack(shape), per_block(block)
    if not scheme.get("symmetric", True):
        zeros = required(tensors, module + "weight_zero_point", codes)
        if zeros.dtype is torch.int32 and zero and rows == ONE:
            more["zeros"] = along(zeros, [torch.int32], stack, (Fraction(bits, 32), columns))
        else:
            more["zeros"] = along(zeros, [torch.int8], stack, (rows, columns))
    if groups := tensors.get(module + "weight_g_idx"):
        more["groups"] = whole(groups, [torch.int32, torch.int64], shape[-1])
    title = f"compressed-tensors {title} {describe(block)}"
    encoding = Encoding(title, element, block, zero=zero, global_divides=True)
    spent = present(tensors, module, *_SPENT)
    return scaled(module + "weight", shape, encoding, codes, scales, spent, more)


def _stated_shape(info: TensorInfo, codes: TensorInfo) -> Shape:
    """The last word of a row may be padded, so the codes alone do not tell its length."""
    if info.dtype not in (torch.int32, torch.int64) or info.shape != (len(codes.shape),):
        raise misfit(info, "the weight's shape")
    shape = tuple(np.frombuffer(peek(info), f"<i{info.nbytes // info.shape[0]}").tolist())
    if min(shape) < 1:
        raise misfit(info, "the weight's shape")
    return shape
