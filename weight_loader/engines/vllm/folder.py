"""The operator's folder of adapters. A request picks from its listing, and never gives a path."""

import os
from pathlib import Path

from .settings import Mix, adapters_folder

_SUFFIX = ".safetensors"


def list_adapters(folder: str) -> dict[str, str]:
    """Each adapter's name and path. A link that leads out of the folder is not an adapter."""
    root, found = Path(folder).resolve(), {}
    # In reverse, so that the folder "a" wins over the file "a.safetensors".
    for entry in sorted(root.iterdir(), reverse=True):
        path = Path(os.path.realpath(entry))
        if entry.name.startswith(".") or root not in path.parents:
            continue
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
