"""load_into: matches a checkpoint's tensors to a model's, checks it all, and only then writes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from ..bits import same_bits
from ..catalog import Catalog, NameIndex, TensorInfo, in_memory
from ..delta import Delta
from ..devices import HOST
from ..dtypes import CASTABLE, dtype_name
from ..errors import MismatchError, WeightLoaderError, format_names, quote, suggest
from .destinations import Destinations
from .jobs import Job, make_job, stored_dtype
from .options import Options
from .overlap import overlapping
from .run import load, releasing, run
from .selection import part_for, rename, select


@dataclass(frozen=True)
class LoadReport:
    """What `load_into` did. Names are the model's, that is, after `rename`."""

    loaded: list[str]
    missing: list[str]  # in the model and within the selection, but not in the checkpoint
    unexpected: list[str]  # selected from the checkpoint, but not in the model
    mismatched: list[str]  # skipped, because the shape or the kind of dtype does not fit


@dataclass(frozen=True)
class Match:
    """Which checkpoint tensor goes to which of the model's."""

    source: str
    pairs: dict[str, TensorInfo]  # by the model's name, in read order
    unexpected: list[str]
    beside: set[str]  # those of them that are no part of a model, such as an optimizer's state
    expected: list[str]  # the model's names that the selection covers


def match(catalog: Catalog, model: Destinations, options: Options) -> Match:
    selected = select(catalog, options)
    infos, names = rename(selected, options)
    pairs = dict(zip(names, infos, strict=True))
    skipped = {info.name for info in selected} - {info.name for info in infos}
    tensors = model.tensors | model.transient
    covered = [
        name
        for name in _under_prefixes(list(tensors), pairs, options)
        if name in pairs or _is_named(name, tensors[name], catalog, options)
    ]
    beside = {name for file in catalog.files for name in file.beside}
    return Match(
        catalog.name,
        {name: info for name, info in pairs.items() if name in model.tensors},
        [name for name in names if name not in model.tensors],
        {name for name, info in pairs.items() if info.name in beside},
        [name for name in covered if name not in skipped],
    )


def _is_named(name: str, tensor: torch.Tensor, catalog: Catalog, options: Options) -> bool:
    """Whether `names` would take a tensor of the model, if the checkpoint had it."""
    if options.names is None:
        return True
    # A predicate knows the checkpoint's names, and `rename` cannot be run backwards.
    if not callable(options.names) or options.rename or name in catalog.tensors:
        return False
    try:
        return bool(options.names(in_memory(name, tensor)))
    except LookupError:  # it looks names up in a table of the checkpoint's
        return False


def _under_prefixes(names: list[str], pairs: dict[str, TensorInfo], options: Options) -> list[str]:
    if options.prefixes is None:
        return names
    # Prefixes are the checkpoint's. Where `rename` changed what they match, follow it.
    prefixes = set() if options.rename else set(options.prefixes)
    if options.rename:
        new_name = {info.name: name for name, info in pairs.items()}
        stored = NameIndex(new_name)
        for prefix in options.prefixes:
            for old in stored.under(prefix):
                new, rest = new_name[old], old[len(prefix) :]
                renamed_head = ("." + new).removesuffix(rest)[1:] if prefix else ""
                prefixes.add(renamed_head)
    index = NameIndex(names)
    covered = {name for prefix in prefixes for name in index.under(prefix)}
    return [name for name in names if name in covered]


def fill(
    found: Match,
    model: Destinations,
    options: Options,
    *,
    strict: bool,
    skip_mismatch: bool,
    deltas: Mapping[str, Delta] | None = None,
) -> LoadReport:
    """`deltas` goes by the model's names."""
    jobs, misfits = _make_jobs(found, model, options, deltas or {})
    tied_with = {name: names for names in model.ties() for name in names}
    filled = {twin for name in jobs for twin in tied_with.get(name, [name])}
    excused = filled | {twin for name in misfits for twin in tied_with.get(name, [name])}
    missing = [name for name in found.expected if name in model.tensors and name not in excused]
    if misfits and not skip_mismatch:
        raise _misfit_error(found, misfits)
    if strict:
        _check_strictly(found, model, missing, filled)
    chosen = _one_for_each_tie(list(jobs.values()), tied_with, options)
    if shared := overlapping({job.name: job.into for job in chosen if job.into is not None}):
        raise MismatchError(
            f"The destinations {format_names(shared)} overlap, so one would overwrite another. "
            "Check the offsets of those views. Nothing was loaded."
        )

    left = dict.fromkeys(twin for job in chosen for twin in tied_with.get(job.name, [job.name]))
    loaded = list(left)
    with releasing(run(chosen, options)) as results:
        try:
            for finished, tensors in results:
                for job, tensor in zip(finished, tensors, strict=True):
                    names = tied_with.get(job.name, [job.name])
                    if job.into is None:
                        model.replace(names, tensor)
                    for name in names:
                        del left[name]
        except WeightLoaderError as error:
            error.args = (
                f"{error} The model is half loaded: {len(left):,} of {len(loaded):,} tensors are "
                f"not loaded, and may be partly overwritten: {format_names(left, 1000)}.",
            )
            raise
    return LoadReport(loaded, missing, found.unexpected, list(misfits))


