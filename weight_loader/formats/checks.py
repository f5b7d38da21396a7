"""What every format does with a file before it trusts it."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..box import Shape
from ..catalog import File
from ..errors import CheckpointError, WeightLoaderError, format_bytes, quote
from ..sources import read_bytes

MOST_HEADER_BYTES = 100_000_000
MOST_TENSORS = 1_000_000
MOST_NESTING = 100
MOST_DIMENSIONS = 64
_MOST_ELEMENTS = 2**56
_SNIFF_BYTES = 64
_FREE_INFLATION, _MOST_INFLATION = 64_000_000, 100


def corrupt(file: File, cause: str) -> CheckpointError:
    return CheckpointError(f"{file.name} is corrupt: {cause}. Fetch or write it again.")


def over_limit(file: File, what: str, limit: str) -> CheckpointError:
    return CheckpointError(
        f"{file.name} is refused: {what} is over the limit of {limit}. Unless it is corrupt, save "
        "it again in smaller or simpler parts."
    )


def cut_short(file: File, described: int) -> CheckpointError:
    sizes = format_bytes(file.size), format_bytes(described)
    if sizes[0] == sizes[1]:
        sizes = f"{file.size:,} bytes", f"{described:,} bytes"
    return CheckpointError(
        f"{file.name} is {sizes[0]} but its header describes {sizes[1]}. The download was cut "
        "short; fetch it again."
    )


@contextmanager
def parsing(file: File, cause: str) -> Iterator[None]:
    """Around a library's parser, whose errors on a corrupt file are of any type at all."""
    try:
        yield
    except WeightLoaderError:
        raise
    except Exception as error:
        raise corrupt(file, f"{cause} ({quote(str(error) or type(error).__name__)})") from None


def check_inflation(file: File, nbytes: int, what: str) -> None:
    """Refuses a small file that stands for a great deal of data."""
    if nbytes > _FREE_INFLATION + _MOST_INFLATION * file.size:
        raise CheckpointError(
            f"{file.name} is {format_bytes(file.size)}, but {what} would inflate to "
            f"{format_bytes(nbytes)}, over the limit of 64 MB plus {_MOST_INFLATION} times the "
            "file's size. If you trust it, save it again, uncompressed and contiguous."
        )


def are_sizes(values: object) -> bool:
    """Whether a value from a file is fit to be a shape or strides."""
    if type(values) is not tuple or len(values) > MOST_DIMENSIONS:
        return False
    for value in values:  # noqa: SIM110 - all() is slower, and this runs five times for a tensor
        if type(value) is not int or not 0 <= value < 2**63:
            return False
    return True


def check_shape(file: File, name: str, shape: Shape) -> None:
    if len(shape) > MOST_DIMENSIONS:
        raise over_limit(file, quote(name), f"{MOST_DIMENSIONS} dimensions")
    # Zeros are left out: torch cannot build even an empty tensor whose strides overflow.
    if not are_sizes(shape) or math.prod(filter(None, shape)) > _MOST_ELEMENTS:
        raise corrupt(file, f"the shape of {quote(name)} is negative or impossibly large")


def read_start(file: File) -> bytes:
    """The first bytes of a file, unless they show what a failed download leaves behind."""
    start = bytes(read_bytes(file, 0, min(file.size, _SNIFF_BYTES)))
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        raise CheckpointError(f"{file.name} is empty. The download was cut short; fetch it again.")
    if text.startswith(b"version https://git-lfs"):
        raise CheckpointError(
            f"{file.name} is a Git LFS pointer, not the file that it stands for. Run `git lfs "
            "pull` in its repository."
        )
    if text.startswith((b"<!doctype", b"<html", b"<?xml", b"<head", b"<body", b"<!--")):
        raise CheckpointError(
            f"{file.name} is an HTML or XML page: the download saved an error or login page in its "
            "place. Check the URL and your access, then fetch it again."
        )
    if start.startswith(b"GGUF"):
        raise CheckpointError(
            f"{file.name} is a GGUF file, which is not read. Use the model's safetensors or "
            "PyTorch files, or read this one with the gguf package."
        )
    return start


def read_text(file: File) -> str:
    """UTF-8, -16 or -32, with or without a BOM."""
    try:
        data = read_bytes(file, 0, file.size)
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise _not_text(file, error) from None


def _not_text(file: File, error: UnicodeDecodeError) -> CheckpointError:
    return CheckpointError(
        f"{file.name} is not Unicode text (at byte {error.start}). Save it as UTF-8."
    )


def read_json_bytes(file: File) -> bytearray:
    if not file.size:
        raise CheckpointError(f"{file.name} is empty. Write it, or fetch it again.")
    read_start(file)
    if file.size > MOST_HEADER_BYTES:
        raise over_limit(file, f"its JSON, at {format_bytes(file.size)},", "100 MB")
    return read_bytes(file, 0, file.size)


def read_json(file: File, data: bytearray | None = None) -> dict[str, Any]:
    """A JSON object, from the file's `data` if that was read. A repeated key is an error."""
    data = data or read_json_bytes(file)
    try:
        value = _parse_json(data)
    except UnicodeDecodeError as error:
        raise _not_text(file, error) from None
    except RecursionError:
        raise corrupt(file, "its JSON is nested too deeply") from None
    except ValueError as error:
        hint = " In a path, write / for each \\." if "escape" in str(error) else ""
        raise CheckpointError(
            f"{file.name} is not valid JSON: {error}.{hint} Correct it, or fetch it again."
        ) from None
    if not isinstance(value, dict):
        raise corrupt(file, "it should hold a JSON object")
    return value


def _parse_json(data: bytearray) -> Any:
    sizes = []

    def counted(members: dict[str, Any]) -> dict[str, Any]:
        sizes.append(len(members))
        return members

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members = dict(pairs)
        if len(members) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise ValueError(f"it has a duplicate entry for {quote(key)}")
        return members

    # Looking at every pair is slow on a large index. With a member for each colon, none repeats.
    value = json.loads(data, object_hook=counted)
    return value if sum(sizes) == data.count(b":") else json.loads(data, object_pairs_hook=unique)
