"""How well an adapter survives being fused, whether into floats or into quantised weights."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch

from .box import Box
from .catalog import TensorInfo, in_memory
from .checkpoint import Checkpoint, adapted_of, catalog_of, quantisation_of
from .delta import Delta
from .encoding import Encoded, Recoded
from .execute import Executor
from .lora.report import Fit, fit_of
from .plan.moves import make_move
from .plan.options import Options
from .recoding import as_floats, quantised

_BLOCK = 1 << 24  # elements


@dataclass(frozen=True)
class Survival:
    weights: int  # that are quantised, and that the adapters change
    kept: float  # the projection of the change that is served onto the true one
    added_error: float  # over the weights, both as root mean squares


def check_fit(
    checkpoint: Checkpoint, options: Options, dtype: torch.dtype | None
) -> tuple[Fit, Survival | None]:
    """Raises what a load would. `dtype` is the one to serve floats in; None means as stored."""
    served = adapted_of(checkpoint, options)
    layouts = [info._layout for info in served.catalog.tensors.values()]
    recoded = [
        layout
        for layout in layouts
        if isinstance(layout, Recoded) and layout.delta is not None and layout.role == "codes"
    ]
    fit = fit_of(served, {*catalog_of(checkpoint).tensors, *_made(checkpoint, layouts)}, dtype)
    if not recoded:
        return fit, None
    sums = [sums for layout in recoded for sums in _sums(layout, served.catalog.tensors, options)]
    along, delta, error, size = map(sum, zip(*sums, strict=True))
    kept, added = along / delta if delta else 1.0, math.sqrt(max(0, error) / size) if size else 0.0
    fit = replace(fit, tensors=fit.tensors + len(recoded))
    return fit, Survival(len(recoded), kept, added)


def _made(checkpoint: Checkpoint, layouts: Iterable[object]) -> Iterator[str]:
    """The names that decoding or quantising adds."""
    yield from quantisation_of(checkpoint).weights
    for layout in layouts:
        if isinstance(layout, Recoded) and layout.result is not None:
            yield from layout.result.names


def _sums(
    layout: Recoded, tensors: dict[str, TensorInfo], options: Options
) -> Iterator[tuple[float, float, float, float]]:
    """For each block of rows: change · delta, and the squares of delta, new error and weight."""
    source, result = layout.source, layout.result
    assert result is not None
    true = _values(source)
    before, after = true, _values(_encoded(result, tensors, options))
    if options.quantize:
        scales = result.components["scales"].dtype
        plain = {info.name: info for info in quantised(true, None, options.quantize, scales)}
        before = _values(_encoded(result, plain, options))
    step = max(1, _BLOCK // math.prod(true.shape[1:]))
    for top in range(0, true.shape[0], step):
        part = Box((slice(top, min(top + step, true.shape[0]), 1), *Box.whole(true.shape)[1:]))
        old, new = (_load(true, part, delta, options) for delta in (None, layout.delta))
        was, now = (_load(info, part, None, options) for info in (before, after))
        delta, error = new - old, _dot(now - new) - _dot(was - old)
        yield _dot(now - was, delta), _dot(delta), error, _dot(old)


def _encoded(weight: Encoded, tensors: dict[str, TensorInfo], options: Options) -> Encoded:
    """The weight, with the codes and scales that a load of these tensors gives."""
    names = {role: component.info.name for role, component in weight.components.items()}
    loaded = Executor().load([make_move(n, tensors[n]) for n in names.values()], options)
    components = {
        role: replace(weight.components[role], info=in_memory(name, loaded[name]))
        for role, name in names.items()
    }
    return replace(weight, components=components)


def _values(weight: Encoded) -> TensorInfo:
    if weight.encoding.element is None:
        return weight.components["codes"].info
    return as_floats(weight, torch.float32)


def _load(info: TensorInfo, part: Box, delta: Delta | None, options: Options) -> torch.Tensor:
    move = make_move("values", info, part=part, delta=delta, dtype=torch.float32)
    return Executor().load([move], options)["values"].flatten()


def _dot(first: torch.Tensor, second: torch.Tensor | None = None) -> float:
    return float((first * (first if second is None else second)).sum())
