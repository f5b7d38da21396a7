"""weight-loader verify"""

import math
from contextlib import closing
from dataclasses import asdict
from typing import Annotated, Any

import typer

from ..bits import is_finite
from ..checkpoint import Checkpoint
from ..dtypes import parse_dtype
from ..errors import format_bytes, format_names, quote
from ..export.hashes import check_hash
from ..formats import read_catalog
from ..lora import is_adapter, open_adapter, open_mix
from ..lora.report import Fit, check_fit
from ..sources import resolve
from ..target.ties import find_embedding
from ..tokenizer import _piece_count
from .arguments import Adapters, AsJson, Revision, Source, parse_adapters
from .output import complain, show_facts, show_json, wants_progress


def command(
    source: Source,
    lora: Adapters = None,
    dtype: Annotated[
        str | None, typer.Option(help="With --lora: the dtype to serve in, if not the stored one.")
    ] = None,
    revision: Revision = None,
    as_json: AsJson = False,
) -> None:
    """Read a whole checkpoint and check it. With --lora, also check that the adapter fits."""
    if dtype is not None and not lora:
        raise ValueError("--dtype applies only together with --lora")
    served = None if dtype is None else parse_dtype(dtype)
    location = resolve(source, revision)
    if not lora and is_adapter(location):
        adapter = open_adapter(source, revision=revision)
        if as_json:
            return show_json({"ok": True, "source": location.name, "targets": adapter.targets})
        return show_facts(
            [("OK", f"{location.name}: an adapter of {len(adapter.targets):,} modules")]
        )

    opened = Checkpoint(location, read_catalog(location))
    mix = open_mix(parse_adapters(lora))
    fit = check_fit(opened._catalog, location, mix, served) if mix else None
    warnings = _read_everything(opened)
    checksums = _check_sums(opened)
    warnings += _tokenizer_warnings(opened)
    if fit is not None and not math.isfinite(fit.rounding_loss):
        warnings.append(
            f"With the adapter, {quote(fit.worst[0].tensor)} in {location.name} is not finite as "
            f"{fit.worst[0].dtype}. Lower the strength, or serve in bfloat16 or float32."
        )
    elif fit is not None and fit.is_large:
        warnings.append(
            f"Rounding loses {fit.rounding_loss:.0%} of the adapter's change. "
            "Serve in float16 or float32 to keep more of it."
        )
    for warning in warnings:
        complain("warning", warning)

    size = sum(info.nbytes for info in opened.values())
    read = [info.nbytes for info in opened.values() if info.dtype is not None]
    if as_json:
        report: dict[str, Any] = {"ok": True, "source": location.name, "tensors": len(opened)}
        report |= {"bytes": size, "checksums": checksums, "warnings": warnings}
        return show_json(report | {"lora": fit and asdict(fit)})
    return show_facts(
        [
            ("OK", f"{location.name}: read {len(read):,} tensors, {format_bytes(sum(read))}"),
            ("Checksums", f"match in {checksums:,} file(s)" if checksums else "none are stored"),
            *(_fit_facts(fit) if fit else ()),
        ]
    )


def _read_everything(opened: Checkpoint) -> list[str]:
    readable = opened.stream(names=lambda info: info.dtype is not None, progress=wants_progress())
    with closing(readable):
        not_finite = [name for name, tensor in readable if not is_finite(tensor)]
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


def _fit_facts(fit: Fit) -> list[tuple[str, str]]:
    facts = [
        ("Adapter", f"fits, and changes {fit.tensors:,} tensors"),
        ("Rounded away", f"{fit.rounding_loss:.1%} of the delta (root mean square)"),
        *(
            ("  at worst", f"{loss.share:.1%} in {loss.tensor} ({loss.dtype})")
            for loss in fit.worst[:1]
        ),
    ]
    return [*facts, ("Unties", ", ".join(fit.untied))] if fit.untied else facts
