"""GPTQ: integers stored [in, out] and packed along the inputs, with each input's group in g_idx."""

from collections.abc import Iterator
from fractions import Fraction

import torch

from ..dtypes import CASTABLE
from ..encoding import WHOLE, Component, Element, Encoded, Encoding, Role, per_block
from ..errors import quote
from .tensors import (
    ONE,
    Config,
    Tensors,
    Unsupported,
    along,
    count,
    describe,
    ending,
    matrix_shape,
    required,
    whole,
)


def find(config: Config, tensors: Tensors) -> Iterator[Encoded]:
    form = config.get("checkpoint_format") or config.get("format") or "gptq"
    if form not in ("gptq", "gptq_v2") or config.get("is_marlin_format"):
        raise Unsupported(f"GPTQ in the format {quote(str(form))}")
    if any((config.get("dynamic") or {}).values()):
        raise Unsupported("GPTQ with settings for each layer (dynamic)")
    if config.get("rotation"):
        raise Unsupported("GPTQ with rotations")
    bits, size = count(config.get("bits"), "width"), config.get("group_size", -1)
    if bits not in (2, 4, 8):
        raise Unsupported(f"GPTQ of {bits} bits")
    block = 1, WHOLE if size == -1 else count(size, "group_size")
    title, element = f"GPTQ int{bits} {describe(block)}", Element("unsigned", bits)
    encoding = Encoding(title, element, block, zeros_lack_one=form == "gptq")
    for module, codes in ending(tensors, "qweight"):
        words, rows = matrix_shape(codes)[-2:]
        stack = 1, rows, words * 32 // bits
        components = transposed_integers(encoding, tensors, module, stack)
        if config.get("desc_act") or module + "g_idx" in tensors:
            groups = required(tensors, module + "g_idx", codes)
            components["groups"] = whole(groups, [torch.int32, torch.int64], stack[2])
        yield Encoded(module + "weight", stack[1:], encoding, components)


def transposed_integers(
    encoding: Encoding, tensors: Tensors, module: str, stack: tuple[int, int, int]
) -> dict[Role, Component]:
    """qweight, scales and qzeros, as GPTQ and AWQ both have them."""
    assert encoding.element is not None
    codes, grid = tensors[module + "qweight"], per_block(encoding.block)
    scales, zeros = (required(tensors, module + leaf, codes) for leaf in ("scales", "qzeros"))
    packing = Fraction(encoding.element.bits, 32)
    density = (ONE, packing) if encoding.packed_axis else (packing, ONE)
    return {
        "codes": along(codes, [torch.int32], stack, density, transposed=True),
        "scales": along(scales, CASTABLE, stack, grid, transposed=True),
        "zeros": along(zeros, [torch.int32], stack, (packing, grid[1]), transposed=True),
    }
