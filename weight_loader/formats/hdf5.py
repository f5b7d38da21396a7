"""HDF5, as Keras uses it. h5py finds the datasets, and reads only those that are not plain."""

import math
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from ..catalog import FileCatalog, TensorInfo
from ..errors import CheckpointError, import_extra, quote
from .checks import (
    MOST_HEADER_BYTES,
    MOST_NESTING,
    MOST_TENSORS,
    check_inflation,
    check_shape,
    corrupt,
    over_limit,
    parsing,
)
from .ranges import RangeStream
from .regions import Region, View, locate, not_numbers, torch_dtype, unloadable

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"

# What a legacy .h5 file keeps in place of an archive's config.json and metadata.json.
_ATTRIBUTES = ("model_config", "training_config", "keras_version", "backend")
# deflate, shuffle, Fletcher-32 and LZF. For a filter that it lacks, HDF5 would load a plugin.
_FILTERS = {1, 2, 3, 32000}
_HEAP_RECORD = struct.Struct("<H6xQ")  # a number and a size
_BFLOAT16_POLICY = re.compile(r'"(name|dtype)":\s*"bfloat16"')


def _h5py() -> Any:
    return import_extra("h5py", "keras", "Reading Keras weights")


class _HeapCheckingStream(RangeStream):
    """Checks each heap of strings before HDF5 sees it: one wrong size makes that loop for ever."""

    def readinto(self, buffer: Any) -> int:
        start, count = self.tell(), super().readinto(buffer)
        if bytes(memoryview(buffer)[:4]) == b"GCOL":
            self._check_heap(start)
            self.seek(start + count)
        return count

    def _check_heap(self, start: int) -> None:
        def record(at: int) -> tuple[int, int]:
            self.seek(start + at)
            super(_HeapCheckingStream, self).readinto(data := bytearray(_HEAP_RECORD.size))
            return _HEAP_RECORD.unpack(data)

        at, (_, end) = _HEAP_RECORD.size, record(0)
        while at + _HEAP_RECORD.size <= end:
            number, size = record(at)
            # Number 0 is the free space, whose size counts its own record.
            step = _HEAP_RECORD.size + -(-size // 8) * 8 if number else size
            if not _HEAP_RECORD.size <= step <= end - at:
                raise ValueError("a heap of strings is damaged")
            at += step


@contextmanager
def _opened(region: Region, kind: type[RangeStream] = RangeStream) -> Iterator[Any]:
    h5py, stream = _h5py(), kind(region.source, region.offset, region.size)
    with (
        parsing(region.file, "its HDF5 data is cut short or not valid"),
        h5py.File(stream, "r") as root,
    ):
        yield root


def read(region: Region) -> FileCatalog:
    tensors, metadata, decoded = [], {}, 0
    with _opened(region, _HeapCheckingStream) as root:
        for key in _ATTRIBUTES:
            if (text := _text(root, key)) is not None:
                metadata[key] = text
        # A legacy file does not mark each bfloat16 dataset. Only its config tells.
        has_bfloat16 = bool(_BFLOAT16_POLICY.search(metadata.get("model_config", "")))
        for name, dataset in _datasets(region, root):
            if dataset.dtype.kind in "OSU":
                metadata |= not_numbers(name, "string", dataset.shape or ())
                continue
            tensors.append(info := _describe(region, name, dataset, has_bfloat16))
            if callable(info._layout):
                chunk_bytes = math.prod(dataset.chunks or (0,)) * dataset.dtype.itemsize
                decoded += max(info.nbytes, chunk_bytes)
    check_inflation(region.file, decoded, "its datasets")
    tensors.sort(key=lambda info: info._offset)
    return FileCatalog(region.file, tensors, metadata)


def _text(holder: Any, key: str) -> str | None:
    if key not in holder.attrs:
        return None
    attribute = holder.attrs.get_id(key)
    if attribute.shape != () or _h5py().check_string_dtype(attribute.dtype) is None:
        return None
    value = holder.attrs[key]
    raw = value if isinstance(value, bytes) else value.encode(errors="surrogateescape")
    return raw.decode(errors="backslashreplace")


def _datasets(region: Region, root: Any) -> Iterator[tuple[str, Any]]:
    h5py, file = _h5py(), region.file
    waiting, seen, count, length = [("", root["/"])], set(), 0, 0
    while waiting:
        path, group = waiting.pop()
        if group.id in seen:
            raise corrupt(file, f"{quote(path)} is linked twice")
        if path.count("/") > MOST_NESTING:
            raise over_limit(file, quote(path), f"{MOST_NESTING} levels of nesting")
        seen.add(group.id)
        keys: list[bytes] = []
        # Anything but None stops it: a corrupt table of links can go round for ever.
        group.id.links.iterate(
            lambda key, keys=keys: keys.append(key) or len(keys) > MOST_TENSORS or None
        )
        if len(set(keys)) < len(keys) or any(b"/" in key or key == b"." for key in keys):
            raise corrupt(file, f"the group {quote('/' + path)} has a repeated or impossible name")
        for key in keys:
            name = path + key.decode()
            count, length = count + 1, length + len(name)
            if count > MOST_TENSORS or length > MOST_HEADER_BYTES:
                raise over_limit(file, "it", f"{MOST_TENSORS:,} groups and datasets")
            if group.id.links.get_info(key).type != h5py.h5l.TYPE_HARD:
                raise _points_away(region, name, "a soft or external link")
            member = group[key]
            if isinstance(member, h5py.Group):
                waiting.append((name + "/", member))
            elif isinstance(member, h5py.Dataset):
                # Before anything else is asked of it: even a shape can be in the other file.
                if member.is_virtual or member.id.get_create_plist().get_external_count():
                    raise _points_away(region, name, "a virtual or externally stored dataset")
                yield name, member


def _points_away(region: Region, name: str, kind: str) -> CheckpointError:
    return CheckpointError(
        f"{quote(name)} in {region.file.name} is {kind}, which can lead to any file on this "
        "machine and is never followed. Save the weights again in one self-contained file."
    )


def _describe(region: Region, name: str, dataset: Any, has_bfloat16: bool) -> TensorInfo:
    file, stored, shape = region.file, dataset.dtype, dataset.shape
    dtype = torch_dtype(stored)
    if stored == np.dtype("V2"):
        stated = _text(dataset, "dtype")
        if stated == "bfloat16" or (stated is None and has_bfloat16):
            dtype = torch.bfloat16
    if dtype is None or shape is None:
        return unloadable(file, name, f"has no data, or the type {quote(str(stored))}")
    check_shape(file, name, shape)
    nbytes = math.prod(shape) * dtype.itemsize
    if not nbytes:
        return locate(name, region, View(dtype, shape))

    # HDF5 has types, such as 12-bit integers, that h5py converts to the nearest of NumPy's.
    usual = _h5py().h5t.py_create(stored, logical=True)
    is_usual = dtype is torch.bfloat16 or dataset.id.get_type() == usual
    # A dataset that was never written has no storage, and may yet have an offset.
    size = dataset.id.get_storage_size()
    if is_usual and size and (offset := dataset.id.get_offset()) is not None:
        if size != nbytes:
            raise corrupt(file, f"the shape of {quote(name)} does not match its size")
        view = View(dtype, shape, big_endian=stored.str.startswith(">"))
        return locate(name, region.part(offset, nbytes, name), view)

    properties = dataset.id.get_create_plist()
    filters = {properties.get_filter(n)[0] for n in range(properties.get_nfilters())}
    if filters - _FILTERS:
        return unloadable(file, name, f"needs the HDF5 filter {min(filters - _FILTERS)}")
    decode = partial(_decode, region, name, dtype)
    return TensorInfo(name, dtype, shape, nbytes, file, region.position, decode)


def _decode(region: Region, name: str, dtype: torch.dtype) -> torch.Tensor:
    with _opened(region) as root:
        dataset = root[name]
        array = np.zeros(dataset.shape, dataset.dtype.newbyteorder("="))
        dataset.read_direct(array)
    return torch.from_numpy(array.reshape(-1).view(np.uint8)).view(dtype).view(array.shape)
