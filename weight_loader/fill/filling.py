"""load_into: checks every matched tensor against the model's, and only then writes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from ..bits import same_bits
from ..catalog import Memory, in_memory
from ..delta import Delta
from ..devices import HOST
from ..errors import MismatchError, WeightLoaderError, format_names
from ..execute.executor import Executor, releasing
from ..plan.moves import Move, Moves, make_move, stored_dtype, warn_of_lost_scales
from ..plan.options import Options
from ..plan.selection import part_for
from ..target import Ties
from ..target.overlap import overlapping
from ..target.recording import storage_key
from .hooks import split_off_hooked
from .match import Match
from .misfits import (
    UNTOUCHED,
    are_integers,
    check_strictly,
    misfit,
    misfit_error,
    overflow,
    tie_error,
)
from .own_code import TOUCHED, Filled, run_own_code


@dataclass(frozen=True)
class LoadReport:
    """What `load_into` did. Names are the model's, that is, after `rename`."""

    loaded: list[str]
    missing: list[str]  # in the model and within the selection, but not in the checkpoint
    unexpected: list[str]  # selected from the checkpoint, but not in the model
    mismatched: list[str]  # skipped, because the shape or the kind of dtype does not fit


def fill(
    executor: Executor,
    found: Match,
    deltas: Mapping[str, Delta],
    options: Options,
    strict: bool,
    skip_mismatch: bool,
) -> LoadReport:
    """`deltas` goes by the model's names."""
    model, ties = found.target, found.target.ties
    found, hooked = split_off_hooked(found, strict)
    is_for_hooked = hooked and _has_meta(hooked.found, hooked.found.expected)
    if is_for_hooked and not _has_meta(found, found.pairs):
        moves, misfits = make_moves(found, replace(options, dtype=None, device=None), deltas)
    else:
        moves, misfits = make_moves(found, options, deltas)
    loaded = ties.with_twins(moves)
    excused = {*loaded, *ties.with_twins(misfits)}
    missing = [name for name in found.expected if name in model.tensors and name not in excused]

    def check(part: Match, result: Filled, said: str) -> None:
        if result.misfits and not skip_mismatch:
            raise misfit_error(part, result.misfits, said)
        if strict:
            check_strictly(part, result.missing, result.unexpected, set(result.loaded), said)

    check(found, Filled(loaded, missing, found.unexpected, misfits), UNTOUCHED)
    moves = one_for_each_tie(moves, ties, options)
    if shared := overlapping({n: model.views[n] for n in moves if not model.views[n].is_meta}):
        raise MismatchError(
            f"The destinations {format_names(shared)} overlap, so one would overwrite another. "
            "Check the offsets of those views. Nothing was loaded."
        )

    every = Moves.of(_apart([move for parts in moves.values() for move in parts]))
    warn_of_lost_scales(every, options, found.catalog)
    own = Filled()
    if hooked is not None:
        check_own = partial(check, hooked.found, said=TOUCHED)
        own = run_own_code(executor, hooked, deltas, options, check_own)
    name_of = {move.name: name for name, parts in moves.items() for move in parts}
    left, arrived = dict.fromkeys(loaded), defaultdict(list)
    with releasing(executor.run(every, options)) as results:
        try:
            for finished, tensors in results:
                for finished_name, tensor in zip(finished, tensors, strict=True):
                    arrived[name := name_of[finished_name]].append(tensor)
                    if len(arrived[name]) < len(moves[name]):
                        continue
                    values = arrived.pop(name)
                    if moves[name][0].into is None:
                        model.materialise(ties.of(name), values)
                    for twin in ties.of(name):
                        del left[twin]
        except WeightLoaderError as error:
            error.args = (
                f"{error} The model is half loaded: {len(left):,} of {len(loaded):,} tensors are "
                f"not loaded, and may be partly overwritten: {format_names(left, 1000)}.",
            )
            raise
    return LoadReport(
        loaded + own.loaded,
        missing + own.missing,
        found.unexpected + own.unexpected,
        [*misfits, *own.misfits],
    )


def _apart(moves: list[Move]) -> list[Move]:
    """Copies each source that lies in the model, where another move could overwrite it first."""
    sources = {m: m.info._file.tensor for m in moves if isinstance(m.info._file, Memory)}
    own = {storage_key(m.into) for m in moves if m.into is not None} if sources else set()
    for move, source in sources.items():
        decode, into = move.info._layout, move.into
        if not callable(decode) or storage_key(source) not in own:
            continue
        if into is None or into.dtype is not source.dtype or not into.is_set_to(source):
            move.info = in_memory(move.info.name, decode().clone())
    return moves


def _has_meta(found: Match, names: Iterable[str]) -> bool:
    views = found.target.views
    return any(name in views and views[name].is_meta for name in names)


def make_moves(
    found: Match, options: Options, deltas: Mapping[str, Delta]
) -> tuple[dict[str, list[Move]], dict[str, str]]:
    """For each of the model's names, a move for each box that it wants, or why it does not fit."""
    model, moves, misfits = found.target, {}, {}
    for name, info in found.pairs.items():
        model.check_writable(name)
        if info.shape == (1,) and model.is_module and not model.tensors[name].dim():
            # As torch 0.3 saved a scalar, which load_state_dict still takes.
            info = in_memory(info.name, _peek([make_move(name, info)], options)[0][0])
        tensor, part, delta = model.tensors[name], part_for(info, options), deltas.get(name)
        is_meta = model.views[name].is_meta
        dtype = options.dtype_for(info, tensor.dtype) if is_meta else tensor.dtype
        shape = info.shape if delta is None or delta.base is None else tuple(delta.base.shape)
        recorded, box = model.boxes.get(name, (None, None))
        if box is not None and part is not None:
            raise ValueError("a recording knows its own parts, so it takes no slices")
        if recorded is not None and recorded.shape != shape:
            misfits[name] = f"has shape {list(shape)}, but was loaded as {list(recorded.shape)}"
            continue
        part = part if box is None or box.shape == shape else box
        shape = shape if part is None else part.shape
        cause = misfit(shape, stored := stored_dtype(info), tensor)
        if not cause and are_integers(stored, tensor.dtype):
            cause = overflow(_peek([make_move(info.name, info)], options)[0], tensor.dtype)
        if cause:
            misfits[name] = cause
        else:
            moves[name] = [
                make_move(
                    f"{name}[{number}]" if number else name,
                    info,
                    part=part.narrow(box) if part and box else part or box,
                    delta=delta,
                    dtype=dtype,
                    device=options.device or model.home(name),
                    into=None if is_meta else view,
                )
                for number, (box, view) in enumerate(model.parts(name))
            ]
    is_placed = options.dtype is not None or options.device is not None
    if is_placed and not _has_meta(found, found.pairs):
        raise ValueError(
            "dtype and device apply only to tensors on the meta device, and there are none: each "
            "destination keeps its own. Move the model first, with model.to(...)."
        )
    return moves, misfits


def _peek(moves: Sequence[Move], options: Options) -> list[torch.Tensor]:
    """Loads to the host, for a check."""
    aside = [replace(move, into=None, device=HOST) for move in moves]
    return list(Executor().load(aside, replace(options.alone(), io="mmap")).values())


def one_for_each_tie(
    moves: dict[str, list[Move]], ties: Ties, options: Options
) -> dict[str, list[Move]]:
    repeats = ties.repeats(moves)
    for name, first in repeats.items():
        for pair in zip(moves[first], moves[name], strict=True):
            if not same_bits(*_peek(pair, options)):
                raise tie_error(first, name, [move.info.file for move in pair])
    return {name: own for name, own in moves.items() if name not in repeats}
