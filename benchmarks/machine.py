"""The hardware and the versions that a figure was measured on."""

import platform
import re
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import torch

from benchmarks import host

_PACKAGES = ("weight-loader", "safetensors", "fastsafetensors", "runai-model-streamer", "numpy")


def describe(data: Path, device: str = "cpu", packages: Sequence[str] = ()) -> dict[str, str]:
    """`data` is any path on the disk that was read; `packages` adds to the versions listed."""
    cpu = re.search(r"^model name\s*: (.*)", host.read_text("/proc/cpuinfo"), re.MULTILINE)
    huge = re.search(r"\[(\w+)]", host.read_text("/sys/kernel/mm/transparent_hugepage/enabled"))
    facts = {
        "CPU": cpu[1] if cpu else platform.machine(),
        "cores": str(host.cores()),
        "SIMD": torch.backends.cpu.get_cpu_capability(),
        "memory": f"{(host.counter('/proc/meminfo', 'MemTotal') or 0) / 2**30:.0f} GiB",
        "huge pages": huge[1] if huge else "unavailable",
        "file system": _file_system(data.resolve()),
        "OS": f"{platform.system()} {platform.release()}",
    }
    if torch.device(device).type == "cuda":
        facts["GPU"] = torch.cuda.get_device_name(device)
        packages = ("triton", *packages)
    facts |= {"Python": platform.python_version(), "torch": str(torch.__version__)}
    return facts | {name: _version(name) for name in (*_PACKAGES, *packages)}


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _file_system(path: Path) -> str:
    mounts = (line.split() for line in host.read_text("/proc/mounts").splitlines())
    kinds = {Path(fields[1]): fields[2] for fields in mounts}
    return next((kinds[folder] for folder in (path, *path.parents) if folder in kinds), "unknown")
