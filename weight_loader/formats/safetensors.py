"""safetensors: a header's length in 8 bytes, a JSON header, then the tensors, back to back."""

import math
from collections import Counter

import numpy as np
import torch
from numpy.typing import NDArray

from .._core import make_records, parse_safetensors_header
from ..box import Shape
from ..catalog import File, FileCatalog, TensorInfo
from ..dtypes import BY_NAME
from ..errors import CheckpointError, format_bytes, quote
from ..sources import Folder, viewed
from .checks import (
    MOST_DIMENSIONS,
    MOST_HEADER_BYTES,
    check_shape,
    corrupt,
    cut_short,
    over_limit,
    read_start,
)

_LENGTH_BYTES = 8
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, as PyTorch and Keras write. Give it the suffix .pt or .keras",
    b"\x89HDF": "an HDF5 file, as Keras writes. Give it the suffix .h5",
    b"\x80\x02\x8a\x0a": "in PyTorch's legacy format. Give it the suffix .pt",
}


def read(folder: Folder, name: str) -> FileCatalog:
    file = folder.file(name)
    start = data_offset(file)
    try:
        with viewed(file, _LENGTH_BYTES, start - _LENGTH_BYTES) as header:
            names, rows, kinds, metadata = parse_safetensors_header(header, MOST_DIMENSIONS)
    except OverflowError as limit:
        raise over_limit(file, "its header", str(limit)) from None
    except ValueError as error:
        raise corrupt(file, f"its header is not valid: {error}") from None
    if len(set(names)) < len(names):
        [(repeated, _)] = Counter(names).most_common(1)
        raise corrupt(file, f"its header has a duplicate entry for {quote(repeated)}")

    # A kind is a pair of dtype and shape. Kinds are numbered in the order of their first use.
    first_uses = np.unique(rows[:, 0], return_index=True)[1].tolist()
    described = [
        _describe(file, names[first], dtype, shape)
        for first, (dtype, shape) in zip(first_uses, kinds, strict=True)
    ]
    order = np.lexsort((rows[:, 2], rows[:, 1]))
    if (order[1:] < order[:-1]).any():
        names, rows = [names[at] for at in order.tolist()], rows[order]
    kind, begin, end = rows.T
    dtypes, shapes, sizes = (
        np.fromiter((one[field] for one in described), object)[kind] for field in range(3)
    )
    _check_ranges(file, start, names, begin, end, sizes.astype(np.int64))

    tensors = make_records(
        TensorInfo,
        {
            "name": names,
            "dtype": dtypes.tolist(),
            "shape": shapes.tolist(),
            "nbytes": sizes.tolist(),
            "_file": [file] * len(names),
            "_offset": (begin + start).tolist(),
            "_layout": [None] * len(names),
        },
    )
    return FileCatalog(file, tensors, metadata)


def data_offset(file: File) -> int:
    """Where the header ends. Old writers did not pad it, so this can be odd."""
    start = read_start(file)
    if len(start) < _LENGTH_BYTES:
        raise CheckpointError(
            f"{file.name} is only {file.size} bytes. The download was cut short; fetch it again."
        )
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if length > MOST_HEADER_BYTES:
        if other := _OTHER_FORMATS.get(start[:4]):
            raise CheckpointError(f"{file.name} is not a safetensors file, but {other}.")
        raise CheckpointError(
            f"{file.name} claims a header of {format_bytes(length)}, over the limit of 100 MB. It "
            "is corrupt, or not a safetensors file; fetch it again."
        )
    if _LENGTH_BYTES + length > file.size:
        raise cut_short(file, _LENGTH_BYTES + length)
    return _LENGTH_BYTES + length


def _describe(
    file: File, name: str, dtype_name: bytes, shape: Shape
) -> tuple[torch.dtype | None, Shape, int]:
    """The torch dtype, torch shape and size in bytes of a header entry."""
    dtype = BY_NAME.get(text := dtype_name.decode(errors="replace"))
    if dtype is None:
        raise CheckpointError(
            f"{file.name} gives {quote(name)} the unknown dtype {quote(text)}. It is corrupt, or "
            "needs a newer weight-loader."
        )
    check_shape(file, name, shape)
    bits = math.prod(shape) * dtype.bits
    packed = dtype.torch is torch.float4_e2m1fn_x2
    if bits % 8 or (packed and shape[-1] % 2):
        raise corrupt(file, f"the {text} shape {list(shape)} of {quote(name)} splits a byte")
    return dtype.torch, (*shape[:-1], shape[-1] // 2) if packed else shape, bits // 8


def _check_ranges(
    file: File,
    start: int,
    names: list[str],
    begin: NDArray[np.int64],
    end: NDArray[np.int64],
    sizes: NDArray[np.int64],
) -> None:
    """Tensors, in order of offset, must tile the data exactly."""
    if (wrong := np.flatnonzero(end - begin != sizes)).size:
        at = wrong[0]
        raise corrupt(
            file,
            f"the shape and dtype of {quote(names[at])} need {sizes[at]:,} bytes, but its offsets "
            f"are {begin[at]:,} to {end[at]:,}",
        )
    expected = np.concatenate(([0], end))
    if (wrong := np.flatnonzero(begin != expected[:-1])).size:
        at = wrong[0]
        if begin[at] < expected[at]:
            raise corrupt(file, f"{quote(names[at])} overlaps {quote(names[at - 1])}")
        if start + end[at] > file.size:
            raise corrupt(file, f"the offsets of {quote(names[at])} are out of the file's range")
        raise corrupt(file, f"there is a gap before {quote(names[at])} that no tensor covers")
    size = start + int(expected[-1])
    if size > file.size:
        lost = names[int(np.argmax(start + end > file.size))]
        raise CheckpointError(f"{cut_short(file, size)} {quote(lost)} is out of its range.")
    if size < file.size:
        raise corrupt(file, f"{file.size - size:,} bytes follow its last tensor")
