"""Quantises a tile to e4m3: scale = amax / 448, and each code is the nearest to value / scale."""

from functools import partial

import torch
from torch.nn.functional import pad

from .._core import encode_fp8
from ..dtypes import CASTABLE
from ..encoding import E4M3, Encoding, Pair
from . import try_triton
from .dequantize import Tile

ELEMENTS_A_STEP = 4096


def quantize(
    values: torch.Tensor, encoding: Encoding, codes: torch.Tensor, scale_dtype: torch.dtype
) -> torch.Tensor:
    """Fills `codes`. Both are dense. Returns the scales in f32, already rounded to their dtype."""
    tile = Tile(encoding, (len(values), values.shape[1]), {})
    shape, block = tile.shape, tile.block
    # For a block of zeros: what transformers and compressed-tensors each give it.
    empty = 1.0 if block[0] > 1 else torch.finfo(scale_dtype).eps
    grid = -(-shape[0] // block[0]), -(-shape[1] // block[1])
    scales = values.new_empty(grid, dtype=torch.float32)
    if values.is_cpu:
        addresses = codes.data_ptr(), scales.data_ptr(), values.data_ptr()
        encode_fp8(*addresses, CASTABLE[values.dtype], shape, block, CASTABLE[scale_dtype], empty)
        return scales
    arguments = values, tile, codes.view(torch.uint8), scales, scale_dtype, empty
    if not try_triton(partial(launch, *arguments)):
        reference(*arguments)
    return scales


def largest_in_blocks(values: torch.Tensor, block: Pair) -> torch.Tensor:
    """Of values that are not negative."""
    if values.shape[0] % block[0] or values.shape[1] % block[1]:
        values = pad(values, (0, -values.shape[1] % block[1], 0, -values.shape[0] % block[0]))
    return values.reshape(len(values) // block[0], block[0], -1, block[1]).amax(3).amax(1)


def reference(
    values: torch.Tensor,
    tile: Tile,
    codes: torch.Tensor,
    scales: torch.Tensor,
    scale_dtype: torch.dtype,
    empty: float,
) -> None:
    values = values.float()
    # By a tensor: a GPU would multiply by a number's reciprocal.
    found = largest_in_blocks(values.abs(), tile.block) / torch.full_like(scales, E4M3.largest)
    found = found.to(scale_dtype).float()
    scales.copy_(torch.where(found == 0, empty, found))
    steps = (values / tile.spread(scales)).clamp(-E4M3.largest, E4M3.largest)
    codes.copy_(steps.to(torch.float8_e4m3fn).view(torch.uint8))


def launch(
    values: torch.Tensor,
    tile: Tile,
    codes: torch.Tensor,
    scales: torch.Tensor,
    scale_dtype: torch.dtype,
    empty: float,
) -> None:
    from .triton_quantize import quantize_kernel

    quantize_kernel[(scales.numel(),)](
        values.data_ptr(),
        codes,
        scales,
        *tile.shape,
        tile.block[1],
        scales.shape[1],
        empty,
        SOURCE=CASTABLE[values.dtype],
        SCALE=CASTABLE[scale_dtype],
        BLOCK_ROWS=tile.block[0],
        STEP=ELEMENTS_A_STEP // tile.block[0],
        num_warps=8,
        enable_fp_fusion=False,
    )
