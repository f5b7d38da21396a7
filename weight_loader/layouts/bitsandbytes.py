"""bitsandbytes in four bits: a table of 16 values, in blocks that run over the flattened matrix."""

import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from functools import partial

import torch

from ..box import Shape
from ..encoding import Component, Element, Encoded, Encoding, Role, grid_shape, per_block
from .tensors import (
    ONE,
    Config,
    Tensors,
    Unsupported,
    block_of,
    count,
    misfit,
    peek_json,
    required,
    whole,
)

STATE = ".quant_state.bitsandbytes__"
_F32 = [torch.float32]


def find(config: Config, tensors: Tensors) -> Iterator[Encoded]:
    if config.get("load_in_8bit"):
        raise Unsupported("bitsandbytes in 8 bits")
    for stored, info in tensors.items():
        name, found, kind = stored.partition(STATE)
        if found and kind in ("nf4", "fp4"):
            yield _weight(tensors, name, stored, kind, peek_json(info))


def _weight(tensors: Tensors, name: str, stated_in: str, kind: str, state: Config) -> Encoded:
    codes = required(tensors, name, tensors[stated_in])
    rows, columns = block_of(state.get("shape"), "shape")
    size = count(state.get("blocksize"), "blocksize")
    if columns % 2 or codes.nbytes * 2 != rows * columns:
        raise misfit(codes, f"{rows:,} rows of {columns:,} codes, in whole bytes")

    def vector(leaf: str, dtypes: list[torch.dtype], length: int) -> Component:
        return whole(required(tensors, f"{name}.{leaf}", codes), dtypes, length)

    block, blocks = (1, math.gcd(size, columns)), -(-rows * columns // size)
    encoding = Encoding(f"bitsandbytes {kind.upper()}", Element("table", 4), block, order=(1, 0))
    grid = grid_shape((1, rows, columns), per_block(block))
    nested = count(state["nested_blocksize"], "blocksize") if "nested_offset" in state else 0
    components: dict[Role, Component] = {
        "codes": Component(codes, torch.uint8, (1, rows, columns // 2), (ONE, Fraction(1, 2))),
        "scales": vector("absmax", [torch.uint8] if nested else _F32, blocks),
        "table": vector("quant_map", _F32, 16),
    }
    if nested:
        components["nested"] = vector("nested_absmax", _F32, -(-blocks // nested))
        components["nested_table"] = vector("nested_quant_map", _F32, 256)
    elif block[1] == size:
        scales = Component(components["scales"].info, torch.float32, grid, per_block(block))
        components["scales"] = scales
        return Encoded(name, (rows, columns), encoding, components, (stated_in,))
    offset = float(state.get("nested_offset", 0))
    arrange = partial(_scales, grid, size // block[1], nested, offset)
    return Encoded(name, (rows, columns), encoding, components, (stated_in,), arrange=arrange)


def _scales(
    grid: Shape, repeats: int, nested: int, offset: float, stored: Mapping[Role, torch.Tensor]
) -> torch.Tensor:
    scales = stored["scales"].flatten()
    if nested:
        outer = stored["nested"].flatten()[
            torch.arange(len(scales), device=scales.device) // nested
        ]
        scales = stored["nested_table"].flatten()[scales.long()] * outer + offset
    return scales[torch.arange(math.prod(grid), device=scales.device) // repeats].view(grid)
