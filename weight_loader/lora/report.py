"""What the command says of an adapter: what it holds, and how well it survives being fused."""

import math
from collections import Counter
from collections.abc import Collection
from contextlib import closing
from dataclasses import dataclass, replace

import torch

from ..delta import Delta
from ..dtypes import dtype_name
from ..execute import Executor
from ..plan.moves import make_move, stored_dtype
from ..plan.options import parse_options
from .adapter import Adapter, Factors
from .loading import AdaptedCatalog

# Above this share of a delta lost to rounding, users should hear of it.
LARGE_LOSS = 0.1
_BLOCK = 1 << 20  # elements


@dataclass(frozen=True)
class Description:
    source: str
    title: str
    dialect: str
    base_model: str | None
    targets: list[str]
    ranks: dict[int, int]  # how many modules have each; a stack of experts counts them all
    scales: list[float]
    features: list[str]
    parameters: int
    metadata: dict[str, str]


def describe(adapter: Adapter) -> Description:
    held = adapter._contents
    configs = [factors.config for factors in held.factors if factors.config]
    features = {
        "DoRA": any(factors.magnitude is not None for factors in held.factors),
        "rsLoRA": any(config.use_rslora for config in configs),
        "embeddings": any(factors.is_embedding for factors in held.factors),
        "convolutions": any(factors.down.dim() > 2 for factors in held.factors),
        "lora_bias": any(factors.bias is not None for factors in held.factors),
        "fan_in_fan_out": any(config.fan_in_fan_out for config in configs),
        "target_parameters": any(config.target_parameters for config in configs),
        "replaced tensors": bool(held.replacements),
        "plain differences": bool(held.differences),
        "trainable tokens": bool(held.token_rows),
    }
    tensors = [t for f in held.factors for t in (f.down, f.up, f.bias, f.magnitude)]
    tensors += [found.values for found in held.replacements + held.differences]
    tensors += [rows.values for rows in held.token_rows]
    return Description(
        source=adapter._name,
        title=adapter._title,
        dialect=held.dialect,
        base_model=configs[0].base_model if configs else None,
        targets=adapter.targets,
        ranks=dict(sorted(Counter(len(factors.down) for factors in held.factors).items())),
        scales=sorted({scale for factors in held.factors for scale in _scales(factors)}),
        features=[name for name, present in features.items() if present],
        parameters=sum(tensor.numel() for tensor in tensors if tensor is not None),
        metadata=adapter.metadata,
    )


def _scales(factors: Factors) -> list[float]:
    """None for a pair that may be a parameter's, whose name only the model knows."""
    config = factors.config
    by_name = config and config.target_parameters and (config.rank_pattern or config.alpha_pattern)
    return [] if by_name else [factors.scale(factors.module)]


@dataclass(frozen=True)
class Loss:
    tensor: str
    dtype: str
    share: float  # the rounding error over the change, both as root mean squares


@dataclass(frozen=True)
class Fit:
    tensors: int  # that the adapters change
    untied: list[str]  # names that the checkpoint lacks, and that a load would add
    rounding_loss: float  # as `Loss.share`, over all tensors with factors
    is_large: bool
    worst: list[Loss]


def fit_of(found: AdaptedCatalog, stored: Collection[str], dtype: torch.dtype | None) -> Fit:
    """`stored` has the checkpoint's own names. `dtype` is the one to serve in, if not theirs."""
    adapted, deltas = found.catalog, found.deltas
    infos = [info for name, info in adapted.tensors.items() if name in deltas]
    moves = [
        make_move(
            info.name,
            info,
            delta=None if (base := deltas[info.name].base) is None else Delta(base=base),
        )
        for info in infos
        if deltas[info.name].terms
    ]
    losses, errors, changes = [], 0.0, 0.0
    with closing(Executor().stream(moves, parse_options())) as weights:
        for name, weight in weights:
            target = dtype or stored_dtype(adapted.tensors[name])
            error, change = _squares(weight, deltas[name], target)
            losses.append(Loss(name, dtype_name(target), _share(error, change)))
            errors, changes = errors + error, changes + change
    share = _share(errors, changes)
    untied = [name for name in adapted.tensors if name not in stored]
    worst = sorted(losses, key=lambda loss: (math.isfinite(loss.share), -loss.share))[:5]
    return Fit(len(infos), untied, share, share > LARGE_LOSS, worst)


def _share(error: float, change: float) -> float:
    return math.sqrt(error / change) if change else 0.0


def _squares(weight: torch.Tensor, delta: Delta, dtype: torch.dtype) -> tuple[float, float]:
    """How far the served change is from the true one, and the true one's size: sums of squares."""
    if delta.magnitude is not None:
        delta = replace(delta, base=None).normalised(weight)
    assert delta.up is not None and delta.down is not None
    rank, columns = delta.down.shape[-2:]
    ups, downs = delta.up.view(-1, *delta.up.shape[-2:]), delta.down.view(-1, rank, columns)
    error = change = 0.0
    step = max(1, _BLOCK // columns)
    for matrix, up, down in zip(weight.view(len(ups), -1, columns), ups, downs, strict=True):
        for row in range(0, len(up), step):
            rows = slice(row, row + step)
            before = matrix[rows].double()
            after = torch.addmm(before, up[rows].double(), down.double())
            if delta.row_scale is not None:
                after *= delta.row_scale[rows, None]
            if delta.column_scale is not None:
                after *= delta.column_scale
            served = after.to(dtype).double() - before.to(dtype).double()
            after -= before
            error += float((served - after).square_().sum())
            change += float(after.square_().sum())
    return error, change
