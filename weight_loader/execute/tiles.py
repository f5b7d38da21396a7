"""Takes one recode's strips through the kernels, a tile at a time: decode, fuse, encode."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from .._core import fuse as fuse_on_cpu
from ..box import Box
from ..delta import Delta
from ..dtypes import CASTABLE
from ..encoding import E4M3, Component, Recoded, Role, per_block
from ..errors import AdapterError, CheckpointError, quote
from ..kernels.dequantize import Tile, dequantize
from ..kernels.quantize import quantize
from ..kernels.requantize import requantize
from ..plan.moves import Move
from ..plan.options import Options
from ..plan.recodes import Recode, cut_rows, in_three_dimensions, lies_as_stored
from .cpu import fusion_of
from .gather import lost_range

# What torch's temporaries take for each element of a tile, at most, and the largest tiles that are
# worth it: a CPU's stay in its cache, and a GPU's outlast their launches.
_TEMPORARY_BYTES = 64
_LARGEST_TILE = {"cpu": 1 << 18, "cuda": 1 << 22}


@dataclass(frozen=True)
class Outcome:
    """What there is to report. On a GPU, asking a flag is a wait, so that is left until later."""

    recode: Recode
    overflowed: list[bool | torch.Tensor]
    not_finite: list[torch.Tensor]
    clipped: list[torch.Tensor]

    def check(self) -> None:
        if not any(self.not_finite):
            return
        source = self.recode.source
        where = f"{quote(source.name)} in {source.components['codes'].info.file}"
        if self.recode.delta is None:
            raise CheckpointError(f"{where} holds NaN or infinity, so it cannot be quantised.")
        raise AdapterError(
            f"With the adapter, {where} holds NaN or infinity, so it cannot be quantised. Check "
            "the adapter's strength."
        )


def is_native(recode: Recode, place: torch.device) -> bool:
    """Whether the CPU's own kernels do all of it."""
    source, delta = recode.source, recode.delta
    is_simple = source.encoding.element == E4M3 and len(source.components) == 2
    return (
        place.type == "cpu"
        and (is_simple or source.encoding.element is None)
        and recode.result is not source
        and (delta is None or delta.magnitude is None)
    )


def _within(box: Box, outer: Box) -> Box:
    return Box(
        slice(axis.start - start, axis.stop - start, axis.step)
        for axis, start in zip(box, outer.offsets, strict=True)
    )


def _matrix(stored: torch.Tensor, component: Component, held: Box, wanted: Box) -> torch.Tensor:
    """From what serves the weight's box `held`, what serves `wanted`, with its rows first."""
    if held != wanted and component.density is not None:
        stored = stored[_within(component.box_for(wanted), component.box_for(held))]
    return stored[0].mT if component.transposed else stored[0]


