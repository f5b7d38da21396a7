"""Puts new values into a tile's own codes, rounding stochastically.

The old values lie on the grid, so rounding to nearest would erase any change of less than half a
step. Here a value goes up with the probability of its distance from the code below, which keeps
the change on average. The noise is a hash of the weight's name and the element's place in it.

A raised scale moves the grid under its whole block, and every value there is rounded anew. Scales
are coarse, so one that is only just too small is rounded stochastically as well.
"""

import zlib
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from ..box import Box
from ..encoding import Element, Encoded
from .dequantize import E8M0, Tile, scale_values
from .quantize import largest_in_blocks

_NOISE_BITS = 16  # so that the sum of a code and the noise is exact in f32


@dataclass(frozen=True)
class Requantized:
    codes: torch.Tensor  # these two as they are stored
    scales: torch.Tensor
    clipped: torch.Tensor  # how many values no code could reach


def _noise(name: str, offsets: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
    """Uniform in (0, 1), for a matrix that begins at this expert, row and column."""
    seed = zlib.crc32(name.encode(errors="surrogatepass"), offsets[0])
    rows, columns = (
        torch.arange(first, first + length, dtype=torch.int32, device=like.device)
        for first, length in zip(offsets[1:], like.shape, strict=True)
    )
    bits = _mix(_mix(_mix(rows) ^ (seed >> 1))[:, None] + columns * -0x61C88647)
    return (bits & (1 << _NOISE_BITS) - 1).float().add_(0.5).mul_(2.0**-_NOISE_BITS)


def _mix(bits: torch.Tensor) -> torch.Tensor:
    """MurmurHash3's finaliser, on signed words."""
    bits = (bits ^ (bits >> 16 & 0xFFFF)).mul_(0x85EBCA6B - (1 << 32))
    bits = bits.bitwise_xor_(bits >> 13 & 0x7FFFF).mul_(0xC2B2AE35 - (1 << 32))
    return bits.bitwise_xor_(bits >> 16 & 0xFFFF)


def requantize(
    weight: Encoded, box: Box, tile: Tile, old: torch.Tensor, new: torch.Tensor
) -> Requantized:
    """`tile` is this box of the weight, and `old` its values. An unchanged one keeps its bits."""
    expert, row, column = map(sum, zip(weight.offsets, box.offsets, strict=True))
    low, high = _range(tile)
    stored = tile.stored["scales"]
    if not weight.keeps_scales:
        first_block = expert, row // tile.block[0], column // tile.block[1]
        stored, new = _fitted(tile, new, _noise(f"{weight.name}.scales", first_block, stored))
    scales = tile.effective(stored)
    spread = tile.spread(scales)
    steps = torch.where(spread == 0, 0, new / spread)
    if tile.has_zeros:
        steps += tile.spread(tile.zeros)
    is_same = (new == old) & tile.spread(scales == tile.scales)
    within = steps.clamp(low, high)
    clipped = (((steps - within).abs_() > high * 2.0**-20) & ~is_same).sum()
    dither = _noise(weight.name, (expert, row, column), new)
    codes = torch.where(is_same, tile.codes, _round(tile, within, dither))
    return Requantized(_pack(tile, codes), stored, clipped)


def _range(tile: Tile) -> tuple[float, float]:
    element = tile.element
    if element.kind == "unsigned":
        return 0, (1 << element.bits) - 1
    if element.kind == "signed":
        return -(1 << element.bits - 1), (1 << element.bits - 1) - 1
    return (-1, 1) if element.kind == "table" else (-element.largest, element.largest)


def _fitted(
    tile: Tile, new: torch.Tensor, dither: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The stored scales, raised where a block would clip, and the values to round to them.

    A block that needs a share p of the least rise gets that rise with probability p. Its values
    beyond the last code then go 1/p times as far, and otherwise stop there: the mean is kept.
    """
    (low, high), scales = _range(tile), tile.scales.abs()
    is_positive = (new > 0) ^ tile.spread(tile.scales < 0)  # some writers negate scales
    limit = torch.where(is_positive, tile.spread(high - tile.zeros), tile.spread(tile.zeros - low))
    # The product is the one that decoding takes, so a value that has not changed never clips.
    beyond = new.abs().sub_(limit * tile.spread(scales))
    clips = (beyond > 0) & (limit > 0)
    needed = _largest_in_groups(tile, torch.where(clips, beyond / limit, 0))
    rise = torch.maximum(needed, scales * _least_rise(tile))
    stored = tile.stored["scales"]
    kept, raised = stored.view(_WORDS[stored.itemsize]), _scale_bits(tile, scales + rise)
    can_rise = (needed > 0) & (raised != kept)
    is_raised = can_rise & (dither * rise < needed)
    further = torch.where(is_raised, rise / needed, (~can_rise).float()) - 1
    new = torch.where(clips, new + beyond.copysign_(new).mul_(tile.spread(further)), new)
    return torch.where(is_raised, raised, kept).view(stored.dtype), new


def _least_rise(tile: Tile) -> float:
    """As a share of a scale: short of its next value, and of one more step beyond the last code."""
    element, dtype = tile.element, tile.stored["scales"].dtype
    step = 2.0 ** -(element.mantissa + 1 if element.kind == "float" else element.bits)
    if tile.encoding.powers_of_two or dtype in E8M0:
        return step
    return min(step, torch.finfo(dtype).eps / 2)


def _largest_in_groups(tile: Tile, values: torch.Tensor) -> torch.Tensor:
    if (groups := tile.stored.get("groups")) is None:
        block = min(tile.block[0], tile.shape[0]), min(tile.block[1], tile.shape[1])
        return largest_in_blocks(values, block)
    index = groups.long().expand(tile.shape)
    return torch.zeros_like(tile.scales).scatter_reduce(1, index, values, "amax")


def _scale_bits(tile: Tile, sizes: torch.Tensor) -> torch.Tensor:
    """Of the least stored scales that multiply by these sizes or more, with the tile's signs."""
    dtype = tile.stored["scales"].dtype
    if (outer := tile.stored.get("global")) is not None:
        sizes = sizes * outer.float() if tile.encoding.global_divides else sizes / outer.float()
    bits = _round_up(sizes, dtype, tile.encoding.powers_of_two)
    if dtype in E8M0:
        return bits
    return torch.where(tile.scales < 0, bits | torch.iinfo(bits.dtype).min, bits)


_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _round_up(values: torch.Tensor, dtype: torch.dtype, powers_of_two: bool) -> torch.Tensor:
    """The bits of the least value of `dtype` that is no less, or else of its largest."""
    if powers_of_two or dtype in E8M0:
        exponent = ((values.view(torch.int32) + 0x7FFFFF) >> 23).clamp_(max=254)
        if dtype in E8M0:
            return exponent.to(torch.uint8).view(torch.int8)
        values = (exponent << 23).view(torch.float32)
    values = values.clamp(max=min(torch.finfo(dtype).max, torch.finfo(torch.float32).max))
    nearest, word = values.to(dtype), _WORDS[dtype.itemsize]
    return nearest.view(word) + (scale_values(nearest) < values).to(word)


def _round(tile: Tile, steps: torch.Tensor, dither: torch.Tensor) -> torch.Tensor:
    if tile.element.kind == "float":
        return _round_to_floats(tile.element, steps, dither)
    if tile.element.kind != "table":
        return (steps + dither).floor_().to(torch.int16).to(torch.uint8)
    levels, codes = tile.table.sort(stable=True)
    below = (torch.bucketize(steps, levels, right=True) - 1).clamp_(0, len(levels) - 2)
    goes_up = steps - levels[below] > dither * (levels[below + 1] - levels[below])
    return codes[below + goes_up].to(torch.uint8)


def _round_to_floats(element: Element, steps: torch.Tensor, dither: torch.Tensor) -> torch.Tensor:
    size, least = steps.abs(), 127 + element.least_exponent
    exponent = (size.view(torch.int32) >> 23).clamp_(min=least)
    per_step = ((254 + element.mantissa - exponent) << 23).view(torch.float32)
    codes = (size * per_step).add_(dither).int() + ((exponent - least) << element.mantissa)
    return codes.to(torch.uint8) | (steps < 0).to(torch.uint8) << element.bits - 1


def _pack(tile: Tile, codes: torch.Tensor) -> torch.Tensor:
    """The reverse of `unpack`."""
    stored, bits, order = tile.stored["codes"], tile.element.bits, tile.encoding.order
    if stored.itemsize == 1 and (bits == 8 or stored.dtype is torch.int8):
        return codes.view(stored.dtype)
    if tile.encoding.packed_axis == 0:
        codes, stored = codes.mT, stored.mT
    codes = pad(codes, (0, -codes.shape[1] % 32)).contiguous()
    if order:
        codes = codes.unflatten(1, (-1, len(order)))
        codes = torch.stack([codes[..., order.index(at)] for at in range(len(order))], -1)
    if 8 % bits == 0:
        codes = codes.view(len(codes), -1, 8 // bits)
        stream = codes[..., 0].clone()
        for at in range(1, 8 // bits):
            stream |= codes[..., at] << at * bits
    else:
        eight = torch.arange(8, device=codes.device)
        joined = (codes.view(len(codes), -1, 8).long() << eight * bits).sum(-1, keepdim=True)
        stream = (joined >> eight[:bits] * 8).to(torch.uint8)
    words = stream.flatten(1).view(stored.dtype)[:, : stored.shape[1]]
    return words.mT if tile.encoding.packed_axis == 0 else words
