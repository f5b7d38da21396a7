"""Copies or casts many runs of staged bytes, straight into their tensors, in a few launches.

Each program of the kernel takes one row of a table: a source address, a target address, a count of
elements, and which overflow flag is its own. Shapes are data, so no shape recompiles it.
"""

from dataclasses import dataclass

import numpy as np
import torch

from ..dtypes import KERNEL_SIZES
from ..plan.reads import Integers, Records, count_off

BLOCK = 8192  # the most elements that one program takes
ALIGNMENT = 16  # bytes in the GPU's widest load
_ROW_BYTES = 32


@dataclass(frozen=True)
class Launch:
    """Rows of the table that one compiled form of the kernel serves."""

    first: int
    count: int
    source_type: int
    target_type: int
    aligned: bool


def most_table_bytes(sizes: Integers) -> Integers:
    return (sizes // BLOCK + 1) * _ROW_BYTES


def make_table(
    segments: Records, sources: Integers, sizes: Integers
) -> tuple[Integers, list[Launch]]:
    """The table for segments whose stored bytes, `sizes` of them, are at addresses `sources`."""
    source_type, target_type = segments["source_type"], segments["target_type"]
    elements = sizes // KERNEL_SIZES[source_type]
    owner, block = count_off(-(-elements // BLOCK))
    first = block * BLOCK
    source = sources[owner] + first * KERNEL_SIZES[source_type][owner]
    target = segments["target"][owner] + first * KERNEL_SIZES[target_type][owner]
    count = np.minimum(BLOCK, elements[owner] - first)

    aligned = (source | target | count) % ALIGNMENT == 0
    form = (source_type[owner] * 8 + target_type[owner]) * 2 + aligned
    order = np.argsort(form, kind="stable")
    table = np.stack((source, target, count, segments["tensor"][owner]), axis=1)[order]
    forms = np.unique(form[order], return_index=True, return_counts=True)
    launches = [
        Launch(start, rows, number // 16, number // 2 % 8, bool(number % 2))
        for number, start, rows in np.transpose(forms).tolist()
    ]
    return table, launches


def launch(table: torch.Tensor, launches: list[Launch], flags: torch.Tensor) -> None:
    from .triton_cast import cast_kernel

    for one in launches:
        cast_kernel[(one.count,)](
            table.view(-1, 4)[one.first :],
            flags,
            SOURCE=one.source_type,
            TARGET=one.target_type,
            ALIGNED=one.aligned,
            BLOCK=BLOCK,
            num_warps=8,
        )


def reference(source: torch.Tensor, target: torch.Tensor, flag: torch.Tensor) -> None:
    """The same with torch, for one run. It does not synchronise either."""
    if source.dtype == torch.float64 and target.dtype != torch.float64:
        target.copy_(source.float())  # as torch does on the CPU, on every device
    else:
        target.copy_(source)
    if source.dtype != target.dtype:
        flag |= (source.isfinite() & target.isinf()).any()
