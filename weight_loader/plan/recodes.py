"""Plans the moves that decode or encode: which whole blocks they need, in which strips of rows."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from ..box import Box, Shape
from ..catalog import Memory, TensorInfo
from ..delta import Delta
from ..encoding import Component, Encoded, Pair, Recoded, Role, as_stack
from .moves import Moves
from .reads import Span, gathering_spans


@dataclass(frozen=True)
class Fetch:
    """A box of a component, to be read into host memory."""

    component: Component
    box: Box
    info: TensorInfo  # and `part`: what is read. It is all of a tensor that cannot be reshaped.
    part: Box | None
    spans: list[Span]
    group: int  # of its reads


@dataclass(frozen=True)
class Recode:
    """One pass over a box of a weight. It may fill two moves: its codes and its scales."""

    source: Encoded
    result: Encoded | None
    delta: Delta | None
    box: Box
    moves: list[int] = field(default_factory=list)
    companions: dict[Role, Fetch] = field(default_factory=dict)
    strips: list[tuple[Box, Fetch]] = field(default_factory=list)  # of the codes

    @cached_property
    def unit(self) -> Pair:
        return _unit(self.source, self.result, self.delta)

    @property
    def fetches(self) -> list[Fetch]:
        return [*self.companions.values(), *(fetch for _, fetch in self.strips)]


def plan_recodes(moves: Moves, numbers: Iterable[int], strip_bytes: int) -> list[Recode]:
    recodes: list[Recode] = []
    device = None
    first_group = len(moves)  # the groups before it are those of gathered moves
    for number in numbers:
        move = moves[number]
        layout = move.info._layout
        assert isinstance(layout, Recoded)
        if not move.nbytes:
            continue
        source, result, delta = layout.source, layout.result, layout.delta or move.delta
        box = widened(_wanted(layout, move.part), _unit(source, result, delta), source.stack)
        last = recodes[-1] if recodes and result is not None else None
        is_same = last and (last.result, last.delta, last.box) == (result, delta, box)
        if not (last and is_same and last.moves == [number - 1] and move.device == device):
            recodes.append(recode := Recode(source, result, delta, box))
            first_group = _add_fetches(recode, strip_bytes, first_group)
        recodes[-1].moves.append(number)
        device = move.device
    return recodes


def lies_as_stored(component: Component) -> bool:
    """Whether a box of its tensor is a box of the component."""
    info = component.info
    return as_stack(info.shape) == component.shape and info.dtype is component.dtype


def in_three_dimensions(part: Box) -> Box:
    return Box((slice(0, 1, 1), *part)) if len(part) == 2 else part


def _wanted(layout: Recoded, part: Box | None) -> Box:
    source = layout.source
    if part is not None and layout.result is None:
        experts, rows, columns = in_three_dimensions(part)
        return Box((experts, columns, rows) if source.turned else (experts, rows, columns))
    if part is not None and layout.result is not None:
        component = layout.result.components[layout.role]
        if lies_as_stored(component):
            return component.served_by(in_three_dimensions(part), source.stack)
    return Box.whole(source.stack)


def _unit(source: Encoded, result: Encoded | None, delta: Delta | None) -> Pair:
    if delta is not None and delta.magnitude is not None:  # DoRA's norm takes the whole weight
        return source.stack[1], source.stack[2]
    units = source.unit(encoding=False), (1, 1) if result is None else result.unit(encoding=True)
    return math.lcm(units[0][0], units[1][0]), math.lcm(units[0][1], units[1][1])


def widened(box: Box, unit: Pair, stack: Shape) -> Box:
    return Box(
        slice(axis.start // step * step, min(size, -(-axis.stop // step) * step), 1)
        for axis, step, size in zip(box, (1, *unit), stack, strict=True)
    )


def cut_rows(box: Box, unit_rows: int, most_rows: int) -> Iterator[Box]:
    """Runs of whole units of rows, each within one matrix."""
    experts, rows, columns = box
    step = max(1, most_rows // unit_rows) * unit_rows
    for expert in range(experts.start, experts.stop):
        for top in range(rows.start, rows.stop, step):
            own = slice(top, min(top + step, rows.stop), 1)
            yield Box((slice(expert, expert + 1, 1), own, columns))


def _add_fetches(recode: Recode, strip_bytes: int, group: int) -> int:
    def fetch(component: Component, box: Box) -> Fetch:
        nonlocal group
        info, own, group = component.info, component.box_for(box), group + 1
        part = None
        if info._layout is None:
            info, part = replace(info, dtype=component.dtype, shape=component.shape), own
        return Fetch(component, own, info, part, gathering_spans(info, part), group - 1)

    for role, component in recode.source.components.items():
        if role != "codes":
            recode.companions[role] = fetch(component, recode.box)
    codes, boxes = recode.source.components["codes"], [recode.box]
    # Rows of a transposed matrix lie all over its bytes, so each strip would read them all.
    if not codes.transposed and (
        codes.info._layout is None or isinstance(codes.info._file, Memory)
    ):
        row_bytes = codes.shape[2] * codes.dtype.itemsize
        boxes = list(cut_rows(recode.box, recode.unit[0], strip_bytes // row_bytes))
    recode.strips.extend((box, fetch(codes, box)) for box in boxes)
    return group
