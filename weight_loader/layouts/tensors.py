"""What every layout does with a checkpoint's tensors: finds them, and checks their shapes."""

import json
from collections.abc import Collection, Iterator, Mapping
from fractions import Fraction
from typing import Any

import torch

from ..bits import as_bytes
from ..box import Shape
from ..catalog import Memory, TensorInfo
from ..dtypes import CASTABLE, dtype_name
from ..encoding import (
    WHOLE,
    Component,
    Encoded,
    Encoding,
    Pair,
    Role,
    as_stack,
    grid_shape,
    per_block,
)
from ..errors import CheckpointError, quote

Tensors = Mapping[str, TensorInfo]
Config = Mapping[str, Any]

E8M0 = (torch.uint8, torch.float8_e8m0fnu)
SCALES = (*CASTABLE, *E8M0)
ONE = Fraction(1)

_LARGEST_PEEK = 1 << 16


class Unsupported(CheckpointError):
    """Its text names an encoding that cannot be decoded."""


def ending(tensors: Tensors, leaf: str) -> Iterator[tuple[str, TensorInfo]]:
    """The tensors of this last component, each with what comes before it, dot included."""
    for name, info in tensors.items():
        if name == leaf or name.endswith("." + leaf):
            yield name.removesuffix(leaf), info


def present(tensors: Tensors, module: str, *leaves: str) -> tuple[str, ...]:
    return tuple(module + leaf for leaf in leaves if module + leaf in tensors)


def required(tensors: Tensors, name: str, codes: TensorInfo) -> TensorInfo:
    if name not in tensors:
        raise CheckpointError(
            f"{quote(codes.name)} in {codes.file} is quantised, but {quote(name)} is missing. "
            "Open the whole folder, with the config.json that belongs to it."
        )
    return tensors[name]


def misfit(info: TensorInfo, expected: str) -> CheckpointError:
    return CheckpointError(
        f"{quote(info.name)} in {info.file} is {dtype_name(info.dtype)} {list(info.shape)}, but "
        f"its encoding needs {expected}. Check that config.json belongs to these weights."
    )


def matrix_shape(info: TensorInfo, per_element: int = 1) -> Shape:
    """Of the weight, where each stored element holds this many of a row's codes."""
    if len(info.shape) not in (2, 3) or 0 in info.shape:
        raise misfit(info, "a matrix, or a stack of them")
    return *info.shape[:-1], info.shape[-1] * per_element


def count(value: object, field: str) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or not 0 < value < 1 << 31:
        raise Unsupported(f"a {field} of {quote(str(value))}")
    return value


def block_of(value: object, field: str) -> Pair:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise Unsupported(f"a {field} of {quote(str(value))}")
    return count(value[0], field), count(value[1], field)


def along(
    info: TensorInfo,
    dtypes: Collection[torch.dtype | None],
    stack: Shape,
    density: tuple[Fraction, Fraction],
    transposed: bool = False,
) -> Component:
    """A tensor that lies along the weight. Dimensions of length one may come and go."""
    experts, rows, columns = grid_shape(stack, density)
    shape = (experts, columns, rows) if transposed else (experts, rows, columns)
    fits = [n for n in info.shape if n != 1] == [n for n in shape if n != 1]
    if info.dtype is None or info.dtype not in dtypes or not fits:
        kinds = " or ".join(map(dtype_name, dtypes))
        raise misfit(info, f"{kinds} {list(shape[experts == 1 :])}")
    return Component(info, info.dtype, shape, density, transposed)


def whole(info: TensorInfo, dtypes: Collection[torch.dtype], length: int) -> Component:
    if (
        info.dtype is None
        or info.dtype not in dtypes
        or info.nbytes != length * info.dtype.itemsize
    ):
        raise misfit(info, f"{length:,} of {' or '.join(map(dtype_name, dtypes))}")
    return Component(info, info.dtype, (1, 1, length))


def scaled(
    name: str,
    shape: Shape,
    encoding: Encoding,
    codes: TensorInfo,
    scales: TensorInfo,
    spent: tuple[str, ...] = (),
    more: Mapping[Role, Component] | None = None,
) -> Encoded:
    """Codes in rows, with a grid of scales."""
    assert encoding.element is not None and codes.dtype is not None
    stack, packing = as_stack(shape), Fraction(encoding.element.bits, 8 * codes.dtype.itemsize)
    kinds = (torch.float8_e4m3fn,) if more and "global" in more else SCALES
    components: dict[Role, Component] = {
        "codes": along(codes, [codes.dtype], stack, (ONE, packing)),
        "scales": along(scales, kinds, stack, per_block(encoding.block)),
    }
    return Encoded(name, shape, encoding, {**components, **(more or {})}, spent)


def global_scale(info: TensorInfo, shape: Shape) -> Component:
    return along(info, CASTABLE, as_stack(shape), per_block((WHOLE, WHOLE)))


def describe(block: Pair) -> str:
    if block[1] == WHOLE:
        return "by channel" if block[0] else "by tensor"
    return f"in groups of {block[1]}" if block[0] == 1 else f"in blocks of {block[0]}x{block[1]}"


def peek(info: TensorInfo) -> bytearray:
    """The bytes of a small tensor that describes others."""
    if info.nbytes <= _LARGEST_PEEK and callable(info._layout):
        return bytearray(as_bytes(info._layout()))
    if info.nbytes > _LARGEST_PEEK or info._layout is not None or isinstance(info._file, Memory):
        raise misfit(info, "a short description, stored in one piece")
    data = bytearray(info.nbytes)
    info._file.read_into(info._offset, memoryview(data))
    return data


def peek_json(info: TensorInfo) -> Config:
    try:
        return dict(json.loads(peek(info)))
    except (ValueError, TypeError, RecursionError):
        raise misfit(info, "a JSON object") from None
