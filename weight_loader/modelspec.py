"""ModelSpec metadata: what a safetensors file says of the model that it holds.

Pass the result to `save` or `convert` as `metadata=`; they add the hash of the data. To read
metadata back from any file, use `weight_loader.open(path).metadata`.
"""

import re
from collections.abc import Iterable, Sequence
from datetime import datetime, timezone
from numbers import Integral, Real
from typing import Any

__all__ = ["build_metadata", "hunyuan_video_lora"]

_PREFIX = "modelspec."
_HASH_KEY = _PREFIX + "hash_sha256"
_MERGED_KEY = _PREFIX + "merged_from"
_REQUIRED = ("architecture", "implementation", "title")
_VERSION = "1.0.0"
_PAIR = re.compile(r"\s*(\d+)\s*(?:[,xX\u00d7]\s*(\d+)\s*)?", re.ASCII)


def build_metadata(
    *,
    architecture: str | None = None,
    implementation: str | None = None,
    title: str | None = None,
    author: str | None = None,
    description: str | None = None,
    license: str | None = None,
    tags: str | Iterable[str] | None = None,
    merged_from: str | Iterable[str] | None = None,
    resolution: int | str | Sequence[int] | None = None,
    timestep_range: int | str | Sequence[int] | None = None,
    date: datetime | str | float | None = None,
    data_format: str | None = None,
) -> dict[str, str]:
    """The `modelspec.` keys for what is given, and the version of the specification.

    `date` is a datetime, ISO 8601 text or a Unix time. One with no zone is taken for local time.
    """
    fields = {
        "sai_model_spec": _VERSION,
        "architecture": architecture,
        "implementation": implementation,
        "title": title,
        "author": author,
        "description": description,
        "license": license,
        "tags": _joined("tags", tags, ","),
        "merged_from": _joined("merged_from", merged_from, ", "),
        "resolution": None if resolution is None else _resolution(resolution),
        "timestep_range": None if timestep_range is None else _timesteps(timestep_range),
        "date": None if date is None else _moment(date).isoformat(timespec="seconds"),
        "data_format": data_format,
    }
    for key, value in fields.items():
        if not isinstance(value, str | None):
            raise TypeError(f"{key} must be a str, not {type(value).__name__}")
    return {_PREFIX + key: value for key, value in fields.items() if value}


def hunyuan_video_lora(**fields: Any) -> dict[str, str]:
    """The metadata of a HunyuanVideo LoRA. It takes the arguments of `build_metadata`."""
    given = {key: value for key, value in fields.items() if value is not None}
    date = _moment(given.pop("date", datetime.now(timezone.utc)))
    preset: dict[str, Any] = {
        "architecture": "hunyuan-video/lora",
        "implementation": "https://github.com/Tencent/HunyuanVideo",
        "resolution": (1280, 720),
        "title": f"LoRA@{int(date.timestamp())}",
        "date": date,
    }
    return build_metadata(**preset | given)


def _joined(key: str, value: str | Iterable[str] | None, separator: str) -> str | None:
    if value is None or isinstance(value, str):
        return value
    texts = list(value) if isinstance(value, Iterable) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise TypeError(f"{key} must be a str or several, not {value!r}")
    return separator.join(texts)


def _pair(key: str, value: Any, example: str) -> tuple[int, int]:
    """One number stands for both."""
    if isinstance(value, str):
        found = _PAIR.fullmatch(value)
        numbers: list[Any] = [int(text) for text in found.groups() if text] if found else []
    else:
        numbers = list(value) if isinstance(value, Iterable) else [value]
    problem = f"{key} must be one or two whole numbers, such as {example}, not {value!r}"
    if not all(isinstance(n, Integral) and not isinstance(n, bool) for n in numbers):
        raise TypeError(problem)
    if len(numbers) not in (1, 2):
        raise ValueError(problem)
    return int(numbers[0]), int(numbers[-1])


def _resolution(value: object) -> str:
    width, height = _pair("resolution", value, "1280x720")
    if min(width, height) < 1:
        raise ValueError(f"resolution must be above zero, not {value!r}")
    return f"{width}x{height}"


def _timesteps(value: object) -> str:
    least, most = _pair("timestep_range", value, "0,1000")
    if not 0 <= least <= most:
        raise ValueError(f"timestep_range must rise from zero or more, not {value!r}")
    return f"{least},{most}"


def _moment(date: object) -> datetime:
    try:
        if isinstance(date, str):
            date = datetime.fromisoformat(re.sub("[zZ]$", "+00:00", date.strip()))
        elif isinstance(date, Real) and not isinstance(date, bool):
            date = datetime.fromtimestamp(float(date), timezone.utc)
    except (ValueError, OverflowError, OSError):
        raise ValueError(
            f"date must be ISO 8601, such as 2025-01-31T12:00:00+01:00, not {date!r}"
        ) from None
    if not isinstance(date, datetime):
        raise TypeError(f"date must be a datetime, a str or a number, not {type(date).__name__}")
    return date.astimezone() if date.utcoffset() is None else date
