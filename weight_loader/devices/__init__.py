"""What the machine offers: its memory and cores, its GPUs, and the other ranks."""

import torch

from ..errors import DeviceError
from . import gpus, host

HOST = torch.device("cpu")


def resolve_device(device: object) -> torch.device:
    """The device as its tensors report it, checked to exist."""
    if isinstance(device, bool) or not isinstance(device, str | int | torch.device):
        raise TypeError(f'device must be one device, such as "cuda:0", not {type(device).__name__}')
    try:
        place = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError:
        raise ValueError(f'{device!r} is not a device; try "cpu" or "cuda:0"') from None
    if place.type == "cpu":
        return HOST
    if place.type == "cuda":
        return gpus.resolve_gpu(place)
    try:
        return torch.empty(0, device=place).device
    except Exception as error:  # each backend reports its absence in its own way
        cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise DeviceError(f'There is no device {place}: {cause}. Use device="cpu".') from None


def free_memory(place: torch.device) -> int | None:
    """Bytes that can still be allocated there, or None if that is unknown."""
    if place.type == "cuda":
        return gpus.free_memory(place)
    return host.available_memory() if place == HOST else None