class RecodeRun:
    """Strips may be given from several threads at once."""

    def __init__(
        self,
        plan: Recode,
        outputs: Sequence[tuple[Move, torch.Tensor]],
        companions: Callable[[], Mapping[Role, torch.Tensor]],
        options: Options,
    ) -> None:
        self.plan, self._get_companions = plan, companions
        self._place = outputs[0][1].device
        self._companions: dict[Role, torch.Tensor] | None = None
        self._outcome = Outcome(plan, [], [], [])
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []  # a target, and its values
        self._results: dict[Role, torch.Tensor] = {}  # of the whole box
        for move, target in outputs:
            layout = move.info._layout
            assert isinstance(layout, Recoded)
            if layout.role in self._results:  # two parts that need the same blocks
                self._copy_later(move, target, self._results[layout.role])
            else:
                self._results[layout.role] = self._result_for(move, target, layout.role)
        elements = options.staging_bytes // 4 // _TEMPORARY_BYTES
        self._tile_elements = min(elements, _LARGEST_TILE[self._place.type])
        if is_native(plan, self._place):
            self._tile_elements = options.read_bytes // 4
        if plan.delta is None and self._takes_no_temporaries():
            self._tile_elements = math.prod(plan.box.shape)

    def _takes_no_temporaries(self) -> bool:
        source, result = self.plan.source, self.plan.result
        if result is None:
            return is_native(self.plan, self._place) or (
                self._place.type == "cuda" and not source.components["codes"].transposed
            )
        return source.encoding.element is None

    def _region(self, role: Role) -> Box:
        """What the recode makes of a result, in the result's own three dimensions."""
        box, result = self.plan.box, self.plan.result
        if result is not None:
            return result.components[role].box_for(box)
        return Box((box[0], box[2], box[1])) if self.plan.source.turned else box

    def _result_for(self, move: Move, target: torch.Tensor, role: Role) -> torch.Tensor:
        """The target itself, unless it wants less than whole blocks, or a cast with no kernel."""
        shape, result = self._region(role).shape, self.plan.result
        if result is not None:
            dtype = result.components[role].dtype
        else:
            dtype = move.dtype if move.dtype in CASTABLE else torch.float32
        if move.dtype is (dtype if result is None else move.info.dtype) and (
            target.nbytes == math.prod(shape) * dtype.itemsize
        ):
            return target.detach().as_strided((target.numel(),), (1,)).view(dtype).view(shape)
        made = torch.empty(shape, dtype=dtype, device=self._place)
        self._copy_later(move, target, made)
        return made

    def _copy_later(self, move: Move, target: torch.Tensor, made: torch.Tensor) -> None:
        layout, info = move.info._layout, move.info
        assert isinstance(layout, Recoded) and info.dtype is not None
        part = move.part or Box.whole(info.shape)
        if layout.result is None or lies_as_stored(layout.result.components[layout.role]):
            values = made[_within(in_three_dimensions(part), self._region(layout.role))]
            values = values[0] if len(info.shape) == 2 else values
        else:
            values = made.view(-1).view(info.dtype).view(info.shape)[part]
        self._copies.append((target, values))

    def finish(self) -> Outcome:
        for target, values in self._copies:
            target.copy_(values)
            if values.dtype is not target.dtype:
                self._outcome.overflowed.append(lost_range(values, target))
        return self._outcome

    def recode(self, strip: Box, codes: torch.Tensor) -> None:
        source = self.plan.source
        codes = codes.to(self._place, non_blocking=codes.is_cpu)
        for box in cut_rows(strip, self.plan.unit[0], self._tile_elements // strip.shape[2]):
            stored = self._companions_for(box)
            stored["codes"] = _matrix(codes, source.components["codes"], strip, box)
            tile = Tile(source.encoding, (box.shape[1], box.shape[2]), stored)
            if self.plan.result is None:
                self._decode(tile, box)
            elif self.plan.result is source:
                self._requantize(tile, box)
            else:
                self._quantize(tile, box)

    def _companions_for(self, box: Box) -> dict[Role, torch.Tensor]:
        source = self.plan.source
        if self._companions is None:
            read = self._get_companions().items()
            found = {role: one.to(self._place, non_blocking=one.is_cpu) for role, one in read}
            self._companions = (
                found | {"scales": source.arrange(found)} if source.arrange else found
            )
        matrices = {
            role: _matrix(stored, source.components[role], self.plan.box, box)
            for role, stored in self._companions.items()
        }
        if source.arrange:
            grid, density = self._companions["scales"], per_block(source.encoding.block)
            arranged = Component(source.components["scales"].info, grid.dtype, grid.shape, density)
            matrices["scales"] = grid[arranged.box_for(box)][0]
        return matrices

    def _floats(self, tile: Tile) -> torch.Tensor:
        """Dense, and as exact as it was stored."""
        if tile.encoding.element is None:
            return tile.stored["codes"].contiguous()
        values = torch.empty(tile.shape, dtype=torch.float32, device=self._place)
        dequantize(tile, values)
        return values

    def _fuse(
        self, values: torch.Tensor, box: Box, into: torch.Tensor | None = None
    ) -> torch.Tensor:
        """`into` lies as the unquantised model has it. With none, the result lies as `values`."""
        source, delta = self.plan.source, self.plan.delta
        assert delta is not None
        if source.turned:
            values, box = values.mT.contiguous(), Box((box[0], box[2], box[1]))
        if delta.magnitude is not None:
            delta = delta.normalised(values)
        result = torch.empty_like(values, dtype=torch.float32) if into is None else into
        part = delta.part(source.shape, Box(box[-len(source.shape) :]))
        self._outcome.overflowed.append(_add(values, part, result))
        if part.rows is not None:
            indices, rows = (tensor.to(self._place) for tensor in part.rows)
            result.index_copy_(0, indices, rows.to(result.dtype))
        return result.mT if source.turned and into is None else result

    def _decode(self, tile: Tile, box: Box) -> None:
        own = _within(box, self.plan.box)
        is_turned = self.plan.source.turned
        values = self._results["codes"][(own[0], own[2], own[1]) if is_turned else own][0]
        dense = values.new_empty(values.shape) if is_turned else values
        if self.plan.delta is not None:
            self._fuse(self._floats(tile), box, dense)
        else:
            dense = dense.view(tile.shape)
            self._outcome.overflowed.append(dequantize(tile, dense))
            dense = dense.mT
        if is_turned:
            values.copy_(dense)

    def _result(self, role: Role, box: Box) -> torch.Tensor | None:
        assert self.plan.result is not None
        if role not in self._results:
            return None
        return _matrix(self._results[role], self.plan.result.components[role], self.plan.box, box)

    def _quantize(self, tile: Tile, box: Box) -> None:
        result, values = self.plan.result, self._floats(tile)
        assert result is not None
        if self.plan.delta is not None:
            values = self._fuse(values, box)
        if (codes := self._result("codes", box)) is None:
            codes = torch.empty(tile.shape, dtype=torch.uint8, device=self._place)
        scales = quantize(values, result.encoding, codes, result.components["scales"].dtype)
        self._outcome.not_finite.append(~scales.max().isfinite())
        if (target := self._result("scales", box)) is not None:
            target.copy_(scales)

    def _requantize(self, tile: Tile, box: Box) -> None:
        old = self._floats(tile)
        new = self._fuse(old, box)
        made = requantize(self.plan.source, box, tile, old, new)
        self._outcome.not_finite.append(~new.abs().max().isfinite())
        if (target := self._result("codes", box)) is not None:
            target.copy_(made.codes)
            self._outcome.clipped.append(made.clipped)
        if (target := self._result("scales", box)) is not None:
            target.copy_(made.scales)


def _add(values: torch.Tensor, delta: Delta, result: torch.Tensor) -> bool | torch.Tensor:
    """Returns whether a finite value became infinite."""
    if delta.up is not None and values.is_cpu:
        source = values.data_ptr(), CASTABLE[values.dtype]
        target = result.data_ptr(), CASTABLE[result.dtype]
        return fuse_on_cpu(*source, *target, values.numel(), fusion_of(delta))
    total, place = values.float(), values.device
    if delta.up is not None and delta.down is not None:
        # In f64, which neither autocast nor TF32 touches, and whose order of sums does not show.
        up, down = (factor.flatten(0, -2).to(place).double() for factor in (delta.up, delta.down))
        total = total + (up @ down).float()
    if delta.row_scale is not None:
        total = total * delta.row_scale.to(place)[:, None]
    if delta.column_scale is not None:
        total = total * delta.column_scale.to(place)
    result.copy_(total)
    return result.isinf().any() if result.dtype is torch.float16 else False