def _make_jobs(
    found: Match, model: Destinations, options: Options, deltas: Mapping[str, Delta]
) -> tuple[dict[str, Job], dict[str, str]]:
    jobs, misfits = {}, {}
    for name, info in found.pairs.items():
        model.check_writable(name)
        target, part, delta = model.tensors[name], part_for(info, options), deltas.get(name)
        dtype = options.dtype_for(info, target.dtype) if target.is_meta else target.dtype
        shape = info.shape if delta is None or delta.base is None else tuple(delta.base.shape)
        shape = shape if part is None else part.shape
        if shape != target.shape:
            misfits[name] = f"has shape {list(shape)}, but the model's has {list(target.shape)}"
        elif cause := _dtype_misfit(info, target.dtype, options):
            misfits[name] = cause
        else:
            into, device = None if target.is_meta else target, options.device or HOST
            jobs[name] = make_job(
                name, info, part=part, delta=delta, dtype=dtype, device=device, into=into
            )
    on_meta = any(model.tensors[name].is_meta for name in found.pairs)
    if not on_meta and (options.dtype is not None or options.device is not None):
        raise ValueError(
            "dtype and device apply only to tensors on the meta device, and there are none: each "
            "destination keeps its own. Move the model first, with model.to(...)."
        )
    return jobs, misfits


def _dtype_misfit(info: TensorInfo, dtype: torch.dtype, options: Options) -> str | None:
    stored = stored_dtype(info)
    if stored is dtype or CASTABLE.keys() >= {stored, dtype}:
        return None
    cause = f"is {dtype_name(stored)}, but the model's is {dtype_name(dtype)}"
    if any(kind.is_floating_point or kind.is_complex for kind in (stored, dtype)):
        return f"{cause}, and a quantised or integer tensor is never converted to or from a float"
    values = _peek([make_job(info.name, info)], options)[0]
    converted = values.to(dtype)
    fits = torch.equal(converted.to(stored), values) and torch.equal(
        converted.double(), values.double()
    )
    return None if fits else f"{cause}, which cannot hold its values"


def _peek(jobs: Sequence[Job], options: Options) -> list[torch.Tensor]:
    """Loads to the host, for a check."""
    aside = [replace(job, into=None, device=HOST) for job in jobs]
    return list(load(aside, replace(options, progress=False, group=None, io="mmap")).values())


def _one_for_each_tie(
    jobs: list[Job], tied_with: dict[str, list[str]], options: Options
) -> list[Job]:
    chosen: dict[str, Job] = {}
    for job in jobs:
        first = chosen.setdefault(tied_with.get(job.name, [job.name])[0], job)
        if first is not job and not same_bits(*_peek([first, job], options)):
            files = " and ".join(dict.fromkeys((first.info.file, job.info.file)))
            raise MismatchError(
                f"The model ties {quote(first.name)} to {quote(job.name)}, but they are stored "
                f"with different values, in {files}. Untie them, or skip one with rename."
            )
    return list(chosen.values())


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


def _check_strictly(
    found: Match, model: Destinations, missing: list[str], filled: set[str]
) -> None:
    problems = []
    if missing:
        problems.append(f"It lacks {format_names(missing)}, which the model has.")
    if unexpected := [name for name in found.unexpected if name not in found.beside]:
        nearest = suggest(unexpected[0], missing or model.tensors)
        problems.append(f"It has {format_names(unexpected)}, which the model lacks. {nearest}")
    tensors, absent = model.tensors | model.transient, set(missing)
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
