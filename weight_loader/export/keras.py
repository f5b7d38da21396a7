"""Writes Keras's files: bare HDF5 weights, or a .keras archive around them."""

import io
import re
import warnings
import zipfile
from contextlib import closing
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch

from ..catalog import Catalog
from ..dtypes import dtype_name
from ..errors import CheckpointError, format_names, import_extra, quote
from ..formats.checks import MOST_HEADER_BYTES, MOST_NESTING, MOST_TENSORS
from ..formats.keras import CONFIG, HDF5_WEIGHTS, METADATA, TRAINING_STATE
from .contents import OutputCheckpoint, OutputTensor, stream_bytes
from .destination import OutputPath
from .layout import KERAS, KERAS_WEIGHTS

_MOST_DIMENSIONS = 32
_KERAS_3_NAME = re.compile(r"(.+/)?vars/[^/]+")
_THROUGH_KERAS = (
    "Names are not translated. For a legacy .h5 file or a SavedModel, load it in Keras or "
    "TensorFlow and save it from there; otherwise use rename, or write safetensors."
)


def check_whole(contents: OutputCheckpoint, source: Catalog, destination: OutputPath) -> None:
    """Keras loads no model of which a layer's weights are left out."""
    if not (contents.keras or destination.suffix == KERAS_WEIGHTS):
        return
    taken = {entry.move.info.name for entry in contents.entries}
    names = filter(_KERAS_3_NAME.fullmatch, source.tensors)
    if left := [n for n in names if n not in taken and not n.startswith(TRAINING_STATE)]:
        cause = f"The selection leaves out {format_names(left)} of {source.name}"
        if destination.suffix == KERAS:
            raise CheckpointError(
                f"{cause}, so Keras could not load {destination.name}. Select the whole model, or "
                "write safetensors."
            )
        warnings.warn(
            f"{cause}, so Keras cannot fill the whole model from {destination.name}.", stacklevel=2
        )


def check(contents: OutputCheckpoint, dest: str, is_archive: bool) -> None:
    _h5py()
    foreign = [e.name for e in contents.entries if not _KERAS_3_NAME.fullmatch(e.name)]
    if is_archive and CONFIG not in contents.keras:
        advice = "Write a .weights.h5 file, and load that into your model."
        raise CheckpointError(
            f"{dest} needs a Keras config, and the source has none in Keras 3's form. "
            + (_THROUGH_KERAS if foreign else advice)
        )
    names = {entry.name for entry in contents.entries}
    paths = {"vars", *names}  # of every group and dataset
    for entry in contents.entries:
        _numpy_dtype(entry)
        if {"", "."} & set(entry.name.split("/")) or "\0" in entry.name or entry.name == "vars":
            cause = "its name is not a path that Keras's HDF5 allows"
        elif entry.name.count("/") > MOST_NESTING:
            cause = f"its name has over {MOST_NESTING} levels"
        elif clash := names & (groups := set(map(str, PurePosixPath(entry.name).parents[:-1]))):
            cause = f"{quote(min(clash))} would be both a tensor and a group"
        elif len(entry.shape) > _MOST_DIMENSIONS:
            cause = f"it has over {_MOST_DIMENSIONS} dimensions"
        else:
            paths |= groups
            continue
        raise CheckpointError(
            f"{quote(entry.name)} cannot be written to {dest}: {cause}. Rename it, or write "
            "safetensors."
        )
    members = sum(map(len, contents.keras.values())) if is_archive else 0
    if len(paths) > MOST_TENSORS or max(members, sum(map(len, paths))) > MOST_HEADER_BYTES:
        raise CheckpointError(
            f"{dest} could not be read: the limits are {MOST_TENSORS:,} groups and datasets, and "
            "100 MB each of names and of assets. Write a folder of safetensors."
        )
    if foreign:
        warnings.warn(
            f"Keras will not load {format_names(foreign, 3)} from {dest}, as Keras 3 looks for "
            f"names such as 'layers/dense/vars/0'. {_THROUGH_KERAS}",
            stacklevel=2,
        )


def write_weights(path: Path, contents: OutputCheckpoint) -> None:
    with (
        _DeferredErrorFile(path, "x+") as file,
        closing(stream_bytes(contents.entries, contents.options)) as tensors,
    ):
        with _h5py().File(file, "w") as root:
            root.create_group("vars")  # the model's own variables: Keras expects it, even empty
            for data, entry in zip(tensors, contents.entries, strict=True):
                array = np.frombuffer(data, _numpy_dtype(entry)).reshape(entry.shape)
                dataset = root.create_dataset(entry.name, data=array)
                if entry.dtype is torch.bfloat16:
                    dataset.attrs["dtype"] = "bfloat16"
                file.check()
        file.check()


def write_archive(path: Path, contents: OutputCheckpoint) -> None:
    weights = path.with_name(path.name + ".part")  # HDF5 seeks as it writes, and a zip cannot
    write_weights(weights, contents)
    with zipfile.ZipFile(path, "x") as archive:
        for name, content in {METADATA: b"{}", **contents.keras}.items():
            archive.writestr(name, content)
        archive.write(weights, HDF5_WEIGHTS)
    weights.unlink()


def _h5py() -> Any:
    return import_extra("h5py", "keras", "Writing Keras weights")


def _numpy_dtype(entry: OutputTensor) -> np.dtype[Any]:
    if entry.dtype is torch.bfloat16:
        return np.dtype("V2")
    try:
        return torch.empty(0, dtype=entry.dtype).numpy().dtype
    except TypeError:
        raise CheckpointError(
            f"{quote(entry.name)} is {dtype_name(entry.dtype)}, which Keras's files cannot hold. "
            "Cast it, or write safetensors."
        ) from None


class _DeferredErrorFile(io.FileIO):
    """Keeps an error for later. HDF5 cannot close a file whose writes fail, and crashes at exit."""

    _error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and self._error is None:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._error = error.with_traceback(None)
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._error = self._error or error
            return 0

    def check(self) -> None:
        if self._error is not None:
            raise self._error
