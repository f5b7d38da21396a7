"""What the engines' loaders share: the files, the extra config's `lora`, and the log line."""

import logging
import os
import time
from collections.abc import Iterable

import torch
from torch import nn

from ...checkpoint import Checkpoint, stored_of
from ...checkpoint import open as open_checkpoint
from ...errors import format_bytes
from ...lora.mixing import deltas_for
from ...plan.options import LoadOptions, Options
from ...sources import shown
from .folders import named_as_in_folder
from .placement import Placement
from .protocol import Mix
from .rank import ATTRIBUTE, Rank, opened
from .reloading import fusing
from .settings import NAME, Settings


def attach_rank(model: nn.Module, model_path: str, settings: Settings) -> Rank:
    # Kept on the host unless asked: an engine gives what the GPU has left to its cache.
    keep = "host" if settings.lora and settings.keep == "auto" else settings.keep
    setattr(model, ATTRIBUTE, rank := Rank(model_path, keep, settings.reading))
    return rank


def open_files(files: Iterable[str], index: str | None) -> Checkpoint:
    """The files that the engine has found. `index` may list them."""
    first, *others = sorted(files)
    if index is not None and others and os.path.exists(index):
        return open_checkpoint(index)
    return open_checkpoint(first, overlays=others)


def fusion(
    rank: Rank, checkpoint: Checkpoint, mix: Mix, dtype: torch.dtype, can_untie: bool = False
) -> LoadOptions:
    """Where no swap will follow, `lora` is fused on the way in and no base is kept."""
    if not mix:
        return {}
    adapters, base = opened(named_as_in_folder(mix)), stored_of(checkpoint).base
    strengths = [(one.adapter, one.strength) for one in adapters]
    if can_untie and base.ties.broken_by(deltas_for(strengths, base)):
        return {}  # the engine would pass over the head, but a swap can untie it
    rank.fused_on_load = adapters
    return fusing(checkpoint, adapters, dtype)


def allow_swaps(rank: Rank, lora: Mix, placement: Placement) -> None:
    """The end of a start. `lora` is swapped in, unless it is fused already."""
    if rank.fused_on_load:
        rank.refusal = (
            "The extra config's lora was fused as the model loaded, and the base was not kept. "
            'To swap, add "keep" to the extra config.'
        )
        return
    rank.placement = placement
    if lora:
        rank.stage(named_as_in_folder(lora))
        rank.commit()
        rank.settle()


def log_load(
    logger: logging.Logger,
    device: torch.device,
    origin: str,
    checkpoint: Checkpoint,
    options: Options,
    started: float,
) -> None:
    wanted = filter(options.names, checkpoint.values()) if callable(options.names) else None
    size = sum(info.nbytes for info in wanted or checkpoint.values())
    seconds, read = time.perf_counter() - started, sum(options.tally.paths().values())
    logger.info(
        "%s loaded %s from %s onto %s in %.2f s (%.2f GB/s); this rank read %s (%s)",
        *(NAME, format_bytes(size), shown(origin), device, seconds),
        *(size / seconds / 1e9, format_bytes(read), options.tally),
    )
