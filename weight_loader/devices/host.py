"""What this machine offers a process: cores, memory, huge pages and direct I/O."""

import mmap
import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from ..errors import DeviceError, format_bytes

PROC, SYS = "/proc", "/sys"

# The limit, the use, and the counters of use that the kernel can take back, for each version.
_CGROUP_V2 = ("", "memory.max", "memory.current", "")
_CGROUP_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_NO_LIMIT = 1 << 60
_MOST_CACHED_THREADS = 32  # past this, memory is the limit


def _text(path: str) -> str:
    try:
        descriptor = os.open(path, os.O_RDONLY)  # every load reads these, so spare the layers
        try:
            return os.fsdecode(os.read(descriptor, 1 << 16))
        finally:
            os.close(descriptor)
    except OSError:
        return ""


def _number(text: str, key: str) -> int | None:
    found = re.search(rf"^{key}:?\s+(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else None


def usable_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def cached_threads() -> int:
    """How many threads are worth having for work that is bound by the CPU."""
    return min(len(usable_cpus()), _MOST_CACHED_THREADS)


def available_memory() -> int | None:
    """Bytes that this process can still take, within its cgroups' limits; None if unknown."""
    kibibytes = _number(_text(f"{PROC}/meminfo"), "MemAvailable")
    system = [] if kibibytes is None else [kibibytes * 1024]
    return min([*system, *_cgroup_headroom()], default=None)


@cache
def _cgroups(system: str, membership: str) -> list[tuple[str, str, str, str]]:
    """The limit's, the use's and the counters' file, and the counters' prefix, at each level."""
    levels = []
    for line in membership.splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, usage, key = _CGROUP_V1 if controllers else _CGROUP_V2
        # A limit on any ancestor binds too. In a container, the root is often all that is there.
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            if (folder := Path(system, "fs/cgroup", mount, level)).joinpath(limit).exists():
                levels.append(
                    (f"{folder}/{limit}", f"{folder}/{usage}", f"{folder}/memory.stat", key)
                )
    return levels


def _cgroup_headroom() -> Iterator[int]:
    for limit_file, usage_file, counters_file, key in _cgroups(SYS, _text(f"{PROC}/self/cgroup")):
        limit = _text(limit_file).strip()
        if limit.isdigit() and int(limit) < _NO_LIMIT:
            usage, counters = int(_text(usage_file) or 0), _text(counters_file)
            cached = (
                _number(counters, f"{key}{kind}_file") or 0 for kind in ("active", "inactive")
            )
            yield max(0, int(limit) - usage + sum(cached))


def check_memory(needed: int) -> None:
    available = available_memory() if needed else None
    if available is not None and needed > available:
        raise DeviceError(
            f"The load needs {format_bytes(needed)} of memory, but only {format_bytes(available)} "
            "is available to this process (its cgroup's limit counts). Load a part with prefix=, "
            'go through it with stream(), cast to a smaller dtype, or map it with io="mmap".'
        )


def huge_page_mode() -> str | None:
    """The system's setting for transparent huge pages: "always", "madvise" or "never"."""
    chosen = re.search(r"\[(\w+)\]", _text(f"{SYS}/kernel/mm/transparent_hugepage/enabled"))
    return chosen[1] if chosen else None


def direct_io_refusal(path: Path) -> str | None:
    """Why a direct read of this file fails, or None if it works."""
    if not hasattr(os, "O_DIRECT"):
        return "this system has no O_DIRECT"
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
        try:
            with mmap.mmap(-1, mmap.PAGESIZE) as page:
                os.preadv(descriptor, [page], 0)
        finally:
            os.close(descriptor)
    except OSError as error:
        return error.strerror
    return None
