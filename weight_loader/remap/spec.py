"""The file that gives `weight-loader warm-start` its arguments, and the lists that it names."""

import csv
import io
import json
import os
import re
import warnings
from typing import Any

from ..errors import CheckpointError, format_bytes, format_names, quote
from ..formats.checks import read_json, read_text
from ..sources import LocalFile

_KEYS = ("features", "tensors", "fill", "seed")
_AXIS = re.compile(r"\s*-?[0-9]{1,4}\s*")
_MOST_LIST_BYTES = 1_000_000_000
_NO_NAME = re.compile(r"^(# |// |```|sep=$)|[\0\n]")
_LINE_END = re.compile(r"\r*\n|\r")


def read_spec(path: str) -> tuple[dict[str, Any], list[str]]:
    """Keyword arguments for `warm_start`, and the files that they were read from."""
    file = LocalFile.given(os.path.expanduser(path))
    spec, paths = read_json(file), [file.name]

    def wrong(cause: str) -> ValueError:
        return ValueError(f"{file.name} is not a warm-start spec: {cause}.")

    if unknown := [key for key in spec if key not in _KEYS]:
        raise wrong(f"it has {format_names(unknown)}, and the keys are {format_names(_KEYS)}")
    parts: dict[str, Any] = {key: {} if spec.get(key) is None else spec[key] for key in _KEYS[:3]}
    for key, value in parts.items():
        if not isinstance(value, dict):
            raise wrong(f'"{key}" must be an object')

    features, tensors = {}, {}
    for group, given in parts["features"].items():
        if isinstance(given, dict) and given.keys() == {"old", "new"}:
            given = [given["old"], given["new"]]
        if not (isinstance(given, list) and len(given) == 2):
            raise wrong(f'the group {quote(group)} must be {{"old": [...], "new": [...]}}')
        features[group] = tuple(_side(os.path.dirname(file.name), side, paths) for side in given)
    for name, axes in parts["tensors"].items():
        if not (isinstance(axes, dict) and all(map(_AXIS.fullmatch, axes))):
            raise wrong(f'{quote(name)} must map axes to groups, as in {{"0": "group"}}')
        tensors[name] = {int(axis): group for axis, group in axes.items()}
    seed = {} if spec.get("seed") is None else {"seed": spec["seed"]}
    return {"features": features, "tensors": tensors, "fill": parts["fill"], **seed}, paths


def _side(folder: str, given: Any, paths: list[str]) -> Any:
    """Puts its names in place of each {"file": path}, and adds the path to `paths`."""

    def opened(part: Any) -> Any:
        if isinstance(part, dict) and part.keys() == {"file"} and isinstance(part["file"], str):
            path = os.path.join(folder, os.path.expanduser(part["file"]))
            path = path if os.path.exists(path) else path.replace("\\", "/")
            paths.append(os.path.abspath(path))
            return read_names(path)
        return part

    if isinstance(given, list):
        if 0 < len(texts := [part for part in given if isinstance(part, str)]) < len(given):
            text = json.dumps(texts[0], ensure_ascii=False)
            raise ValueError(
                f"A joined list has {text} beside lists or numbers of slots. For the names in a "
                f'file, write {{"file": {text}}}; for one name, [{text}].'
            )
        return list(map(opened, given))
    return opened({"file": given} if isinstance(given, str) else given)


def read_names(path: str) -> list[Any]:
    """A JSON list, or text with one name on each line."""
    file = LocalFile.given(path)
    if file.size > _MOST_LIST_BYTES:
        raise ValueError(f"{file.name} is {format_bytes(file.size)}, too large for a list of names")
    text = read_text(file).replace("\ufeff", "").rstrip("\x1a")
    if path.lower().endswith(".json"):
        try:
            names = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{file.name} is not valid JSON: {error}.") from None
        if not isinstance(names, list):
            raise ValueError(f"{file.name} must hold a JSON list of names.")
        return names
    return _lines(file.name, text)


def _lines(name: str, text: str) -> list[str]:
    """Positions count, so a line that was wrongly taken for a name would shift all the rest."""
    rows = _csv_rows(name, text) if name.lower().endswith(".csv") else None
    names: list[str] = []
    gaps = set()
    for row in rows or (line.split("\t") for line in _LINE_END.split(text)):
        names += (cells := list(filter(None, map(str.strip, row))))
        if not cells:
            gaps.add(len(names))
        if len(cells) > 1:
            raise ValueError(
                f"{name} has several columns, as in {format_names(cells)}. Keep one name on each "
                "line."
            )
    if odd := next(filter(_NO_NAME.search, names), None):
        raise ValueError(
            f"{name} has the line {quote(odd)}, which may be a comment and not a name. Remove it, "
            "or give the names as a JSON list."
        )
    if not names:
        raise ValueError(f"{name} has no names. If that is meant, write [] in the spec instead.")
    if gaps - {0, len(names)} == {1} and len(names) > 2:
        warnings.warn(
            f"{name} starts with {quote(names[0])}, set apart like a title. It is taken for a "
            "name; remove it if it is not one.",
            stacklevel=2,
        )
    return names


def _csv_rows(name: str, text: str) -> list[list[str]]:
    first = _LINE_END.split(text.lstrip(), maxsplit=1)[0]
    bare = re.sub(r'"[^"]*"', "", first)
    delimiter = next((mark for mark in ",;\t" if mark in bare), ",")
    try:
        return list(csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, strict=True))
    except csv.Error as error:
        raise ValueError(f"{name} is not valid CSV: {error}.") from None
