"""Reads and checks a new base while the old one serves. No value of the model changes here."""

from collections.abc import Collection, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace

import torch

from ..bits import is_finite, not_finite
from ..catalog import Memory, TensorInfo, in_memory
from ..devices import HOST, free_memory, host
from ..errors import CheckpointError, DeviceError, quote
from ..execute import Executor
from ..execute.pinned import pinned_like
from ..plan.moves import Move
from ..plan.options import Options
from .encodings import UNCHANGED, as_stored
from .pristine import (
    SHARE_OF_FREE,
    Keep,
    Origin,
    Pristine,
    check_untouched,
    equal_on_disk,
    in_read_order,
    seal_of,
)


@dataclass(frozen=True)
class Side:
    """The base before an update, or the one after it. Both go by the names of its moves."""

    origins: dict[str, Origin]
    infos: dict[str, TensorInfo]  # the tensors of its checkpoint, by the model's names

    @property
    def is_in_memory(self) -> bool:
        return all(origin.is_in_memory for origin in self.origins.values())


def fits_in_memory(size: int, sharers: int) -> bool:
    """`sharers`: how many processes ask the same of this host at once."""
    free = free_memory(HOST)
    return free is None or size * sharers <= free * SHARE_OF_FREE


def stage(
    moves: list[Move], kept: Mapping[str, Origin], keep: Keep, options: Options, sharers: int
) -> dict[str, Origin]:
    """Reads every move once. Returns where the write will find its values.

    That is a GPU with room to spare, or host memory if all of it fits, or else the checkpoint.
    `kept` holds the pristine values of the adapted tensors: their successors stay in memory, or on
    disk, as they did.
    """
    stored = {move.name: Origin(move.info, move.part) for move in moves}
    views = {move.name: move.into for move in moves if move.into is not None}
    own = {view.untyped_storage().data_ptr() for view in views.values()}
    ready = {m.name: t for m in moves if m.name not in kept and (t := _ready(m, own)) is not None}
    rest = in_read_order([move for move in moves if move.name not in ready])
    if keep in ("auto", "device"):
        ready |= _hold_on_gpus(rest, views, kept, options)
    held = rest = [move for move in rest if move.name not in ready]
    if not fits_in_memory(sum(move.nbytes for move in rest), sharers):
        held = [move for move in rest if _must_be_held(move, kept, own)]
    ready |= _hold_on_host(held, options)

    def compare(name: str, values: torch.Tensor) -> None:
        _check_was_not_finite(stored[name].info, values, kept.get(name), views[name], options)

    for name in not_finite(ready):
        compare(name, ready[name])
    origins = stored | {name: Origin(in_memory(name, values)) for name, values in ready.items()}
    passing = [_to_host(move) for move in rest if move.name not in ready]
    with closing(Executor().stream(passing, options)) as stream:
        for name, values in stream:
            if not is_finite(values):
                compare(name, values)
            if name in kept:
                info, part = stored[name].info, stored[name].part
                origins[name] = Origin(as_stored(info), part, seal_of(values))
    check_untouched(origin.info for origin in stored.values())
    return origins


def _source(move: Move) -> torch.Tensor | None:
    return move.info._file.tensor if isinstance(move.info._file, Memory) else None


def _is_models(move: Move, own: Collection[int]) -> bool:
    source = _source(move)
    return source is not None and source.untyped_storage().data_ptr() in own


def _ready(move: Move, own: Collection[int]) -> torch.Tensor | None:
    """The caller's own tensor, if it lies beside its destination and so needs no staging."""
    source, decode = _source(move), move.info._layout
    if source is None or not callable(decode) or _is_models(move, own):
        return None
    if (source.device, move.info.dtype) != (move.device, move.dtype):
        return None
    return decode() if move.part is None else decode()[move.part]


def _must_be_held(move: Move, kept: Mapping[str, Origin], own: Collection[int]) -> bool:
    if move.name in kept:  # the caller's tensors will change again
        return kept[move.name].is_in_memory or _source(move) is not None
    return _is_models(move, own)


