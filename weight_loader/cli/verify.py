"""weight-loader verify"""

import math
import warnings
from contextlib import closing
from dataclasses import asdict
from typing import Annotated, Any

import torch
import typer

from ..bits import is_finite
from ..checkpoint import Checkpoint, config_of
from ..checkpoint import open as open_checkpoint
from ..dtypes import parse_dtype
from ..engines.serving.comparison import check_config, check_values, encoded_like, pair_tensors
from ..errors import WeightLoaderError, format_bytes, format_names, quote
from ..export.hashes import check_hash
from ..formats import read_catalog
from ..lora import is_adapter, open_adapter, open_mix
from ..lora.report import Fit, check_fit
from ..sources import resolve
from ..target.ties import find_embedding
from ..tokenizer import _piece_count
from .arguments import Adapters, AsJson, Revision, Source, parse_adapters
from .output import complain, show_facts, show_json, wants_progress

Facts = list[tuple[str, str]]


def command(
    source: Source,
    lora: Adapters = None,
    dtype: Annotated[
        str | None,
        typer.Option(help="With --lora or --against: the dtype to serve in, if not as stored."),
    ] = None,
    revision: Revision = None,
    as_json: AsJson = False,
    against: Annotated[
        str | None,
        typer.Option(metavar="OLD", help="Check that it can replace this one in a running server."),
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on a warning too.")] = False,
) -> None:
    """Read a whole checkpoint and check it. With --lora, also check that the adapter fits."""
    if dtype is not None and not lora and against is None:
        raise ValueError("--dtype applies only together with --lora or --against")
    served = None if dtype is None else parse_dtype(dtype)
    found: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        location = resolve(source, revision)
        if not lora and against is None and is_adapter(location):
            targets = open_adapter(source, revision=revision).targets
            report: dict[str, Any] = {"source": location.name, "targets": targets}
            facts = [("OK", f"{location.name}: an adapter of {len(targets):,} modules")]
        else:
            opened = Checkpoint(location, read_catalog(location))
            report, facts, found = _check(opened, parse_adapters(lora), served, against)
    found = [*(str(warning.message) for warning in caught), *found]
    for warning in found:
        complain("warning", warning)
    is_ok = not (strict and found)
    if as_json:
        show_json({"ok": is_ok} | report | {"warnings": found})
    elif is_ok:
        show_facts(facts)
    if not is_ok:
        raise WeightLoaderError(f"{location.name} has {len(found)} warning(s), and --strict is on.")


def _check(
    opened: Checkpoint,
    lora: dict[str, float] | None,
    served: torch.dtype | None,
    against: str | None,
) -> tuple[dict[str, Any], Facts, list[str]]:
    """The report as JSON, the same for people, and the warnings."""
    location, mix = opened._location, open_mix(lora)
    fit = check_fit(opened._catalog, location, mix, served) if mix else None
    old = None if against is None else open_checkpoint(against)
    found = _read_everything(opened, old, served)
    checksums = _check_sums(opened)
    found += _tokenizer_warnings(opened)
    if fit is not None and not math.isfinite(fit.rounding_loss):
        found.append(
            f"With the adapter, {quote(fit.worst[0].tensor)} in {location.name} is not finite as "
            f"{fit.worst[0].dtype}. Lower the strength, or serve in bfloat16 or float32."
        )
    elif fit is not None and fit.is_large:
        found.append(
            f"Rounding loses {fit.rounding_loss:.0%} of the adapter's change. "
            "Serve in float16 or float32 to keep more of it."
        )
    size = sum(info.nbytes for info in opened.values())
    read = [info.nbytes for info in opened.values() if info.dtype is not None]
    report = {"source": location.name, "tensors": len(opened), "bytes": size}
    report |= {"checksums": checksums, "lora": fit and asdict(fit)}
    facts = [
        ("OK", f"{location.name}: read {len(read):,} tensors, {format_bytes(sum(read))}"),
        ("Checksums", f"match in {checksums:,} file(s)" if checksums else "none are stored"),
        *(_fit_facts(fit) if fit else ()),
    ]
    if old is not None:
        report["against"] = old._location.name
        facts.append(("Can replace", old._location.name))
    return report, facts, found


def _read_everything(
    opened: Checkpoint, old: Checkpoint | None, served: torch.dtype | None
) -> list[str]:
    """With `old`, whatever an update would refuse is an error."""
    replaced = {}
    if old is not None:
        check_config(config_of(opened), config_of(old), opened._location.name)
        pairs = pair_tensors(encoded_like(opened, old), old)
        replaced = {info.name: old[name] for name, info in pairs.items()}
    not_finite = []
    readable = opened.stream(names=lambda info: info.dtype is not None, progress=wants_progress())
    with closing(readable):
        for name, tensor in readable:
            if not is_finite(tensor):
                not_finite.append(name)
            if old is not None and name in replaced:
                dtype = served or replaced[name].dtype
                check_values(opened[name], tensor, dtype, old, replaced[name].name)
    unread = [name for name, info in opened.items() if info.dtype is None]
    found = {
        "hold NaN or infinity": not_finite,
        "cannot be loaded into torch, and were not read": unread,
    }
    return [
        f"These tensors {what}: {format_names(names)}." for what, names in found.items() if names
    ]


def _check_sums(opened: Checkpoint) -> int:
    """How many files have checksums. One that does not match is an error."""
    count = 0
    for file in opened._catalog.files:
        if file.verify is not None:
            file.verify()
        count += check_hash(file) or file.verify is not None
    return count


def _tokenizer_warnings(opened: Checkpoint) -> list[str]:
    embedding = find_embedding(opened)
    pieces = None if embedding is None else _piece_count(opened._location.folder)
    if embedding is None or pieces is None or pieces <= opened[embedding].shape[0]:
        return []
    return [
        f"The tokenizer has {pieces:,} pieces, but the embedding {quote(embedding)} has only "
        f"{opened[embedding].shape[0]:,} rows. They may belong to different models."
    ]


def _fit_facts(fit: Fit) -> Facts:
    facts = [
        ("Adapter", f"fits, and changes {fit.tensors:,} tensors"),
        ("Rounded away", f"{fit.rounding_loss:.1%} of the delta (root mean square)"),
        *(
            ("  at worst", f"{loss.share:.1%} in {loss.tensor} ({loss.dtype})")
            for loss in fit.worst[:1]
        ),
    ]
    return [*facts, ("Unties", ", ".join(fit.untied))] if fit.untied else facts
