"""Turns a path or a hub id into files that can be read by range."""

import os
import re
from collections.abc import Mapping
from typing import Any

from ..errors import CheckpointError
from .folder import Folder, Location, read_bytes, viewed
from .local import LocalFile, LocalFolder

__all__ = [
    "Folder",
    "LocalFile",
    "LocalFolder",
    "Location",
    "Source",
    "read_bytes",
    "resolve",
    "viewed",
]

Source = str | os.PathLike[str]

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FILE_ENDING = re.compile(r"\.(safetensors|json|bin|pt|pth|ckpt|h5|keras|index|model)$")


def resolve(
    source: Source, revision: str | None = None, storage_options: Mapping[str, Any] | None = None
) -> Location:
    """A path that exists wins over a hub id. A Path is never taken for a hub id."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"a source is a str or a Path, not {type(source).__name__}")
    text = os.fsdecode(source)
    if not text:
        raise ValueError("the source is empty; give a file, a folder or a hub id")
    if isinstance(source, str) and _is_hub_id(text):
        from .hub import open_repository  # huggingface_hub is slow to import

        return Location(open_repository(text, revision))
    if revision is not None:
        raise ValueError(f"revision applies to a hub id, but {text} is a path")
    path = os.path.expanduser(text)
    if os.path.isdir(path):
        return Location(LocalFolder(os.path.realpath(path)))
    folder, entry = os.path.split(path)
    if not os.path.isdir(folder or os.curdir):
        raise CheckpointError(f"{text} does not exist. Check the path.")
    # The entry itself may be a link: in the hub's cache, its neighbours are beside the link.
    return Location(LocalFolder(os.path.realpath(folder)), entry)


def _is_hub_id(text: str) -> bool:
    return bool(_HUB_ID.fullmatch(text)) and not (
        os.path.lexists(text) or _FILE_ENDING.search(text)
    )