def _to_host(move: Move) -> Move:
    return replace(move, into=None, device=HOST)


def _hold_on_gpus(
    moves: list[Move],
    views: Mapping[str, torch.Tensor],
    kept: Mapping[str, Origin],
    options: Options,
) -> dict[str, torch.Tensor]:
    """Where a GPU has room for these and for the snapshot, this costs no more than a load."""
    held: dict[str, torch.Tensor] = {}
    for device in {move.device for move in moves if move.device.type == "cuda"}:
        own = [
            replace(move, into=None)
            for move in moves
            if move.device == device
            and (move.name not in kept or kept[move.name].on_gpu is not None)
        ]
        snapshot = sum(v.nbytes for n, v in views.items() if v.device == device and n not in kept)
        if (
            sum(move.nbytes for move in own) + snapshot
            <= (free_memory(device) or 0) * SHARE_OF_FREE
        ):
            with suppress(DeviceError):  # what is free may lie in fragments
                held |= Executor().load(own, options)
    return held


def _hold_on_host(moves: list[Move], options: Options) -> dict[str, torch.Tensor]:
    """The memory is pinned for what goes on to a GPU."""
    views = {m.name: m.into for m in moves if m.into is not None and m.into.is_cuda and m.nbytes}
    host.check_memory(sum(move.nbytes for move in moves))
    pinned = dict(zip(views, pinned_like(views.values()), strict=True))
    aimed = [replace(move, into=pinned.get(move.name), device=HOST) for move in moves]
    return Executor().load(aimed, options)


def _check_was_not_finite(
    info: TensorInfo,
    values: torch.Tensor,
    pristine: Origin | None,
    view: torch.Tensor,
    options: Options,
) -> None:
    if pristine is not None:
        view = Executor().load([pristine.move("old", view.dtype)], options)["old"]
    check_no_new_nan(info, values, view)


def check_no_new_nan(info: TensorInfo, new: torch.Tensor, old: torch.Tensor | None) -> None:
    """A mask may hold an infinity on purpose, so only one in a new place is refused."""
    new = _comparable(new)
    old = torch.zeros_like(new) if old is None else _comparable(old)
    nans, infinities = new.isnan() & ~old.isnan(), new.isinf() & old.isfinite()
    if (wrong := nans | infinities).any():
        raise CheckpointError(
            f"{quote(info.name)} in {info.file} has {int(wrong.sum()):,} NaN or infinite values "
            f"where the model has none. {UNCHANGED} Check the training run, and that the values "
            "fit the model's dtype."
        )


def _comparable(values: torch.Tensor) -> torch.Tensor:
    values = values.detach().cpu()
    return values.bfloat16() if values.itemsize == 1 else values


def way_back(
    views: Mapping[str, torch.Tensor],
    kept: Mapping[str, Origin],
    on_disk: Mapping[str, Origin],
    options: Options,
    sharers: int,
) -> dict[str, Origin] | None:
    """The base as it is: a snapshot where that fits, or else its checkpoint, compared in full."""
    origins = {name: kept[name] for name in views if name in kept}
    rest = {name: view for name, view in views.items() if name not in origins}
    if not fits_in_memory(sum(view.nbytes for view in rest.values()), sharers):
        in_files = {name: origin for name, origin in on_disk.items() if not origin.is_in_memory}
        origins |= equal_on_disk(rest, in_files, False, options)
        rest = {name: view for name, view in rest.items() if name not in origins}
        if not fits_in_memory(sum(view.nbytes for view in rest.values()), sharers):
            return None
    snapshot = Pristine("auto", options)
    snapshot.keep(rest, {}, strict=False)
    return origins | snapshot.origins


def no_way_back(source: str) -> DeviceError:
    return DeviceError(
        f"The update from {source} would have no way back: host memory has room neither for the "
        "new weights nor for a snapshot of the old, and no base checkpoint holds the model's "
        f"values. {UNCHANGED} Free memory, or keep the model's checkpoint and pass it as base=."
    )
