"""The untouched values of the tensors that adapters change: on the device, the host or the disk."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Literal

import torch

from ..catalog import Part, TensorInfo, in_memory, part_shape
from ..devices import HOST, free_memory
from ..dtypes import CASTABLE
from ..errors import CheckpointError, MismatchError, format_names
from ..pipeline import run
from ..pipeline.jobs import Job, make_job
from ..pipeline.options import parse_options

Keep = Literal["auto", "device", "host", "disk"]

# "auto" takes at most this share of what is free, and leaves the rest for activations and caches.
_SHARE_OF_FREE = 0.5


@dataclass(frozen=True)
class Origin:
    """Where a tensor's pristine values can be read."""

    info: TensorInfo
    part: Part | None = None

    def job(self, name: str, dtype: torch.dtype) -> Job:
        return make_job(name, self.info, part=self.part, dtype=dtype)


class Pristine:
    def __init__(self, keep: Keep) -> None:
        self.origins: dict[str, Origin] = {}
        self._keep = keep

    def keep(
        self, tensors: Mapping[str, torch.Tensor], on_disk: Mapping[str, Origin], strict: bool
    ) -> None:
        """Keeps these tensors as they are now: all of them, or none.

        `strict`: under keep="disk", one that differs from the disk is an error. Else it is copied.
        """
        by_device: dict[torch.device, dict[str, torch.Tensor]] = defaultdict(dict)
        for name, tensor in tensors.items():
            by_device[tensor.device][name] = tensor
        kept: dict[str, Origin] = {}
        for device, own in by_device.items():
            place = self._place(device, sum(tensor.nbytes for tensor in own.values()))
            if place is None:
                must = strict and self._keep == "disk"
                equal = _equal_on_disk(own, on_disk, must)
                kept |= {name: on_disk[name] for name in equal}
                own = {name: tensor for name, tensor in own.items() if name not in equal}
                if own and must:
                    raise _differs_from_disk(own)
            jobs = [make_job(n, in_memory(n, t), device=place or HOST) for n, t in own.items()]
            copies = run.load(jobs, parse_options())
            kept |= {name: Origin(in_memory(name, copy)) for name, copy in copies.items()}
        self.origins |= kept

    def drop_all_but(self, names: Collection[str]) -> None:
        self.origins = {name: origin for name, origin in self.origins.items() if name in names}

    def _place(self, device: torch.device, size: int) -> torch.device | None:
        """None stands for the disk."""
        if self._keep != "auto":
            return {"device": device, "host": HOST, "disk": None}[self._keep]
        for place in (device, HOST):
            free = free_memory(place)
            if place == HOST if free is None else size <= free * _SHARE_OF_FREE:
                return place
        return None


def _equal_on_disk(
    tensors: Mapping[str, torch.Tensor], on_disk: Mapping[str, Origin], must_read: bool
) -> set[str]:
    jobs = [
        on_disk[name].job(name, tensor.dtype)
        for name, tensor in tensors.items()
        if name in on_disk and _could_be(on_disk[name], tensor)
    ]
    equal = set()
    with (
        suppress(*(() if must_read else (CheckpointError,))),
        closing(run.stream(in_read_order(jobs), parse_options())) as stored,
    ):
        for name, values in stored:
            if same_bits(values, tensors[name]):
                equal.add(name)
    return equal


def _could_be(origin: Origin, tensor: torch.Tensor) -> bool:
    info, part = origin.info, origin.part
    castable = info.dtype is tensor.dtype or CASTABLE.keys() >= {info.dtype, tensor.dtype}
    return castable and tensor.shape == (info.shape if part is None else part_shape(part))


def in_read_order(jobs: list[Job]) -> list[Job]:
    return sorted(jobs, key=lambda job: (job.info.file, job.info._offset))


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    kind = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[first.itemsize]
    return torch.equal(*(tensor.detach().to(HOST).view(kind) for tensor in (first, second)))


def _differs_from_disk(names: Collection[str]) -> MismatchError:
    return MismatchError(
        f"The model's {format_names(names, 4)} is not what the base checkpoint holds, so "
        'keep="disk" could not restore it. Pass the checkpoint that the model was loaded from as '
        'base=, or use keep="host".'
    )
