"""HDF5, as Keras uses it. A worker process finds the datasets, and decodes those not plain."""

import json
import math
import os
import re
import secrets
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from io import BufferedRWPair
from typing import Any

import numpy as np
import torch

from ..box import Shape
from ..catalog import Decoder, File, FileCatalog, TensorInfo
from ..errors import CheckpointError, WeightLoaderError, import_extra, quote
from . import hdf5_worker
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

# deflate, shuffle, Fletcher-32 and LZF. For a filter that it lacks, HDF5 would load a plugin.
_FILTERS = {1, 2, 3, 32000}
_BFLOAT16_POLICY = re.compile(r'"(name|dtype)":\s*"bfloat16"')
_INVALID = "its HDF5 data is cut short or not valid"
# With our own path, so that it finds the h5py that we would.
_RUN = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "import runpy; runpy.run_path(sys.argv[2], run_name='__main__')"
)
_GREETING_SECONDS = 30


@dataclass(frozen=True)
class Dataset:
    """What a worker says of one. Only numbers have the fields that have a default."""

    name: str
    code: str  # NumPy's, of its dtype
    shape: Sequence[int] | None
    is_pair: bool  # of untyped bytes
    stated: str | None = None  # the dtype that Keras noted beside such pairs
    offset: int | None = None  # if its values are plain bytes in the file
    size: int = 0
    filters: Sequence[int] = ()
    chunk_bytes: int = 0


def read(region: Region) -> FileCatalog:
    limits = MOST_NESTING, MOST_TENSORS, MOST_HEADER_BYTES
    with _asking(region, "list", limits) as (_, (metadata, found)):
        datasets = [Dataset(**fields) for fields in found]
    # A legacy file does not mark each bfloat16 dataset. Only its config tells.
    has_bfloat16 = bool(_BFLOAT16_POLICY.search(metadata.get("model_config", "")))
    tensors, decoded = [], 0
    for dataset in datasets:
        if dataset.code[1] in "OSU":
            metadata |= not_numbers(dataset.name, "string", tuple(dataset.shape or ()))
            continue
        tensors.append(info := _describe(region, dataset, has_bfloat16))
        if callable(info._layout):
            decoded += max(info.nbytes, dataset.chunk_bytes)
    check_inflation(region.file, decoded, "its datasets")
    tensors.sort(key=lambda info: info._offset)
    return FileCatalog(region.file, tensors, metadata)


def _describe(region: Region, dataset: Dataset, has_bfloat16: bool) -> TensorInfo:
    file, name, dtype = region.file, dataset.name, torch_dtype(np.dtype(dataset.code))
    if dataset.is_pair and (dataset.stated == "bfloat16" or (not dataset.stated and has_bfloat16)):
        dtype = torch.bfloat16
    if dtype is None or dataset.shape is None:
        return unloadable(file, name, f"has no data, or the type {quote(dataset.code)}")
    check_shape(file, name, shape := tuple(dataset.shape))
    nbytes = math.prod(shape) * dtype.itemsize
    if not nbytes:
        return locate(name, region, View(dtype, shape))
    if dataset.offset is not None:
        if dataset.size != nbytes:
            raise corrupt(file, f"the shape of {quote(name)} does not match its size")
        view = View(dtype, shape, big_endian=dataset.code.startswith(">"))
        return locate(name, region.part(dataset.offset, nbytes, name), view)
    if unknown := set(dataset.filters) - _FILTERS:
        return unloadable(file, name, f"needs the HDF5 filter {min(unknown)}")
    decode = Decoder(
        partial(_decode, region, name, dtype, shape), round(dataset.size * region.ratio)
    )
    return TensorInfo(name, dtype, shape, nbytes, file, region.position, decode)


def _decode(region: Region, name: str, dtype: torch.dtype, shape: Shape) -> torch.Tensor:
    data = torch.empty(math.prod(shape) * dtype.itemsize, dtype=torch.uint8, device="cpu")
    with _asking(region, "decode", name) as (channel, _):
        if channel.readinto(data.numpy().data) < len(data):
            raise _crashed(region.file)
    return data.view(dtype).view(shape)


@contextmanager
def _asking(region: Region, task: str, argument: Any) -> Iterator[tuple[BufferedRWPair, Any]]:
    """Hands a worker the bytes that it asks for, until it answers."""
    import_extra("h5py", "keras", "Reading Keras weights")
    stream = RangeStream(region.source, region.offset, region.size)
    with _connect() as connection, parsing(region.file, _INVALID):
        with connection.makefile("rwb") as channel:
            hdf5_worker.send(channel, region.size, task, argument)
            while line := channel.readline():
                kind, *fields = json.loads(line)
                if kind == "done":
                    yield channel, fields
                    return
                if kind != "read":
                    raise _refusal(region.file, kind, *fields)
                stream.seek(fields[0])
                stream.readinto(data := bytearray(min(fields[1], region.size)))
                connection.sendall(data, socket.MSG_NOSIGNAL)
        raise _crashed(region.file)


def _crashed(file: File) -> CheckpointError:
    return corrupt(file, "the HDF5 library crashed or hung on it")


def _refusal(file: File, kind: str, subject: str) -> CheckpointError:
    name = quote(subject)
    match kind:
        case "twice":
            return corrupt(file, f"{name} is linked twice")
        case "names":
            return corrupt(file, f"the group {name} has a repeated or impossible name")
        case "deep":
            return over_limit(file, name, f"{MOST_NESTING} levels of nesting")
        case "many":
            return over_limit(file, "it", f"{MOST_TENSORS:,} groups and datasets")
        case "link" | "elsewhere":
            what = (
                "soft or external link"
                if kind == "link"
                else "virtual or externally stored dataset"
            )
            return CheckpointError(
                f"{name} in {file.name} is a {what}, which can lead to any file on this machine "
                "and is never followed. Save the weights again in one self-contained file."
            )
    return corrupt(file, f"{_INVALID} ({name})")


def _connect() -> socket.socket:
    """A connection to a new worker. Their server exits when idle, so it may need a new start."""
    for _ in range(3):
        address, connection = _start_server(), socket.socket(socket.AF_UNIX)
        connection.settimeout(_GREETING_SECONDS)
        with suppress(OSError):
            connection.connect(address)
            if hdf5_worker.is_own_user(connection) and connection.recv(1):
                connection.settimeout(None)
                return connection
        connection.close()
        _start_server.cache_clear()
    raise WeightLoaderError("The process that reads HDF5 files started, but does not answer.")


@cache
def _start_server() -> str:
    """Its address. Importing h5py takes far longer than a fork, so one serves a burst of files.

    This process is not forked: it may be huge, and have direct reads under way.
    """
    address = f"\0weight-loader-{secrets.token_hex(16)}"
    try:
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen()
            arguments = [str(listener.fileno()), hdf5_worker.__file__, *map(str, sys.path)]
            subprocess.run(
                [sys.executable, "-c", _RUN, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,
                check=True,
            )
    except (OSError, subprocess.CalledProcessError) as error:
        said = getattr(error, "stderr", b"").decode(errors="replace").strip().rpartition("\n")[2]
        raise WeightLoaderError(
            f"HDF5 files are read in a child process, and {sys.executable} could not be started "
            f"for it: {said or error}"
        ) from None
    return address
