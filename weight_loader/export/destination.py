"""Where output goes: a file or a folder, here or in a store. It appears whole or not at all."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import CheckpointError, format_bytes
from ..sources import Source, is_url
from . import atomic, in_place, upload
from .guard import Inputs, check_kind, check_replaceable, check_spared
from .layout import ADAPTER, KERAS, KERAS_WEIGHTS, SAFETENSORS

_NOT_WRITTEN = (".bin", ".pt", ".pth", ".h5", ".hdf5", ".npz", ".gguf", ".onnx", ".json", ".index")


@dataclass
class Draft:
    """Takes files one by one. For a store, each is spooled on the local disk and then sent."""

    folder: Path
    only: str | None  # the name of the one file, where the output is not a folder
    store: upload.Destination | None = None
    sizes: dict[str, int] = field(default_factory=dict)

    @contextmanager
    def file(self, name: str) -> Iterator[Path]:
        """A path to write the file to."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path
        self.sizes[name] = path.stat().st_size
        if self.store is None:
            atomic.sync(path)
        else:
            self.store.upload(None if self.only else name, path)
            path.unlink()

    def write(self, name: str, pieces: Iterable[bytes]) -> None:
        with self.file(name) as path, path.open("xb") as file:
            file.writelines(pieces)


class OutputPath:
    """Its ending decides the format. Any other name is a folder.

    A local folder is replaced whole, unless `weights_only` asks for just the weights in it.
    """

    def __init__(
        self,
        dest: Source,
        overwrite: bool,
        storage_options: Mapping[str, Any] | None = None,
        weights_only: bool = False,
    ) -> None:
        if not isinstance(dest, str | os.PathLike):
            raise TypeError(f"a destination is a str or a Path, not {type(dest).__name__}")
        if not isinstance(overwrite, bool):
            raise TypeError(f"overwrite must be True or False, not {overwrite!r}")
        if not (text := os.fsdecode(dest)):
            raise ValueError("the destination is empty; give a folder, a file or a URL")
        if text.startswith("hf://"):
            raise ValueError(f"{text} is on the hub. Write to a folder, then run `hf upload`.")
        self._overwrite = overwrite
        self._store = upload.Destination(text, storage_options) if is_url(text) else None
        given = self._store.name if self._store else text
        endings = (SAFETENSORS, KERAS_WEIGHTS, KERAS)
        self.suffix = next(filter(given.lower().endswith, endings), None)
        if self.suffix is None and given.lower().endswith(_NOT_WRITTEN):
            raise ValueError(
                f"{given} names a format that is not written; give a folder, or a name that ends "
                f"in {', '.join(endings)}"
            )
        self.name = given if self._store else _absolute(text, self.suffix is None)
        self._in_place = weights_only and self.is_local and self.suffix is None
        self._inputs, self._stem = Inputs(), "model"

    @property
    def is_local(self) -> bool:
        return self._store is None

    def check(self, inputs: Inputs, stem: str) -> None:
        """Refuses early what `writing` would refuse at its end, and clears up after kills."""
        self._inputs, self._stem = inputs, stem
        if self._store is not None:
            self._store.check_new()
            return
        place = Path(self.name)
        with self._explained():
            atomic.sweep(place, lambda draft: inputs.under(draft) is not None)
            if not self._in_place:
                self._check_replaceable()
            elif os.path.lexists(place):
                check_kind(place, is_folder=True)
                in_place.sweep(place)
                if not in_place.check(place, stem, self._overwrite) and stem != ADAPTER:
                    in_place.warn_of_kept(place)

    @contextmanager
    def writing(self, nbytes: int) -> Iterator[Draft]:
        """`nbytes` is the least that the output will take."""
        only = self.suffix and self.name.rpartition("/")[2]
        with self._explained():
            if self._store is not None:
                yield from _uploading(self._store, only)
                return
            place = Path(self.name)
            # Inside the folder, which may be a mount point, or all that we can write to.
            beside = place / in_place.DRAFT if self._in_place and place.is_dir() else place
            _check_room(self.name, beside, nbytes)
            with atomic.drafting(beside) as draft:
                yield Draft(draft, only)
                if self._in_place:
                    in_place.commit(draft, place, self._stem, self._overwrite)
                else:
                    replace = self._check_replaceable() and self._overwrite
                    atomic.commit(draft, only, place, replace)

    def _check_replaceable(self) -> bool:
        """Whether there is something to replace."""
        place = Path(self.name)
        if exists := os.path.lexists(place):
            check_spared(place, self._inputs)
            check_replaceable(place, self.suffix is None, self._overwrite, self._stem == ADAPTER)
        return exists

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause, remedy = error.strerror or str(error), "Check the path and your permissions"
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                disk = f"the disk of {tempfile.gettempdir()}" if self._store else "its disk"
                remedy = f"Free some space on {disk}, or write to another"
            raise CheckpointError(f"{self.name} cannot be written: {cause}. {remedy}.") from None


def _absolute(text: str, is_folder: bool) -> str:
    """A link to a folder is followed. One to a file, as in the hub's cache, is itself replaced."""
    path = Path(os.path.expanduser(text))
    if is_folder:
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(path.parent), path.name)


def _uploading(store: upload.Destination, only: str | None) -> Iterator[Draft]:
    with tempfile.TemporaryDirectory(prefix="weight-loader-") as spool:
        output = Draft(Path(spool), only, store)
        try:
            yield output
        except BaseException:
            store.remove(None if only else name for name in reversed(output.sizes))
            raise


def _check_room(name: str, place: Path, nbytes: int) -> None:
    usage = shutil.disk_usage(next(filter(Path.exists, place.parents)))
    if usage.total and usage.free < nbytes:  # some network file systems report no size at all
        raise CheckpointError(
            f"{name} needs {format_bytes(nbytes)}, but its disk has {format_bytes(usage.free)} "
            "free. Free some space, or write to another disk."
        )
