"""Finds destinations that share memory, where one write would silently undo another."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch


def overlaps_itself(tensor: torch.Tensor) -> bool:
    reach = 0
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride <= reach:
            return tensor.numel() > 0
        reach += (length - 1) * stride
    return False


def overlapping(tensors: Mapping[str, torch.Tensor]) -> list[str]:
    """Some names whose tensors have bytes in common, or none."""
    by_device = defaultdict(list)
    for name, tensor in tensors.items():
        if tensor.numel():
            by_device[tensor.device].append((tensor.data_ptr(), _end(tensor), name))
    for ranges in by_device.values():
        for start, end, names in _clusters(ranges):
            if len(names) > 1 and _collide([tensors[name] for name in names], start, end):
                return names
    return []


def _end(tensor: torch.Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.data_ptr() + tensor.nbytes
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize


def _clusters(ranges: list[tuple[int, int, str]]) -> Iterator[tuple[int, int, list[str]]]:
    first, reach, names = 0, 0, list[str]()
    for start, end, name in sorted(ranges):
        if start >= reach:
            yield first, reach, names
            first, names = start, []
        names.append(name)
        reach = max(reach, end)
    yield first, reach, names


def _collide(tensors: list[torch.Tensor], start: int, end: int) -> bool:
    """Column slices of one matrix interleave without touching, so each element is marked."""
    unit = min(tensor.itemsize for tensor in tensors)
    marks = torch.zeros((end - start) // unit, dtype=torch.bool, device="cpu")
    for tensor in tensors:
        width = tensor.itemsize // unit
        strides = (*(stride * width for stride in tensor.stride()), 1)
        marks.as_strided(
            (*tensor.shape, width), strides, (tensor.data_ptr() - start) // unit
        ).fill_(True)
    return int(marks.count_nonzero()) * unit < sum(tensor.nbytes for tensor in tensors)
