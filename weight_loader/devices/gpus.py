"""Which GPUs there are, how much room each has, and which CPUs are near it."""

import os
from functools import cache

import torch

from ..errors import DeviceError, format_bytes
from . import host, nvml


def resolve_gpu(place: torch.device) -> torch.device:
    """The GPU with its index filled in."""
    if not torch.cuda.is_available():
        cause = "finds no GPU or no driver"
        if not torch.backends.cuda.is_built():
            cause = "was built without CUDA"
        raise DeviceError(
            f'There is no device {place}: torch {torch.__version__} {cause}. Use device="cpu", or '
            "run `weight-loader doctor`."
        )
    count = torch.cuda.device_count()
    if place.index is not None and not 0 <= place.index < count:
        raise DeviceError(
            f"There is no device {place}: this process sees {count} GPU(s), numbered from 0. Check "
            "CUDA_VISIBLE_DEVICES."
        )
    return torch.device("cuda", torch.cuda.current_device() if place.index is None else place.index)


def uuid_of(place: torch.device) -> str:
    return str(torch.cuda.get_device_properties(place).uuid)


def free_memory(place: torch.device) -> int:
    """At most this much can be allocated. Torch's idle cache counts, though it is in fragments."""
    free = torch.cuda.mem_get_info(place)[0]
    if torch.cuda.get_device_properties(place).is_integrated:
        free = host.available_memory() or free  # there CUDA counts the page cache as used
    return free + torch.cuda.memory_reserved(place) - torch.cuda.memory_allocated(place)


def check_memory(place: torch.device, needed: int) -> None:
    if needed and needed > free_memory(place):
        raise out_of_memory(place, f"The load needs {format_bytes(needed)} on {place}")


def out_of_memory(place: torch.device, need: str) -> DeviceError:
    total = torch.cuda.get_device_properties(place).total_memory
    own = format_bytes(torch.cuda.memory_allocated(place))
    holders = [f"this process (pid {os.getpid()}) holds {own} of tensors"]
    listed = nvml.holders(uuid_of(place))
    if listed is None:
        holders.append("NVML (the nvidia-ml-py package) cannot say who holds the rest")
    for holder in listed or ():
        if holder.pid != os.getpid():
            share = "some" if holder.bytes is None else format_bytes(holder.bytes)
            holders.append(f"{holder.name or 'another process'} (pid {holder.pid}) holds {share}")
    return DeviceError(
        f"{need}, but only {format_bytes(free_memory(place))} of its {format_bytes(total)} is "
        f"free: {'; '.join(holders)}. Free some, cast to a smaller dtype, or load a part with "
        "prefix=."
    )


def nearby_cpus(place: torch.device) -> list[int]:
    """The CPUs that we may use on the GPU's NUMA node. Empty where that is none or all of them."""
    usable = host.usable_cpus()
    near = usable & _node_cpus(uuid_of(place))
    return [] if near == usable else sorted(near)


@cache
def _node_cpus(uuid: str) -> frozenset[int]:
    return frozenset(nvml.nearby_cpus(uuid) or ())
