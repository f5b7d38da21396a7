"""load_into: checks every matched tensor against the model's, and only then writes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from ..bits import same_bits
from ..catalog import TensorInfo
from ..delta import Delta
from ..devices import HOST
from ..dtypes import CASTABLE, dtype_name
from ..errors import LEFT_EMPTY, MismatchError, WeightLoaderError, format_names, quote, suggest
from ..execute.executor import Executor, releasing
from ..plan.moves import Move, Moves, make_move, stored_dtype, warn_of_lost_scales
from ..plan.options import Options
from ..plan.selection import part_for
from ..target import Ties
from ..target.overlap import overlapping
from .match import Match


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
    moves, misfits = make_moves(found, options, deltas)
    loaded = ties.with_twins(moves)
    excused = {*loaded, *ties.with_twins(misfits)}
    missing = [name for name in found.expected if name in model.tensors and name not in excused]
    if misfits and not skip_mismatch:
        raise _misfit_error(found, misfits)
    if strict:
        _check_strictly(found, missing, set(loaded))
    moves = one_for_each_tie(moves, ties, options)
    if shared := overlapping({n: model.views[n] for n in moves if not model.views[n].is_meta}):
        raise MismatchError(
            f"The destinations {format_names(shared)} overlap, so one would overwrite another. "
            "Check the offsets of those views. Nothing was loaded."
        )

    every = Moves.of(move for own in moves.values() for move in own)
    warn_of_lost_scales(every, options, found.catalog)
    name_of = {move.name: name for name, own in moves.items() for move in own}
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
    model.set_extra_states()
    return LoadReport(loaded, missing, found.unexpected, list(misfits))


def make_moves(
    found: Match, options: Options, deltas: Mapping[str, Delta]
) -> tuple[dict[str, list[Move]], dict[str, str]]:
    """For each of the model's names, a move for each box that it wants, or why it does not fit."""
    model, moves, misfits = found.target, {}, {}
    for name, info in found.pairs.items():
        model.expect_extra_state(name, info.shape, info.dtype)
        model.check_writable(name)
        tensor, part, delta = model.tensors[name], part_for(info, options), deltas.get(name)
        is_meta = model.views[name].is_meta
        dtype = options.dtype_for(info, tensor.dtype) if is_meta else tensor.dtype
        shape = info.shape if delta is None or delta.base is None else tuple(delta.base.shape)
        shape = shape if part is None else part.shape
        if info.shape == (0,) and tensor.numel():
            misfits[name] = LEFT_EMPTY
        elif shape != tensor.shape:
            misfits[name] = f"has shape {list(shape)}, but the model's has {list(tensor.shape)}"
        elif cause := _dtype_misfit(info, tensor.dtype, options):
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
    on_meta = any(model.views[name].is_meta for name in found.pairs)
    if not on_meta and (options.dtype is not None or options.device is not None):
        raise ValueError(
            "dtype and device apply only to tensors on the meta device, and there are none: each "
            "destination keeps its own. Move the model first, with model.to(...)."
        )
    return moves, misfits


def _dtype_misfit(info: TensorInfo, dtype: torch.dtype, options: Options) -> str | None:
    stored = stored_dtype(info)
    if stored is dtype or CASTABLE.keys() >= {stored, dtype}:
        return None
    cause = f"is {dtype_name(stored)}, but the model's is {dtype_name(dtype)}"
    if any(kind.is_floating_point or kind.is_complex for kind in (stored, dtype)):
        return f"{cause}, and a quantised or integer tensor is never converted to or from a float"
    values = _peek([make_move(info.name, info)], options)[0]
    converted = values.to(dtype)
    fits = torch.equal(converted.to(stored), values) and torch.equal(
        converted.double(), values.double()
    )
    return None if fits else f"{cause}, which cannot hold its values"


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
                files = " and ".join(dict.fromkeys(move.info.file for move in pair))
                raise MismatchError(
                    f"The model ties {quote(first)} to {quote(name)}, but they are stored with "
                    f"different values, in {files}. Untie them, or skip one with rename."
                )
    return {name: own for name, own in moves.items() if name not in repeats}


def _misfit_error(found: Match, misfits: dict[str, str]) -> MismatchError:
    shown = [
        f"{quote(found.pairs[name].name)} in {found.pairs[name].file} {cause}"
        for name, cause in list(misfits.items())[:5]
    ]
    more = f"; and {len(misfits) - len(shown):,} more" if len(misfits) > len(shown) else ""
    return MismatchError(
        f"{'; '.join(shown)}{more}. Nothing was loaded. Check the model's config, or pass "
        "skip_mismatch=True to load the rest."
    )


def _check_strictly(found: Match, missing: list[str], filled: set[str]) -> None:
    model, problems = found.target, []
    if missing:
        problems.append(f"It lacks {format_names(missing)}, which the model has.")
    if unexpected := [name for name in found.unexpected if name not in found.beside]:
        nearest = suggest(unexpected[0], missing or model.whole().tensors)
        problems.append(f"It has {format_names(unexpected)}, which the model lacks. {nearest}")
    tensors, absent = model.views | model.transient, set(missing)
    on_meta = [
        n for n in found.expected if tensors[n].is_meta and n not in filled and n not in absent
    ]
    if on_meta:
        problems.append(
            f"It would leave {format_names(on_meta)} on the meta device. Build such buffers on a "
            "real device, as accelerate's init_empty_weights() does."
        )
    if problems:
        raise MismatchError(
            f"{found.source} does not fit the model. {' '.join(problems)} Nothing was loaded. Map "
            "the names with rename=, or pass strict=False."
        )
