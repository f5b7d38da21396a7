"""A checkpoint as a transformers model names it. A stack of experts is read straight into place."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ..bits import row_major_strides
from ..catalog import Catalog, Chunk, Decoder, Memory, TensorInfo
from ..execute import Executor
from ..plan.moves import make_move
from ..plan.options import parse_options
from ..target import Target
from ..target.blocks import Block
from ..target.transformers import Converted, Rules, transformers_in


@dataclass(frozen=True)
class Restacked:
    catalog: Catalog  # under the model's names; what the model does not take keeps its own
    keys: dict[str, list[str]]  # for each of those names, the stored tensors that make it
    names: dict[str, list[str]]  # and the reverse


def restack(catalog: Catalog, model: Any) -> Restacked | None:
    """None if the model's own rules would make no more of the checkpoint fit than fits already."""
    if (inner := transformers_in(model)) is None:
        return None
    wanted = {name: tensor.shape for name, tensor in Target(model).tensors.items()}
    shapes = {key: info.shape for key, info in catalog.tensors.items()}
    if not (unfit := {key for key, shape in shapes.items() if wanted.get(key) != shape}):
        return None
    conversion = Rules(inner).convert(shapes, wanted)
    names: dict[str, list[str]] = {}
    for name, converted in conversion.items():
        for key in converted.keys:
            names.setdefault(key, []).append(name)
    if not any(
        c.shape == wanted.get(n) and unfit.intersection(c.keys) for n, c in conversion.items()
    ):
        return None
    tensors, keys = {}, {}
    for key, info in catalog.tensors.items():
        if key not in names and key in conversion:  # another tensor takes its name
            return None
        if key not in names:
            tensors[key], keys[key], names[key] = info, [key], [key]
        for name in (name for name in names[key] if name not in tensors):
            tensors[name] = _describe(name, conversion[name], catalog.tensors)
            keys[name] = conversion[name].keys
    return Restacked(replace(catalog, tensors=tensors), keys, names)


def _describe(name: str, converted: Converted, stored: Mapping[str, TensorInfo]) -> TensorInfo:
    infos = [stored[key] for key in converted.keys]
    if converted.compute is None:
        return replace(infos[0], name=name)
    if unloadable := [info for info in infos if info.dtype is None]:
        return replace(unloadable[0], name=name, shape=converted.shape)
    dtypes = {info.dtype for info in infos if info.dtype}
    dtype = next(iter(dtypes)) if len(dtypes) == 1 else torch.float32
    nbytes = math.prod(converted.shape) * dtype.itemsize
    made = replace(infos[0], name=name, dtype=dtype, shape=converted.shape, nbytes=nbytes)
    chunks = [_chunk(block, stored[block.key]) for block in converted.blocks or ()]
    if chunks and all(chunks) and len(dtypes) == 1:
        return replace(made, _layout=tuple(filter(None, chunks)))
    compute = partial(_computed, converted.compute, infos, dtype)
    return replace(made, _layout=Decoder(compute, sum(info.nbytes for info in infos)))


def _chunk(block: Block, info: TensorInfo) -> Chunk | None:
    if info._layout is not None or isinstance(info._file, Memory) or info.dtype is None:
        return None
    steps = row_major_strides(info.shape)
    first = sum(at * step for at, step in zip(block.source.offsets, steps, strict=True))
    strides = tuple(math.prod(info.shape) if axis is None else steps[axis] for axis in block.axes)
    return Chunk(info._file, info._offset + first * info.dtype.itemsize, strides, block.box)


def _computed(
    compute: Callable[[Mapping[str, torch.Tensor]], torch.Tensor],
    infos: list[TensorInfo],
    dtype: torch.dtype,
) -> torch.Tensor:
    return compute(
        Executor().load([make_move(info.name, info) for info in infos], parse_options())
    ).to(dtype)
