"""What may be replaced whole: never an input, and never a folder that is more than a checkpoint."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ..errors import CheckpointError, format_names
from ..formats.discovery import INDEX_SUFFIX
from ..formats.keras import ASSETS
from ..formats.side_files import TRAINING_STATE
from ..formats.tensorflow import STATE_FILE
from ..lora.files import ADAPTER_CONFIG
from ..sources import LocalFolder
from .in_place import is_temporary
from .layout import ADAPTER
from .sentence_transformers import module_classes

_MOST_LINKS = 40
_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pth?|ckpt|keras|h5|hdf5|index|pb|data-\d+-of-\d+)", re.IGNORECASE
)
_FOREIGN_WEIGHTS = re.compile(r".*\.(gguf|onnx|msgpack|npz|tflite|sft)", re.IGNORECASE)
_SIDECARS = re.compile(r"\.?[^.]*|.*\.(json|txt|md|model|jinja|tiktoken|spm|py|ya?ml|meta)")
# What tells the files of one model apart: a shard's number, or TensorFlow's endings.
_PART = re.compile(
    r"\.(index|data-\d+-of-\d+)$|\d+(?=-of-\d)|_\d{5}(?=\.weights\.h5$)|(?<=^consolidated\.)\d+"
    r"|^(saved_model|fingerprint|keras_metadata)(?=\.pb$)"
)
_SUBFOLDERS = (ASSETS, "variables", ".cache")
_NO_ASSET = (".safetensors", ".gguf", ".pt", ".pth", ".ckpt")


class Inputs:
    """The local files and folders that a write reads from."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._paths = [path for path in dict.fromkeys(paths) if os.path.isabs(path)]

    def under(self, place: Path) -> str | None:
        """An input that would be lost with `place`."""
        try:
            status = place.lstat()
        except OSError:
            return None
        return self._needs.get((status.st_dev, status.st_ino))

    @cached_property
    def _needs(self) -> dict[tuple[int, int], str]:
        """By inode, since one place has many spellings."""
        needs: dict[tuple[int, int], str] = {}
        for path in self._paths:
            for step in _way_to(Path(path)):
                with suppress(OSError):
                    status = step.lstat()
                    needs.setdefault((status.st_dev, status.st_ino), path)
        return needs


def _way_to(path: Path) -> Iterator[Path]:
    """A path, each link that it leads through, and the folders that hold any of them."""
    for _ in range(_MOST_LINKS):
        real = Path(os.path.realpath(path.parent), path.name)
        yield from (real, *real.parents, *path.parents)
        if not os.path.islink(real):
            return
        path = real.parent / os.readlink(real)


def check_spared(place: Path, inputs: Inputs) -> None:
    if lost := inputs.under(place) or inputs.under(Path(os.path.realpath(place))):
        relation = "is" if os.path.realpath(lost) == os.path.realpath(place) else "holds"
        raise CheckpointError(
            f"{place} {relation} the input {lost}, which is never overwritten. Write to another "
            "place."
        )


def check_kind(place: Path, is_folder: bool) -> None:
    if not (place.is_dir() if is_folder else place.is_file() or place.is_symlink()):
        raise CheckpointError(
            f"{place} already exists, and is not a {'folder' if is_folder else 'regular file'} as "
            "the output would be. Remove it, or write to another place."
        )


def check_replaceable(place: Path, is_folder: bool, overwrite: bool, is_adapter: bool) -> None:
    """An empty folder needs no `overwrite`, as nothing is lost with it."""
    check_kind(place, is_folder)
    names = sorted(n for n in os.listdir(place) if not is_temporary(n)) if is_folder else []
    if is_folder and (cause := _in_use(place) or _more_than_a_checkpoint(place, names, is_adapter)):
        raise CheckpointError(
            f"{place} already exists, and not even --force (overwrite=True) replaces it, as "
            f"{cause}. Write to a new folder, such as {place / 'model'}."
        )
    if not overwrite and (names or not is_folder):
        # The weights last: a long run of shards must not hide the files that nobody expects to go.
        names.sort(key=lambda name: _is_weights_or_index(name) or name == STATE_FILE)
        loss = f" That removes {format_names(names, 20)}." if names else ""
        raise CheckpointError(
            f"{place} already exists. To replace it, pass --force (overwrite=True).{loss}"
        )


def _is_weights_or_index(name: str) -> bool:
    return bool(_WEIGHTS.fullmatch(name.removesuffix(INDEX_SUFFIX)))


def _in_use(folder: Path) -> str | None:
    if os.path.ismount(folder):
        return "it is a mount point"
    for kind, path in (("home", os.path.expanduser("~")), ("current", os.curdir)):
        if Path(os.path.realpath(path)).is_relative_to(folder):
            return f"the {kind} directory would go with it"
    return None


def _more_than_a_checkpoint(folder: Path, names: list[str], is_adapter: bool) -> str | None:
    """Why an adapter, or else a model, must not take the folder's place."""
    subfolders = {name for name in names if (folder / name).is_dir()}
    files = [name for name in names if name not in subfolders]
    weights = list(filter(_WEIGHTS.fullmatch, files))
    others = [name for name in files if not (_WEIGHTS.fullmatch(name) or _SIDECARS.fullmatch(name))]
    if names and not any(map(_is_weights_or_index, files)):
        return f"it holds no checkpoint, but {format_names(names)}"
    with suppress(CheckpointError):
        subfolders.difference_update(module_classes(LocalFolder(str(folder))))
    if inner := sorted(subfolders.difference(_SUBFOLDERS)):
        return f"it holds other folders, {format_names(inner)}"
    if len(others) > len(files) - len(others):
        return f"most of it is no part of a checkpoint: {format_names(others)}"
    if state := list(filter(TRAINING_STATE.fullmatch, files)):
        return f"it holds training state, {format_names(state)}"
    parts = [*weights, *filter(_FOREIGN_WEIGHTS.fullmatch, files)]
    if len(models := {_PART.sub("#", n): n for n in parts if not n.startswith("._")}.values()) > 1:
        return f"it holds several models, {format_names(models)}"
    has_adapter = any(name.startswith((ADAPTER, ADAPTER_CONFIG)) for name in files)
    if weights and has_adapter != is_adapter:
        kinds = ("an adapter", "a model") if has_adapter else ("a model", "an adapter")
        return f"it holds {kinds[0]}, and what is written is {kinds[1]}"
    assets = LocalFolder(str(folder)).names_under(ASSETS)
    if hidden := [name for name in assets if name.endswith(_NO_ASSET)]:
        return f"it holds several models, among them {format_names(hidden)}"
    return None
