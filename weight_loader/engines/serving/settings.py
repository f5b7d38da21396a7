"""What the operator asks for: `--model-loader-extra-config`, or a call from Python."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any, cast

from ...errors import format_names
from ...export import save
from ...formats import Layer
from ...live.pristine import Keep, check_keep
from ...lora.files import parse_strength
from ...plan.options import LoadOptions, parse_options
from ...sources import is_url, shown
from .folders import adapters_folder, checkpoints_folder
from .protocol import IN_MEMORY, Mix, NewCheckpoint

NAME = "weight_loader"  # of the load format, and of every entry point
METHOD = "weight_loader_call"  # the one that the plugin adds to every worker

_READING = ("io", "threads", "staging_bytes")
_KEYS = (*_READING, "lora", "keep", "source")


@dataclass(frozen=True, repr=False)
class Settings:
    reading: LoadOptions
    lora: Mix
    keep: Keep
    source: str | None
    expects_swaps: bool


def parse_settings(extra: object) -> Settings:
    if not isinstance(extra, Mapping):
        raise TypeError(f"the extra config must be a JSON object, not {type(extra).__name__}")
    if unknown := [str(key) for key in extra if key not in _KEYS]:
        raise ValueError(
            f"the extra config of {NAME} has no key {format_names(unknown)}; its keys are "
            + ", ".join(_KEYS)
        )
    reading = cast(LoadOptions, {key: extra[key] for key in _READING if key in extra})
    parse_options(None, reading)
    keep, source = extra.get("keep", "auto"), extra.get("source")
    check_keep(keep)
    if not (source is None or isinstance(source, str)):
        raise TypeError(f"source must be a str, not {type(source).__name__}")
    expects_swaps = "keep" in extra or bool(adapters_folder() or checkpoints_folder())
    return Settings(reading, parse_mix(extra.get("lora")), keep, source, expects_swaps)


def parse_mix(adapters: object) -> Mix:
    given: Mapping[Any, object]
    if adapters is None:
        given = {}
    else:
        given = adapters if isinstance(adapters, Mapping) else {_text(adapters): 1.0}
    mix = []
    for source, value in given.items():
        name = shown(_text(source))
        if strength := parse_strength(name, value):
            mix.append((name, for_workers(source), strength))
    return mix


@contextmanager
def new_checkpoint(source: Layer) -> Iterator[NewCheckpoint]:
    if isinstance(source, Mapping):  # the workers may be other processes
        with TemporaryDirectory(prefix="weight_loader-") as folder:
            save(source, file := os.path.join(folder, "tensors.safetensors"))
            yield NewCheckpoint(IN_MEMORY, file, is_temporary=True)
    else:
        yield NewCheckpoint(shown(os.fsdecode(source)), for_workers(source))


def for_workers(source: str | os.PathLike[str]) -> str:
    """A worker may have another working directory."""
    text = os.fsdecode(source)
    is_path = not is_url(text) and (os.path.lexists(text) or not isinstance(source, str))
    return os.path.abspath(os.path.expanduser(text)) if is_path else text


def _text(source: object) -> str:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            "give an adapter's path, hub id or URL, or a mapping from those to strengths, not "
            f"{type(source).__name__}"
        )
    return os.fsdecode(source)
