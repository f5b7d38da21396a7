"""The errors and warnings that users see, and the wording that their messages share."""

import difflib
import importlib
from collections.abc import Collection, Iterable
from itertools import islice
from types import ModuleType

# Of a tensor of shape [0], where a model or an adapter needs values.
LEFT_EMPTY = (
    "is empty, as DeepSpeed's ZeRO-3 leaves a parameter that was saved without being gathered. "
    "Save it again with stage3_gather_16bit_weights_on_model_save, or run zero_to_fp32.py"
)


class WeightLoaderError(Exception):
    """The base of every error that this package raises, other than for a wrong argument."""


class CheckpointError(WeightLoaderError):
    """A checkpoint is missing, corrupt or unsupported, or changed while it was read."""


class MismatchError(WeightLoaderError):
    """Names, shapes or dtypes do not fit."""


class AdapterError(WeightLoaderError):
    """An adapter is corrupt or unsupported, or does not fit the model."""


class DeviceError(WeightLoaderError):
    """There is no such device, or it has too little memory."""


class CastOverflowWarning(UserWarning):
    """A cast met a value that the new dtype has no room for."""


def error_class(name: str, *more: type[WeightLoaderError]) -> type[WeightLoaderError]:
    """The class of an error that another process has reported by name."""
    kinds = (*WeightLoaderError.__subclasses__(), *more)
    return next((kind for kind in kinds if kind.__name__ == name), WeightLoaderError)


def changed(file: str) -> CheckpointError:
    return CheckpointError(
        f"{file} changed after it was opened: it was truncated, rewritten, replaced or removed. "
        "Wait until it is whole, then open the checkpoint again."
    )


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} bytes"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def quote(name: str) -> str:
    """A name from a file, cut to a readable length and with control characters escaped."""
    return repr(name if len(name) <= 200 else name[:200] + "…")


def format_names(names: Collection[str], most: int = 8) -> str:
    shown = ", ".join(map(quote, islice(names, most)))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that gives the known names nearest to `name`."""
    # Comparing is slow, so a large model's names are sampled evenly.
    pool = [candidate[:200] for candidate in dict.fromkeys(known)]
    nearest = difflib.get_close_matches(name[:200], pool[:: len(pool) // 2000 + 1], 3, 0)
    return f"The nearest names are {format_names(nearest)}." if nearest else "It holds none at all."


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise WeightLoaderError(
            f"{purpose} needs {module}, which could not be imported ({error}). Install the extra "
            f"weight-loader[{extra}]: in a clone of the project, run pip install '.[{extra}]'."
        ) from error
