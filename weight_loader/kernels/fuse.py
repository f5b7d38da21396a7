"""Adds a low-rank delta to a run of weights and casts it: in fp32, rounded once, in one pass."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ..bits import as_words
from ..delta import Delta
from ..dtypes import CASTABLE

TILE_ROWS, TILE_COLUMNS = 64, 128
_VECTOR = 16  # elements that the kernel may load at once, if every length is a multiple of it
_REFERENCE_BLOCK = 1 << 20  # elements


@dataclass(frozen=True)
class Piece:
    """A run of one matrix's elements. It may start and end in mid-row."""

    source: torch.Tensor
    target: torch.Tensor  # as long as `source`, and possibly the same memory
    skipped: int  # how many elements of the first row come before the run
    up: torch.Tensor  # the rows that the run touches
    down: torch.Tensor
    row_scale: torch.Tensor | None
    column_scale: torch.Tensor | None


def upload(delta: Delta, place: torch.device) -> Delta:
    def move(tensor: torch.Tensor | None) -> torch.Tensor | None:
        return None if tensor is None else tensor.to(place, non_blocking=True)

    factors = map(move, (delta.up, delta.down, delta.row_scale, delta.column_scale))
    return Delta(next(factors), next(factors), next(factors), next(factors))


def pieces(source: torch.Tensor, target: torch.Tensor, first: int, delta: Delta) -> Iterator[Piece]:
    """Splits a run, which starts at element `first` of its tensor, among the stacked experts."""
    assert delta.up is not None and delta.down is not None
    rows, rank, columns = delta.up.shape[-2], *delta.down.shape[-2:]
    up, down = delta.up.view(-1, rank), delta.down.view(-1, rank, columns)
    start, stop = first, first + len(source)
    while start < stop:
        expert = start // (rows * columns)
        end = min(stop, (expert + 1) * rows * columns)
        run, touched = (
            slice(start - first, end - first),
            slice(start // columns, -(-end // columns)),
        )
        row_scale = None if delta.row_scale is None else delta.row_scale[touched]
        factors = up[touched], down[expert], row_scale, delta.column_scale
        yield Piece(source[run], target[run], start % columns, *factors)
        start = end


def launch(piece: Piece, flag: torch.Tensor) -> None:
    from .triton_fuse import fuse_kernel

    rows, (rank, columns) = len(piece.up), piece.down.shape
    lengths = piece.skipped, len(piece.source), columns
    unit = 1 if any(length % _VECTOR for length in lengths) else _VECTOR
    # Never autotuned: in place, every trial would add the delta again.
    fuse_kernel[(-(-rows // TILE_ROWS) * -(-columns // TILE_COLUMNS),)](
        as_words(piece.source),
        as_words(piece.target),
        piece.up,
        piece.down,
        piece.row_scale,
        piece.column_scale,
        flag,
        *(length // unit for length in lengths),
        rows,
        rank,
        SOURCE=CASTABLE[piece.source.dtype],
        TARGET=CASTABLE[piece.target.dtype],
        UNIT=unit,
        TILE_ROWS=TILE_ROWS,
        TILE_COLUMNS=TILE_COLUMNS,
        num_warps=8,
        enable_fp_fusion=False,
    )


def reference(piece: Piece, flag: torch.Tensor) -> None:
    """The same with torch, a block of rows at a time."""
    columns = piece.down.shape[1]
    step = max(1, _REFERENCE_BLOCK // columns)
    down = piece.down.double()  # f64, which neither autocast nor TF32 touches
    for row in range(0, len(piece.up), step):
        rows, offset = slice(row, row + step), row * columns - piece.skipped
        total = (piece.up[rows].double() @ down).float().add_(0.0)  # the kernels' sum starts at +0
        run = slice(max(0, offset), min(len(piece.source), offset + total.numel()))
        result = total.view(-1)[run.start - offset : run.stop - offset]
        finite = piece.source[run].isfinite()
        result += piece.source[run].float()
        if piece.row_scale is not None:
            total *= piece.row_scale[rows, None]
        if piece.column_scale is not None:
            total *= piece.column_scale
        piece.target[run].copy_(result)
        flag |= (finite & ~piece.target[run].isfinite()).any()
