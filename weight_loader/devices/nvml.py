"""What NVML knows about a GPU. It only informs: any call may fail, and then the answer is None."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from . import host

_Answer = TypeVar("_Answer")

# GB/s of one lane for PCIe generations 1 to 6, before packet overhead.
_LANE_RATES = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.97, 5: 3.94, 6: 8.0}
_CPU_MASK_WORDS = 16


@dataclass(frozen=True)
class Link:
    generation: int
    width: int

    @property
    def gigabytes_per_second(self) -> float | None:
        rate = _LANE_RATES.get(self.generation)
        return None if rate is None else rate * self.width


@dataclass(frozen=True)
class Holder:
    pid: int
    name: str
    bytes: int | None


def _ask(uuid: str, question: Callable[[Any, Any], _Answer]) -> _Answer | None:
    with suppress(Exception), _nvml() as nvml:
        # NVML numbers the cards in its own order, so only the UUID says which one CUDA means.
        try:
            handle = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        except nvml.NVMLError:
            handle = nvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")
        return question(nvml, handle)
    return None


@contextmanager
def _nvml() -> Iterator[Any]:
    import pynvml

    pynvml.nvmlInit()
    try:
        yield pynvml
    finally:
        pynvml.nvmlShutdown()


def memory(uuid: str) -> tuple[int, int] | None:
    """Free and total bytes, found without creating a CUDA context on the card."""

    def question(nvml: Any, handle: Any) -> tuple[int, int]:
        found = nvml.nvmlDeviceGetMemoryInfo(handle)
        return found.free, found.total

    return _ask(uuid, question)


def link(uuid: str) -> Link | None:
    # The most that card and slot allow. The current link slows down while the card is idle.
    return _ask(
        uuid,
        lambda nvml, handle: Link(
            nvml.nvmlDeviceGetMaxPcieLinkGeneration(handle),
            nvml.nvmlDeviceGetMaxPcieLinkWidth(handle),
        ),
    )


def holders(uuid: str) -> list[Holder] | None:
    """The processes that hold its memory, the largest first."""

    def question(nvml: Any, handle: Any) -> list[Holder]:
        found = [
            Holder(process.pid, _process_name(process.pid), process.usedGpuMemory)
            for process in nvml.nvmlDeviceGetComputeRunningProcesses(handle)
        ]
        return sorted(found, key=lambda holder: -(holder.bytes or 0))

    return _ask(uuid, question)


def _process_name(pid: int) -> str:
    try:
        return Path(host.PROC, str(pid), "comm").read_text(errors="replace").strip()
    except OSError:
        return ""  # it is outside this container


def nearby_cpus(uuid: str) -> set[int] | None:
    """The CPUs of its NUMA node."""

    def question(nvml: Any, handle: Any) -> set[int]:
        words = nvml.nvmlDeviceGetCpuAffinity(handle, _CPU_MASK_WORDS)
        return {
            64 * at + bit for at, word in enumerate(words) for bit in range(64) if word >> bit & 1
        }

    return _ask(uuid, question)
