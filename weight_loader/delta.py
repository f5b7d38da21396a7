"""What adapters do to one tensor, in terms that no longer depend on their dialect."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from .bits import as_bytes
from .box import Box, Shape

_NORM_BLOCK = 1 << 19  # elements


@dataclass(frozen=True, eq=False)
class LowRank:
    """One adapter's `scale * up @ down`. The factors are contiguous fp32 tensors on the CPU."""

    up: torch.Tensor  # [rows, rank]
    down: torch.Tensor  # [rank, columns]
    scale: float = 1.0
    whole: "LowRank | None" = None  # what it is a part of

    @cached_property
    def dtype(self) -> torch.dtype:
        """The narrowest that holds the whole factors exactly, so every rank picks the same."""
        if self.whole is not None:
            return self.whole.dtype
        # The first few values rule out most dtypes.
        tried = self.up.view(-1)[:64], self.down.view(-1)[:64], self.up, self.down
        for dtype in (torch.bfloat16, torch.float16):
            if all(torch.equal(values.to(dtype).float(), values) for values in tried):
                return dtype
        return torch.float32

    @cached_property
    def scaled_up(self) -> torch.Tensor:
        return self.up if self.scale == 1 else self.up * self.scale


@dataclass(frozen=True, eq=False)
class Delta:
    """W becomes (W + up @ down) * row_scale * column_scale, in fp32, rounded once.

    W is seen as a matrix: its first dimension gives the rows and the others the columns, and a
    vector is one row. For stacked experts, W and the factors have one more leading dimension.
    Scales are contiguous fp32 tensors on the CPU.
    """

    # Each adapter's factors, and its strength. A GPU keeps the factors while strengths change.
    terms: tuple[tuple[LowRank, float], ...] = ()
    row_scale: torch.Tensor | None = None
    column_scale: torch.Tensor | None = None
    # DoRA: the length that each row (axis 0) or column (axis 1) of W + up @ down is scaled to.
    magnitude: torch.Tensor | None = None
    magnitude_axis: int = 0
    # Replaces W before anything else.
    base: torch.Tensor | None = None
    # Indices along the first dimension and the values that replace those rows, after all else.
    rows: tuple[torch.Tensor, torch.Tensor] | None = None

    @classmethod
    def of(cls, up: torch.Tensor, down: torch.Tensor, scale: float = 1.0) -> "Delta":
        return cls(((LowRank(up.contiguous(), down.contiguous(), scale), 1.0),))

    @cached_property
    def up(self) -> torch.Tensor | None:
        """The terms joined along the rank, with scales and strengths multiplied in."""
        ups = [f.scaled_up if by == 1 else f.scaled_up * by for f, by in self.terms]
        return self._joined("up", ups, -1)

    @cached_property
    def down(self) -> torch.Tensor | None:
        return self._joined("down", [factors.down for factors, _ in self.terms], -2)

    def _joined(self, name: str, parts: list[torch.Tensor], axis: int) -> torch.Tensor | None:
        made = torch.cat(parts, axis) if len(parts) > 1 else next(iter(parts), None)
        # Two threads may make it at once. Readers hold the first one's address, so that one stays.
        kept: torch.Tensor | None = vars(self).setdefault(name, made)
        return kept

    @property
    def tensors(self) -> list[torch.Tensor | None]:
        """All that it is made of, always in the same order."""
        scales = self.row_scale, self.column_scale, self.magnitude
        return [self.up, self.down, *scales, self.base, *(self.rows or (None, None))]

    def as_bytes(self) -> Iterator[bytes | memoryview]:
        """For ranks to hash, and so find out whether they hold the same delta."""
        return (b"-" if tensor is None else as_bytes(tensor) for tensor in self.tensors)

    def normalised(self, weight: torch.Tensor) -> "Delta":
        """Turns `magnitude` into a scale. That takes all of W, on any device."""
        assert self.magnitude is not None and self.up is not None and self.down is not None
        # In f64, which neither autocast nor TF32 touches, and in blocks, to bound the memory.
        up, down = (factor.to(weight.device).double() for factor in (self.up, self.down))
        matrix = weight.reshape(len(up), -1)
        step = max(1, _NORM_BLOCK // max(1, matrix.shape[1]))
        squares = up.new_zeros(matrix.shape[self.magnitude_axis])
        for row in range(0, len(up), step):
            rows = slice(row, row + step)
            block = torch.addmm(matrix[rows].double(), up[rows], down).square_()
            if self.magnitude_axis == 0:
                squares[rows] = block.sum(1)
            else:
                squares += block.sum(0)
        norm = squares.sqrt().cpu()
        # A row of zeros has no direction to scale; it stays zero instead of becoming NaN.
        scale = torch.where(norm > 0, self.magnitude.double() / norm, 0).float()
        if self.magnitude_axis == 0:
            return replace(self, magnitude=None, row_scale=scale)
        return replace(self, magnitude=None, column_scale=scale)

    def part(self, shape: Shape, part: Box) -> "Delta":
        """The delta of W[part], where W has `shape`. DoRA must be normalised first."""
        assert self.magnitude is None
        delta = self
        if self.terms:
            stacked = self.terms[0][0].up.dim() - 2
            split = stacked + 1 if len(shape) > 1 else 0
            experts, rows, columns = part[:stacked], part[:split], part[split:]

            def take_columns(values: torch.Tensor) -> torch.Tensor:
                whole: torch.Tensor = values.unflatten(-1, shape[split:])
                kept = (slice(None),) * (values.dim() - 1) + columns
                return whole[kept].flatten(values.dim() - 1).contiguous()

            def cut(factors: LowRank) -> LowRank:
                up, down = factors.up[rows].contiguous(), take_columns(factors.down[experts])
                return LowRank(up, down, factors.scale, factors)

            delta = Delta(
                tuple((cut(factors), strength) for factors, strength in self.terms),
                None if self.row_scale is None else self.row_scale[rows].contiguous(),
                None if self.column_scale is None else take_columns(self.column_scale),
            )
        base = None if self.base is None else self.base[part]
        return replace(delta, base=base, rows=self._rows_within(part))

    def _rows_within(self, part: Box) -> tuple[torch.Tensor, torch.Tensor] | None:
        if self.rows is None:
            return None
        indices, values = self.rows
        start, stop, step = part[0].start, part[0].stop, part[0].step
        inside = (indices >= start) & (indices < stop) & ((indices - start) % step == 0)
        return (indices[inside] - start) // step, values[inside][(slice(None), *part[1:])]
