"""Copies or casts many runs of staged bytes, straight into their tensors, in a few launches.

Each program of the kernel takes one block of one row of a table. A row has a source address, a
target address, a count of elements, and its overflow flag. Shapes are data, so none recompiles it.
"""

from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch

from ..dtypes import KERNEL_SIZES
from ..plan.reads import Integers, Records, count_off

BLOCK = 8192  # the most elements that one program takes
ALIGNMENT = 16  # bytes in the GPU's widest load
_ROW_BYTES = 32
_ROW_BLOCKS = 16  # so that the host has few rows to make


@dataclass(frozen=True)
class Launch:
    """Rows of the table that one compiled form of the kernel serves."""

    first: int
    count: int
    blocks: int  # of the longest
    source_type: int
    target_type: int
    aligned: bool


def most_table_bytes(sizes: Integers) -> Integers:
    return (sizes // (BLOCK * _ROW_BLOCKS) + 1) * _ROW_BYTES


def make_tables(
    segments: Records, sources: Integers, sizes: Integers, groups: Integers
) -> dict[int, tuple[Integers, list[Launch]]]:
    """A table for each group of segments, whose `sizes` stored bytes are at addresses `sources`."""
    source_type, target_type = segments["source_type"], segments["target_type"]
    elements, most = sizes // KERNEL_SIZES[source_type], BLOCK * _ROW_BLOCKS
    owner, nth = count_off(-(-elements // most))
    first = nth * most
    source = sources[owner] + first * KERNEL_SIZES[source_type][owner]
    target = segments["target"][owner] + first * KERNEL_SIZES[target_type][owner]
    count = np.minimum(most, elements[owner] - first)

    aligned = (source | target | count) % ALIGNMENT == 0
    form = ((groups * 8 + source_type) * 8 + target_type)[owner] * 2 + aligned
    order = np.argsort(form, kind="stable")
    rows = np.stack((source, target, count, segments["tensor"][owner]), axis=1)[order]
    forms, starts, lengths = np.unique(form[order], return_index=True, return_counts=True)
    blocks = -(-np.maximum.reduceat(rows[:, 2], starts) // BLOCK)
    tables = {}
    described = np.transpose((forms, starts, lengths, blocks)).tolist()
    for group, same in groupby(described, lambda one: one[0] // 128):
        own = list(same)
        begin, end = own[0][1], own[-1][1] + own[-1][2]
        launches = [
            Launch(start - begin, length, longest, code // 16 % 8, code // 2 % 8, bool(code % 2))
            for code, start, length, longest in own
        ]
        tables[group] = rows[begin:end], launches
    return tables


def launch(table: torch.Tensor, launches: list[Launch], flags: torch.Tensor) -> None:
    from .triton_cast import cast_kernel

    for one in launches:
        cast_kernel[(one.count * one.blocks,)](
            table,
            one.first,
            one.blocks,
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
