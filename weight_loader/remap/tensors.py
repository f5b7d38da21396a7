"""Moves a tensor's values to their features' new positions, and gives the rest a value."""

import hashlib
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from ..bits import as_bytes, as_words
from ..box import Shape
from ..catalog import TensorInfo
from ..dtypes import CASTABLE, dtype_name
from ..errors import MismatchError, quote
from .features import Group

FILLS = ("zeros", "ones", "mean")

_CUTOFF = 0.5  # standard deviations
_CHUNK = 1 << 20  # elements that are held in float64 at once


@dataclass(frozen=True)
class Remap:
    info: TensorInfo
    axes: Mapping[int, Group]
    fill: str | None  # None draws at random
    seed: int

    @property
    def shape(self) -> Shape:
        sizes = {axis: len(group.origins) for axis, group in self.axes.items()}
        return tuple(sizes.get(axis, size) for axis, size in enumerate(self.info.shape))

    def check(self) -> None:
        info = self.info
        for axis, group in self.axes.items():
            if info.shape[axis] != group.old_size:
                fitting = [n for n, size in enumerate(info.shape) if size == group.old_size]
                advice = f"Axis {fitting[0]} has that length" if fitting else "Check the old list"
                if group.old_size == info.shape[axis] + 1:
                    advice += ". If the list starts with a header, remove that"
                raise MismatchError(
                    f"Axis {axis} of {quote(info.name)} in {info.file}, whose shape is "
                    f"{list(info.shape)}, has length {info.shape[axis]}, but the old list of the "
                    f"group {quote(group.name)} has {group.old_size}. {advice}."
                )
        grows = any(group.grows for group in self.axes.values())
        if info.dtype is torch.float4_e2m1fn_x2 and (grows or len(info.shape) - 1 in self.axes):
            raise self._unfit("holds packed 4-bit floats", "Start from the unquantised model")
        if grows and self.fill in (None, "mean"):
            if info.dtype not in CASTABLE:
                raise self._unfit(f"is {dtype_name(info.dtype)}")
            if not info.nbytes and 0 not in self.shape:
                raise self._unfit("is empty")

    def __call__(self, old: torch.Tensor) -> torch.Tensor:
        if 0 in self.shape:
            return old.new_empty(self.shape)
        draws = self.fill is None and any(group.grows for group in self.axes.values())
        deviation, generator = (self._deviation(old), self._generator(old)) if draws else (0, None)
        tensor = old
        for axis, group in sorted(self.axes.items()):
            if group.old_size:
                moved = as_words(tensor).index_select(axis, group.origins.clamp(min=0))
            else:
                moved = as_words(tensor).new_empty(_resized(tensor, axis, len(group.origins)))
            if group.grows:
                fresh = (group.origins < 0).nonzero().flatten()
                shape = _resized(tensor, axis, len(fresh))
                if generator is not None:
                    values = _draw(shape, old.dtype, deviation, generator)
                elif self.fill == "mean":
                    values = self._mean(tensor, axis)
                else:
                    values = torch.tensor([int(self.fill == "ones")]).to(old.dtype)
                moved.index_copy_(axis, fresh, as_words(values).expand(shape))
            tensor = moved.view(old.dtype)
        return tensor

    def _generator(self, old: torch.Tensor) -> torch.Generator:
        """By the values, not the name: tied tensors that are stored twice must stay equal."""
        key = hashlib.sha256(f"{self.seed} {zlib.crc32(as_bytes(old))}".encode()).digest()
        return torch.Generator().manual_seed(int.from_bytes(key[:7], "little"))

    def _deviation(self, old: torch.Tensor) -> float:
        chunks = old.reshape(-1).split(_CHUNK)
        mean = sum(float(chunk.double().sum()) for chunk in chunks) / old.numel()
        squares = sum(float((chunk.double() - mean).square_().sum()) for chunk in chunks)
        if not math.isfinite(squares):
            raise self._unfit("holds an infinity or a NaN")
        return math.sqrt(squares / old.numel())

    def _mean(self, tensor: torch.Tensor, axis: int) -> torch.Tensor:
        total = torch.zeros(_resized(tensor, axis, 1), dtype=torch.float64)
        for chunk in tensor.split(max(1, _CHUNK // total.numel()), axis):
            total += chunk.double().sum(axis, keepdim=True)
        if not total.isfinite().all():
            raise self._unfit("holds an infinity or a NaN")
        return (total / tensor.shape[axis]).to(tensor.dtype)

    def _unfit(
        self, cause: str, remedy: str = 'Give it the fill "zeros" or "ones"'
    ) -> MismatchError:
        return MismatchError(
            f"{quote(self.info.name)} in {self.info.file} {cause}, so its new values cannot be "
            f"worked out from the old. {remedy}."
        )


def _resized(tensor: torch.Tensor, axis: int, size: int) -> Shape:
    return (*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])


def _draw(
    shape: Shape, dtype: torch.dtype, deviation: float, generator: torch.Generator
) -> torch.Tensor:
    """A truncated normal, through the inverse of its distribution function."""
    # Rounding to a narrow dtype must not carry a value past the cutoff.
    bound = torch.tensor(_CUTOFF * deviation, dtype=torch.float64).to(dtype)
    if float(bound) > _CUTOFF * deviation:
        bound = torch.nextafter(bound, torch.zeros_like(bound))
    values, reach = torch.empty(shape, dtype=dtype), math.erf(_CUTOFF / math.sqrt(2))
    for chunk in values.view(-1).split(_CHUNK):
        uniform = torch.empty(len(chunk), dtype=torch.float64)
        uniform.uniform_(-reach, reach, generator=generator)
        chunk.copy_(uniform.erfinv_().mul_(math.sqrt(2) * deviation))
    return values.clamp_(-bound, bound)
