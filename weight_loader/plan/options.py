"""The caller's options, checked once and turned into the one value that the layers below take."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypedDict, get_args

import torch

from ..catalog import TensorInfo
from ..devices import HOST, host, resolve_device
from ..devices.ranks import Ranks
from ..dtypes import dtype_name, parse_dtype, takes_cast
from ..encoding import TARGETS
from ..errors import DeviceError

Io = Literal["auto", "direct", "buffered", "mmap"]
Quantize = Literal["fp8", "fp8-block"]
Prefix = str | Iterable[str] | None
Slices = tuple[slice, ...] | None

_DEFAULT_STAGING_BYTES = 256 << 20
_COLD_THREADS = 16  # reads in flight that keep an NVMe drive's queue full
_MOST_THREADS = 96  # each holds two descriptors, and `ulimit -n` can be 256
_SMALLEST_READ, _LARGEST_READ = 16 << 10, 4 << 20


class LoadOptions(TypedDict, total=False):
    """The keyword arguments that every kind of load takes."""

    names: str | Iterable[str] | Callable[[TensorInfo], bool] | None
    rename: Mapping[str, str | None] | Callable[[str], str | None] | None
    device: str | int | torch.device | None
    dtype: torch.dtype | str | Callable[[TensorInfo], torch.dtype | str | None] | None
    dequantize: bool
    quantize: Quantize | None
    lora: Any
    slices: Mapping[str, Slices] | Callable[[TensorInfo], Slices] | None
    group: Any
    io: Io
    threads: int | None
    staging_bytes: int | None
    progress: bool | Callable[[int, int], object] | None


@dataclass
class Tally:
    """How many bytes a load took by each path."""

    direct: int = 0
    buffered: int = 0
    remote: int = 0
    mapped: int = 0

    def paths(self) -> dict[str, int]:
        return {path: count for path, count in vars(self).items() if count}

    def __str__(self) -> str:
        paths = self.paths()
        if len(paths) < 2:
            return next(iter(paths), "none")
        total = sum(paths.values())
        return ", ".join(f"{count / total:.0%} {path}" for path, count in paths.items())


@dataclass(frozen=True)
class Options:
    prefixes: tuple[str, ...] | None
    names: tuple[str, ...] | Callable[[TensorInfo], bool] | None
    rename: Callable[[str], str | None] | None
    device: torch.device | None
    dtype: torch.dtype | Callable[[TensorInfo], object] | None
    dequantize: bool
    quantize: Quantize | None
    lora: Any
    slices: Mapping[str, Slices] | Callable[[TensorInfo], Slices] | None
    group: Ranks | None
    io: Io
    threads: int
    staging_bytes: int
    progress: bool | Callable[[int, int], object]
    tally: Tally = field(default_factory=Tally)  # filled in as the load ends

    @property
    def read_bytes(self) -> int:
        """The longest read. Together, the threads' buffers take a quarter of the staging."""
        share = max(1, self.staging_bytes // 4 // max(4, self.threads))
        return min(_LARGEST_READ, max(_SMALLEST_READ, 1 << (share.bit_length() - 1)))

    @property
    def strip_bytes(self) -> int:
        """How much is recoded at once. Each strip costs Python's time, so fewer threads work
        where the staging is small, and not on smaller strips."""
        return max(self.read_bytes, min(_LARGEST_READ, self.staging_bytes // 16))

    def alone(self) -> "Options":
        """For a load that this rank makes by itself, unseen."""
        return replace(self, group=None, progress=False)

    def dtype_for(self, info: TensorInfo, otherwise: torch.dtype) -> torch.dtype:
        if callable(self.dtype):
            chosen = self.dtype(info)
            return otherwise if chosen is None else parse_dtype(chosen)
        if self.dtype is not None and info.dtype is not None and takes_cast(info.name, info.dtype):
            return self.dtype
        return otherwise


def parse_options(prefix: Prefix = None, given: LoadOptions | None = None) -> Options:
    given = given or {}
    if unknown := sorted(given.keys() - LoadOptions.__annotations__.keys()):
        known = ", ".join(LoadOptions.__annotations__)
        raise TypeError(f"unknown option {unknown[0]!r}; the options are {known}")
    names, device, io = given.get("names"), given.get("device"), given.get("io", "auto")
    if io not in get_args(Io):
        raise ValueError(f"io must be one of {', '.join(get_args(Io))}, not {io!r}")
    dequantize, quantize = given.get("dequantize") or False, given.get("quantize")
    if not isinstance(dequantize, bool):
        raise TypeError(f"dequantize must be True or False, not {type(dequantize).__name__}")
    if quantize not in (None, *TARGETS):
        raise ValueError(f"quantize must be one of {', '.join(TARGETS)}, not {quantize!r}")
    slices, progress = given.get("slices"), given.get("progress")
    if not (slices is None or callable(slices) or isinstance(slices, Mapping)):
        raise TypeError(f"slices must be a mapping or a function, not {type(slices).__name__}")
    if not (progress is None or callable(progress) or isinstance(progress, bool)):
        raise TypeError(f"progress must be True or a function, not {type(progress).__name__}")
    staging_bytes = _count("staging_bytes", given.get("staging_bytes"), _DEFAULT_STAGING_BYTES)
    threads = _count("threads", given.get("threads"), max(_COLD_THREADS, host.cached_threads()))
    return Options(
        prefixes=None
        if prefix is None
        else tuple(p.rstrip("./") for p in _texts("prefix", prefix)),
        names=names if names is None or callable(names) else _texts("names", names),
        rename=_rename(given.get("rename")),
        device=None if device is None else resolve_device(device),
        dtype=_dtype(given.get("dtype")),
        dequantize=dequantize,
        quantize=quantize,
        lora=given.get("lora"),
        slices=slices,
        group=_ranks(given),
        io=io,
        threads=min(threads, _MOST_THREADS, max(1, staging_bytes // 4 // _SMALLEST_READ)),
        staging_bytes=staging_bytes,
        progress=progress if callable(progress) else bool(progress),
    )


@contextmanager
def load_options(prefix: Prefix, given: LoadOptions) -> Iterator[Options]:
    """Parses the options of a load. Under `group`, an error here makes the other ranks raise."""
    ranks = _ranks(given)
    try:
        options = parse_options(prefix, given)
        ranks = options.group
        yield options
    except BaseException as error:
        if ranks is not None:
            ranks.report(error)
        raise


def _ranks(given: LoadOptions) -> Ranks | None:
    group, device = given.get("group"), given.get("device")
    if group is None or (ranks := Ranks(group)).size == 1:
        return None
    with suppress(TypeError, ValueError, DeviceError):  # it is raised where the ranks hear of it
        ranks.aim_at(HOST if device is None else resolve_device(device))
    return ranks


def _texts(option: str, value: object) -> tuple[str, ...]:
    single = isinstance(value, str | bytes) or not isinstance(value, Iterable)
    texts: tuple[Any, ...] = (value,) if single else tuple(value)  # type: ignore[arg-type]
    for text in texts:
        if not isinstance(text, str):
            raise TypeError(f"{option} must be a str or several, not {type(text).__name__}")
    return texts


def _count(option: str, value: int | None, default: int) -> int:
    if value is None:
        return default
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{option} must be an int, not {type(value).__name__}")
    if value < 1:
        raise ValueError(f"{option} must be 1 or more, not {value}")
    return operator.index(value)


def _rename(rename: object) -> Callable[[str], str | None] | None:
    if isinstance(rename, Mapping):
        return lambda name: rename.get(name, name)
    if rename is None or callable(rename):
        return rename
    raise TypeError(f"rename must be a mapping or a function, not {type(rename).__name__}")


def _dtype(value: object) -> torch.dtype | Callable[[TensorInfo], object] | None:
    if value is None or (callable(value) and not isinstance(value, type)):
        return value
    dtype = parse_dtype(value)
    if not dtype.is_floating_point or dtype is torch.float4_e2m1fn_x2:
        raise ValueError(
            f"dtype casts floats to floats, so it cannot be {dtype_name(dtype)}; to convert "
            "certain tensors to anything else, pass a function"
        )
    return dtype
