"""Keras's npz weights: for each layer, a .npy file that holds a pickled dict of its variables."""

import ast
import math
import re
from typing import Any

import numpy as np
import torch

from ..catalog import FileCatalog, TensorInfo
from ..errors import quote
from . import pickles
from .archive import read_members
from .checks import check_shape, corrupt, over_limit, parsing
from .pickles import Blob, Global, Object
from .ranges import RangeStream
from .regions import Region, View, locate, not_numbers, torch_dtype, unloadable

_MOST_HEADER_BYTES = 10_000
_MOST_STEPS = 1000  # of the search inside one variable
_RECONSTRUCT = ("numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct")
_SCALAR = ("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar")
_TYPE_CODE = re.compile(r"[<>|=]?[biufcOSUV]\d{0,9}")


def read(region: Region) -> FileCatalog:
    found: list[TensorInfo | dict[str, str]] = []
    for name, member in read_members(region).items():
        with parsing(region.file, f"its array {quote(name)} is not valid"):
            found += _read_npy(name.removesuffix(".npy"), member.data)
    tensors = sorted((i for i in found if isinstance(i, TensorInfo)), key=lambda info: info._offset)
    if len({info.name for info in tensors}) < len(tensors):
        raise corrupt(region.file, "two of its arrays have one name")
    notes = {key: text for item in found if isinstance(item, dict) for key, text in item.items()}
    return FileCatalog(region.file, tensors, notes)


def _read_npy(name: str, region: Region) -> list[TensorInfo | dict[str, str]]:
    stream = RangeStream(region.source, region.offset, region.size)
    major, _ = np.lib.format.read_magic(stream)
    length = int.from_bytes(stream.read(2 if major == 1 else 4), "little")
    header = ast.literal_eval(stream.read(min(length, _MOST_HEADER_BYTES)).decode())
    start = stream.tell()
    if header["descr"] != "|O":
        data = region.part(start, region.size - start, name)
        return [_array(name, data, header["descr"], header["shape"], header["fortran_order"])]

    try:
        [variables] = _array_state(pickles.parse_stream(stream, region.size).value)[4]
    except pickles.PickleOverLimit as limit:
        raise over_limit(region.file, f"the pickle of {quote(name)}", str(limit)) from None
    # The names that the same variables have in HDF5.
    group = "vars" if name == "__root__" else f"{name}/vars"
    if not all(type(key) is str for key, _ in variables.pairs()):
        raise ValueError("a variable has no name")
    return [_variable(f"{group}/{key}", value, region) for key, value in variables.pairs()]


def _array_state(node: Any) -> Any:
    """(version, shape, dtype, Fortran order, data), if the node is a pickled array."""
    if type(node) is not Object:
        return None
    if node.made_by in _RECONSTRUCT:
        return node.state
    if node.made_by in _SCALAR:
        return (1, (), node.arguments[0], False, node.arguments[1])
    return node.arguments[2] if node.made_by == "jax._src.array._reconstruct_array" else None


def _variable(name: str, node: Any, region: Region) -> TensorInfo | dict[str, str]:
    state = _array_state(node) or _array_in_variable(node)
    if state is None:
        return unloadable(region.file, name, "is a pickled object whose values cannot be found")
    _, shape, dtype, fortran_order, data = state
    kind = dtype.arguments[0]
    if type(kind) is Global and kind.name.endswith(".bfloat16"):
        code = "bfloat16"
    else:
        order = dtype.state[1]
        code = order + kind if type(kind) is type(order) is str else ""
    if type(data) is Blob:
        region = region.part(data.offset, data.size, name)
    elif "O" not in code:
        raise ValueError("an array has no data")
    return _array(name, region, code, shape, fortran_order)


def _array_in_variable(node: Any) -> Any:
    """Keras pickles its Variable whole. Its `_value` is the backend's, around one array."""
    attributes = node.state.pairs() if type(node) is Object and type(node.state) is Object else []
    waiting = [value for key, value in attributes[:_MOST_STEPS] if key == "_value"] or [node]
    found: list[Any] = []
    for _ in range(_MOST_STEPS):
        if not waiting:
            return found[0] if len(found) == 1 else None
        node = waiting.pop()
        if state := _array_state(node):
            found.append(state)
        elif type(node) is Object:
            waiting += [node.maker, node.arguments, node.state, node.entries]
        elif type(node) in (list, tuple):
            waiting += node[:_MOST_STEPS]
    return None


def _array(
    name: str, region: Region, code: Any, shape: Any, fortran_order: Any
) -> TensorInfo | dict[str, str]:
    file = region.file
    check_shape(file, name, shape)
    stored = np.dtype(code) if type(code) is str and _TYPE_CODE.fullmatch(code) else None
    if stored is not None and stored.kind in "OSU":
        return not_numbers(name, "string", shape)
    dtype = torch.bfloat16 if code == "bfloat16" else None
    if stored is not None:
        dtype = torch_dtype(stored)
    if dtype is None:
        return unloadable(file, name, "has a type that torch lacks")
    if region.size != math.prod(shape) * dtype.itemsize:
        raise corrupt(file, f"the shape of {quote(name)} does not match its size")
    strides = tuple(math.prod(shape[:n]) for n in range(len(shape))) if fortran_order else None
    return locate(name, region, View(dtype, shape, strides, big_endian=code.startswith(">")))
