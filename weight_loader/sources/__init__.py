"""Turns a path, a hub id or a URL into files that can be read by range."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from ..errors import CheckpointError
from .folder import Folder, Location, read_bytes, viewed
from .local import LocalFile, LocalFolder, is_absent
from .remote import RemoteFile
from .transport import WEB_OPTIONS, Unavailable
from .urls import STORE_SCHEMES, Url, is_url, parse_url, shown

if TYPE_CHECKING:
    from .stores import StoreFolder
    from .web import WebFolder

__all__ = [
    "Folder",
    "LocalFile",
    "LocalFolder",
    "Location",
    "RemoteFile",
    "Source",
    "as_sources",
    "is_url",
    "open_url",
    "options_for",
    "read_bytes",
    "resolve",
    "resolve_all",
    "shown",
    "viewed",
]

Source = str | os.PathLike[str]

_HUB_ID = re.compile(
    r"(?:hf://(?:models/)?)?(?P<id>\w[\w.-]*(?:/\w[\w.-]*)?)"
    r"(?:@(?P<revision>refs/pr/\d+|[^/]+))?(?:/(?P<path>.*))?",
    re.ASCII,
)
_FILE_ENDING = re.compile(
    r"\.(safetensors|json|bin|pt|pth|ckpt|h5|keras|hdf5|npz|index|model|metadata|distcp)$"
)


def resolve(
    source: Source,
    revision: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    token: str | bool | None = None,
) -> Location:
    """A path that exists wins over a hub id. A Path is never taken for a hub id."""
    if not isinstance(source, str | os.PathLike):
        hint = "; pass its state_dict()" if hasattr(source, "state_dict") else ""
        raise TypeError(f"a source is a str or a Path, not {type(source).__name__}{hint}")
    text = os.fsdecode(source)
    if not text:
        raise ValueError("the source is empty; give a file, a folder, a hub id or a URL")
    if not (storage_options is None or isinstance(storage_options, Mapping)):
        raise TypeError(f"storage_options is a mapping, not {type(storage_options).__name__}")
    if isinstance(source, str) and (named := _on_the_hub(text)):
        from .hub import locate  # huggingface_hub is slow to import

        if named["revision"] and revision is not None:
            raise ValueError(f"{text} names a revision itself, so revision does not apply")
        revision = unquote(named["revision"]) if named["revision"] else revision
        return locate(named["id"], (named["path"] or "").strip("/"), revision, token)
    if revision is not None:
        kind = "a URL" if is_url(text) else "a path"
        raise ValueError(f"revision applies to a hub id, but {shown(text)} is {kind}")
    if is_url(text):
        return _resolve_url(parse_url(text), dict(storage_options or {}))
    path = os.path.expanduser(text)
    if os.path.isdir(path):
        return Location(LocalFolder(os.path.realpath(path)))
    folder, entry = os.path.split(path)
    # A TensorFlow prefix is no file itself; its index is.
    if not os.path.isdir(folder or os.curdir) or (is_absent(path) and is_absent(path + ".index")):
        named = _HUB_ID.fullmatch(text)
        hint = (
            f" For a revision on the hub, write hf://{text}" if named and named["revision"] else ""
        )
        raise CheckpointError(f"{text} does not exist. Check the path.{hint}")
    # The entry itself may be a link: in the hub's cache, its neighbours are beside the link.
    return Location(LocalFolder(os.path.realpath(folder)), entry)


def resolve_all(
    source: Source,
    overlays: Source | Iterable[Source] | None,
    revision: str | None,
    storage_options: Mapping[str, Any] | None,
    token: str | bool | None = None,
) -> list[Location]:
    """A source and then its overlays. `revision` is the source's alone."""
    sources = [source, *as_sources(overlays)]
    return [
        resolve(one, None if at else revision, options_for([one], sources, storage_options), token)
        for at, one in enumerate(sources)
    ]


def as_sources(given: Source | Iterable[Source] | None) -> list[Source]:
    return [given] if isinstance(given, str | os.PathLike) else list(given or ())


def options_for(
    takers: Sequence[Source], others: Sequence[Source], storage_options: Mapping[str, Any] | None
) -> Mapping[str, Any] | None:
    """One mapping serves all the places of a call. HTTP would refuse the keys of a store."""
    if not isinstance(storage_options, Mapping) or any(map(_is_in_a_store, takers)):
        return storage_options
    if not any(map(_is_in_a_store, others)):
        return storage_options
    return {key: value for key, value in storage_options.items() if key in WEB_OPTIONS}


def _is_in_a_store(source: Source) -> bool:
    return isinstance(source, str | os.PathLike) and shown(source).split(":/")[0] in STORE_SCHEMES


def _on_the_hub(text: str) -> re.Match[str] | None:
    named = _HUB_ID.fullmatch(text)
    if not named or text.startswith("hf://"):
        return named
    if named["path"] is None:  # a TensorFlow prefix is no path itself; its index is
        is_path = os.path.lexists(text) or os.path.lexists(f"{text}.index")
    else:
        is_path = not named["path"] or os.path.lexists(text.partition("/")[0])
    return None if is_path or named["revision"] or _FILE_ENDING.search(named["id"]) else named


def open_url(url: str, most: int | None = None) -> RemoteFile:
    """One object. Where its server gives no size, no more than `most` bytes are counted."""
    parsed = parse_url(url)
    folder, entry = parsed.split()
    return _remote_folder(folder, {}, {entry: parsed}).file(entry, most)


def _remote_folder(
    url: Url, options: Mapping[str, Any], given: Mapping[str, Url]
) -> "WebFolder | StoreFolder":
    # They are slow to import, and obstore is optional.
    if url.is_web:
        from .web import WebFolder

        return WebFolder(url, options, given)
    from .stores import StoreFolder

    return StoreFolder(url, options)


def _resolve_url(url: Url, options: Mapping[str, Any]) -> Location:
    """With no ending to go by, it is a folder if files are found in it, and otherwise a file."""
    parent, entry = url.split()
    if not _FILE_ENDING.search(entry):
        folder = _remote_folder(url, options, {})
        try:
            if folder.names():
                return Location(folder)
        except Unavailable as error:
            if not (entry and error.status in (401, 403)):  # a reader may have no right to list
                raise
        if not entry and url.is_web:
            raise CheckpointError(
                f"{url} has no file with a standard name, such as model.safetensors, or access to "
                "it is denied. HTTP cannot list a folder: give the URL of the index or the file."
            )
        if not entry:
            return Location(folder)
    return Location(_remote_folder(parent, options, {entry: url}), entry)
