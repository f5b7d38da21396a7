"""weight-loader doctor"""

import os
import platform
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from .. import __version__
from .._core import simd_levels
from ..devices import gpus, host, nvml
from ..errors import format_bytes
from .arguments import AsJson
from .output import show_facts, show_json

_OPTIONAL = ("triton", "nvidia-ml-py", "transformers", "h5py", "obstore", "sentencepiece", "vllm")


def command(
    path: Annotated[
        Path, typer.Argument(help="A file or folder to try direct I/O on.", exists=True)
    ] = Path(),
    as_json: AsJson = False,
) -> None:
    """Show what this machine offers a load, and what would slow it down."""
    refusal = _direct_io_refusal(path)
    report: dict[str, Any] = {
        "version": __version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "packages": {name: _installed(name) for name in _OPTIONAL},
        "cpus": len(host.usable_cpus()),
        "simd": simd_levels(),
        "available_memory": host.available_memory(),
        "huge_pages": host.huge_page_mode(),
        "direct_io": {"path": str(path.absolute()), "works": not refusal, "cause": refusal},
        "gpus": [_describe_gpu(index) for index in range(_gpu_count())],
    }
    if as_json:
        return show_json(report)

    memory, pages = report["available_memory"], report["huge_pages"]
    found = [f"{name} {version}" for name, version in report["packages"].items() if version]
    slow_pages = (
        f"{pages or 'not available'}: loads onto the CPU will be several times slower. Write "
        "madvise to /sys/kernel/mm/transparent_hugepage/enabled"
    )
    direct = f"no ({refusal}), so cold reads go through the page cache" if refusal else "yes"
    cards = [(f"cuda:{gpu['index']}", _gpu_line(gpu)) for gpu in report["gpus"]]
    return show_facts(
        [
            ("weight-loader", f"{__version__}, Python {report['python']}, torch {report['torch']}"),
            ("Optional", ", ".join(found) or "none installed"),
            (
                "CPU",
                f"{report['cpus']} usable; SIMD: {', '.join(report['simd'])} (the first is used)",
            ),
            ("Memory", "unknown" if memory is None else f"{format_bytes(memory)} available"),
            ("Huge pages", f"{pages} (in use)" if pages in ("always", "madvise") else slow_pages),
            ("Direct I/O", f"{path.absolute()}: {direct}"),
            *(cards or [("GPU", "none that torch can use")]),
        ]
    )


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _direct_io_refusal(path: Path) -> str | None:
    files = filter(Path.is_file, path.iterdir() if path.is_dir() else [path])
    if (largest := max(files, key=os.path.getsize, default=None)) is not None:
        return host.direct_io_refusal(largest)
    if not path.is_dir():
        return "it is not a regular file"
    try:
        with tempfile.NamedTemporaryFile(dir=path, buffering=0) as trial:
            trial.write(b"\0")
            return host.direct_io_refusal(Path(trial.name))
    except OSError:
        return "there is no file in it to try; name one"


def _gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _describe_gpu(index: int) -> dict[str, Any]:
    place = torch.device("cuda", index)
    card, uuid = torch.cuda.get_device_properties(place), gpus.uuid_of(place)
    memory, link = nvml.memory(uuid), nvml.link(uuid)
    return {
        "index": index,
        "name": card.name,
        "uuid": uuid,
        "total_memory": card.total_memory,
        "free_memory": memory and memory[0],
        "pcie": link and vars(link) | {"gb_per_second": link.gigabytes_per_second},
    }


def _gpu_line(gpu: dict[str, Any]) -> str:
    memory, link = format_bytes(gpu["total_memory"]), gpu["pcie"]
    if gpu["free_memory"] is not None:
        memory = f"{format_bytes(gpu['free_memory'])} of {memory} free"
    if link is None:
        return f"{gpu['name']}, {memory}, PCIe link unknown (NVML, from nvidia-ml-py, does not say)"
    rate = f", at most {link['gb_per_second']:.1f} GB/s" if link["gb_per_second"] else ""
    return f"{gpu['name']}, {memory}, PCIe {link['generation']} x{link['width']}{rate}"
