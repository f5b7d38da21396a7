"""Decodes a tile of a quantised matrix: (code - zero) * scale in fp32, rounded once."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial

import torch
from torch.nn.functional import pad

from .._core import decode_fp8
from ..dtypes import CASTABLE
from ..encoding import E4M3, Element, Encoding, Pair, Role
from . import try_triton

TILE_ROWS, TILE_COLUMNS = 32, 128
E8M0 = (torch.uint8, torch.float8_e8m0fnu)


@dataclass(frozen=True)
class Tile:
    """Whole blocks of one matrix, as stored. Each tensor has two dimensions, rows first."""

    encoding: Encoding
    shape: Pair
    stored: Mapping[Role, torch.Tensor]

    @property
    def element(self) -> Element:
        assert self.encoding.element is not None
        return self.encoding.element

    @property
    def block(self) -> Pair:
        return self.encoding.block[0] or self.shape[0], self.encoding.block[1] or self.shape[1]

    @cached_property
    def codes(self) -> torch.Tensor:
        """One byte each."""
        axis, bits, order = self.encoding.packed_axis, self.element.bits, self.encoding.order
        return unpack(self.stored["codes"], bits, axis, self.shape[axis], order)

    @property
    def table(self) -> torch.Tensor:
        """The value of each code."""
        if "table" in self.stored:
            return self.stored["table"][0]
        return values_of(self.element, self.stored["codes"].device)

    @cached_property
    def scales(self) -> torch.Tensor:
        return self.effective(self.stored["scales"])

    def effective(self, stored: torch.Tensor) -> torch.Tensor:
        """What these stored scales multiply by."""
        scales = scale_values(stored)
        if (outer := self.stored.get("global")) is None:
            return scales
        return scales / outer.float() if self.encoding.global_divides else scales * outer.float()

    @cached_property
    def zeros(self) -> torch.Tensor:
        stored, bits = self.stored.get("zeros"), self.element.bits
        if stored is None:
            return torch.full_like(self.scales, self.encoding.zero)
        if stored.dtype is torch.int8:
            return stored.float() + self.encoding.zero
        if self.encoding.zeros_lack_one:
            stored = stored + 0xFFFFFFFF // ((1 << bits) - 1)  # to the word, so that it carries
        return unpack(stored, bits, 0, self.shape[0], self.encoding.order).float()

    @property
    def has_zeros(self) -> bool:
        return "zeros" in self.stored or self.encoding.zero != 0

    def spread(self, grid: torch.Tensor) -> torch.Tensor:
        """From a value for each block to one for each element, or to what broadcasts to that."""
        if (groups := self.stored.get("groups")) is not None:
            return grid.index_select(1, groups[0])
        for axis in (1, 0):
            if self.block[axis] > 1 and grid.shape[axis] > 1:
                grid = grid.repeat_interleave(self.block[axis], axis)
                grid = grid.narrow(axis, 0, self.shape[axis])
        return grid

    @cached_property
    def steps(self) -> torch.Tensor:
        """code - zero"""
        steps = self.table.index_select(0, self.codes.flatten().int()).view(self.shape)
        return steps - self.spread(self.zeros) if self.has_zeros else steps


@cache
def values_of(element: Element, place: torch.device) -> torch.Tensor:
    count = 1 << (8 if element.kind == "signed" else element.bits)
    values = [
        float(code - count * (element.kind == "signed" and code > 127)) for code in range(count)
    ]
    if element.kind == "float":
        values = [_minifloat(element, code) for code in range(count // 2)]
        values += [-value for value in values]
    return torch.tensor(values, dtype=torch.float32, device=place)


def _minifloat(element: Element, code: int) -> float:
    exponent, mantissa = divmod(code, 1 << element.mantissa)
    steps = mantissa + (1 << element.mantissa if exponent else 0)
    value = math.ldexp(steps, max(exponent, 1) - 1 + element.least_exponent - element.mantissa)
    if value <= element.largest:
        return value
    return math.nan if mantissa else math.inf


def scale_values(stored: torch.Tensor) -> torch.Tensor:
    if stored.dtype is torch.float8_e4m3fn:
        return values_of(E4M3, stored.device)[stored.view(torch.uint8).int()]
    if stored.dtype not in E8M0:
        return stored.float()
    exponent = stored.view(torch.uint8).int()
    # 0 stands for 2^-127, a subnormal, and 255 for NaN.
    return (exponent << 23 | ((exponent == 0) | (exponent == 255)).int() << 22).view(torch.float32)


def unpack(
    words: torch.Tensor, bits: int, axis: int, count: int, order: tuple[int, ...] = ()
) -> torch.Tensor:
    if words.itemsize == 1 and (bits == 8 or words.dtype is torch.int8):
        return words.view(torch.uint8)
    stream = as_stream(words.mT if axis == 0 else words)
    if 8 % bits == 0:
        codes = torch.stack([stream >> at & (1 << bits) - 1 for at in range(0, 8, bits)], -1)
    else:  # eight codes fill `bits` bytes
        stream = pad(stream, (0, -stream.shape[1] % bits)).unflatten(1, (-1, bits)).long()
        eight = torch.arange(8, device=words.device)
        joined = (stream << eight[:bits] * 8).sum(-1, keepdim=True)
        codes = (joined >> eight * bits & (1 << bits) - 1).to(torch.uint8)
    if order:
        codes = codes.view(len(codes), -1, len(order))
        codes = torch.stack([codes[..., place] for place in order], -1)
    codes = codes.flatten(1)[:, :count]
    return codes.mT if axis == 0 else codes


def as_stream(words: torch.Tensor) -> torch.Tensor:
    """The bytes of each row. A dimension of length one can have a stride that `view` refuses."""
    flat = words.contiguous().as_strided((words.numel(),), (1,))
    return flat.view(torch.uint8).view(len(words), -1)


def dequantize(tile: Tile, values: torch.Tensor) -> bool | torch.Tensor:
    """Fills `values`, which is dense. Returns whether one was too large for f16."""
    codes = tile.stored["codes"]
    if values.is_cpu and tile.element == E4M3 and tile.stored.keys() == {"codes", "scales"}:
        codes, scales = codes.contiguous(), tile.scales.contiguous()
        addresses = codes.data_ptr(), scales.data_ptr(), values.data_ptr()
        return decode_fp8(*addresses, CASTABLE[values.dtype], tile.shape, tile.block)
    if not (
        values.is_cuda and 8 % tile.element.bits == 0 and try_triton(partial(launch, tile, values))
    ):
        values.copy_(reference(tile))
    return values.isinf().any() if values.dtype is torch.float16 else False


def reference(tile: Tile) -> torch.Tensor:
    return tile.steps * tile.spread(tile.scales)


def launch(tile: Tile, values: torch.Tensor) -> None:
    from .triton_dequantize import dequantize_kernel

    codes, encoding, scales = tile.stored["codes"], tile.encoding, tile.scales.contiguous()
    bits = 8 if codes.dtype is torch.int8 else tile.element.bits
    codes = codes.view(torch.uint8) if codes.itemsize == 1 else codes
    groups, (rows, columns) = tile.stored.get("groups"), tile.shape
    dequantize_kernel[(-(-rows // TILE_ROWS) * -(-columns // TILE_COLUMNS),)](
        codes,
        tile.table,
        scales,
        tile.zeros.contiguous() if tile.has_zeros else scales,
        scales if groups is None else groups,
        values.data_ptr(),
        rows,
        columns,
        *codes.stride(),
        *tile.block,
        scales.shape[1],
        BITS=bits,
        PER_WORD=8 * codes.itemsize // bits,
        PACKED_AXIS=encoding.packed_axis,
        ORDER=sum(place << 3 * at for at, place in enumerate(encoding.order)),
        ZEROS=tile.has_zeros,
        GROUPS=groups is not None,
        TARGET=CASTABLE[values.dtype],
        TILE_ROWS=TILE_ROWS,
        TILE_COLUMNS=TILE_COLUMNS,
        enable_fp_fusion=False,
    )
