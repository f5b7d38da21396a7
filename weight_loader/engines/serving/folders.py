"""The operator's folders. A request picks from a listing, and never gives a path."""

import os
from collections.abc import Iterator
from pathlib import Path

from ...sources import shown
from .protocol import Mix

ADAPTERS_VARIABLE = "WEIGHT_LOADER_ADAPTERS"
CHECKPOINTS_VARIABLE = "WEIGHT_LOADER_CHECKPOINTS"

_SUFFIX = ".safetensors"


def adapters_folder() -> str | None:
    return _folder(ADAPTERS_VARIABLE)


def checkpoints_folder() -> str | None:
    return _folder(CHECKPOINTS_VARIABLE)


def _folder(variable: str) -> str | None:
    folder = os.environ.get(variable)
    return os.path.realpath(os.path.expanduser(folder)) if folder else None


def _entries(folder: str) -> Iterator[tuple[Path, Path]]:
    """Each entry and where it leads, in reverse order. A link out of the folder is left out."""
    root = Path(folder).resolve()
    for entry in sorted(root.iterdir(), reverse=True):
        path = Path(os.path.realpath(entry))
        is_text = entry.name == entry.name.encode(errors="replace").decode()
        if is_text and not entry.name.startswith(".") and root in path.parents:
            yield entry, path


def list_checkpoints(folder: str) -> dict[str, str]:
    """Each checkpoint's name and path."""
    found = {entry.name: str(path) for entry, path in _entries(folder) if os.path.isdir(path)}
    return dict(sorted(found.items()))


def list_adapters(folder: str) -> dict[str, str]:
    """Each adapter's name and path. The folder "a" wins over the file "a.safetensors"."""
    found = {}
    for entry, path in _entries(folder):
        if os.path.isfile(path) and entry.suffix == _SUFFIX:
            found[entry.stem] = str(entry)
        elif os.path.isfile(path / "adapter_config.json") or any(path.glob(f"*{_SUFFIX}")):
            found[entry.name] = str(path)
    return dict(sorted(found.items()))


def named_as_in_folder(mix: Mix) -> Mix:
    """Gives the adapters that are in the folder the names that requests know them by."""
    folder = adapters_folder()
    listed = list_adapters(folder) if folder and os.path.isdir(folder) else {}
    names = {os.path.realpath(path): name for name, path in listed.items()}
    return [(names.get(os.path.realpath(path), name), path, value) for name, path, value in mix]


def checkpoint_name(source: str) -> str:
    """What replies call a checkpoint that was given by its path, hub id or URL."""
    folder, path = checkpoints_folder(), Path(os.path.realpath(source))
    return path.name if folder and path.parent == Path(folder) else shown(source)
