"""weight-loader verify"""

import math
import warnings
from contextlib import closing
from dataclasses import asdict
from typing import Annotated, Any, cast

import torch
import typer

from ..bits import is_finite
from ..checkpoint import Checkpoint, config_of
from ..checkpoint import open as open_checkpoint
from ..dtypes import parse_dtype
from ..engines.serving.comparison import (
    check_config,
    check_ties,
    check_values,
    encoded_like,
    pair_tensors,
)
from ..errors import WeightLoaderError, format_bytes, format_count, format_names, quote
from ..export.hashes import check_hash
from ..formats import read_catalog
from ..lora import is_adapter, open_adapter, open_mix
from ..lora.report import Fit
from ..plan.options import LoadOptions, parse_options
from ..sources import resolve
from ..survival import Survival, check_fit
from ..target.ties import find_embedding
from ..tokenizer import _piece_count
from .arguments import Adapters, AsJson, Dequantize, Quantize, Revision, Source, parse_adapters
from .output import complain, show_facts, show_json, wants_progress, with_flags

Facts = list[tuple[str, str]]
_MOST_LOST = 0.15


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
    dequantize: Dequantize = False,
    quantize: Quantize = None,
) -> None:
    """Read a whole checkpoint and check it. With --lora, also check that the adapter fits."""
    if dtype is not None and not lora and against is None:
        raise ValueError("--dtype applies only together with --lora or --against")
    if against is not None and (dequantize or quantize):
        raise ValueError(
            "--against finds the encoding itself; leave out --quantize and --dequantize"
        )
    recoding = LoadOptions(dequantize=dequantize, quantize=cast(Any, quantize))
    served = None if dtype is None else parse_dtype(dtype)
    found: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        location = resolve(source, revision)
        if not lora and against is None and is_adapter(location):
            targets = open_adapter(source, revision=revision).targets
            report: dict[str, Any] = {"source": location.name, "targets": targets}
            facts = [
                ("OK", f"{location.name}: an adapter of {format_count(len(targets), 'module')}")
            ]
        else:
            opened = Checkpoint(location, read_catalog(location))
            report, facts, found = _check(opened, parse_adapters(lora), served, against, recoding)
    found = [*(str(warning.message) for warning in caught), *found]
    for warning in found:
        complain("warning", warning)
    is_ok = not (strict and found)
    if as_json:
        show_json({"ok": is_ok} | report | {"warnings": list(map(with_flags, found))})
    elif is_ok:
        show_facts(facts)
    if not is_ok:
        raise WeightLoaderError(f"{location.name} has {len(found)} warning(s), and --strict is on.")


def _check(
    opened: Checkpoint,
    lora: dict[str, float] | None,
    served: torch.dtype | None,
    against: str | None,
    recoding: LoadOptions,
) -> tuple[dict[str, Any], Facts, list[str]]:
    """The report as JSON, the same for people, and the warnings."""
    location, mix = opened._location, open_mix(lora)
    options = parse_options(None, recoding | {"lora": dict(mix)})
    fit, survival = check_fit(opened, options, served) if mix else (None, None)
    old = None if against is None else open_checkpoint(against)
    found = _read_everything(opened, old, served, recoding)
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
    if survival is not None and abs(survival.kept - 1) > _MOST_LOST:
        found.append(
            f"The quantised weights keep {survival.kept:.0%} of the adapter's change. Fuse it into "
            "the unquantised model with --quantize, or serve it unfused."
        )
    size = sum(info.nbytes for info in opened.values())
    read = [info.nbytes for info in opened.values() if info.dtype is not None]
    report = {"source": location.name, "tensors": len(opened), "bytes": size}
    lora_report = fit and asdict(fit) | {"quantised": survival and asdict(survival)}
    report |= {"checksums": checksums, "lora": lora_report}
    facts = [
        (
            "OK",
            f"{location.name}: read {format_count(len(read), 'tensor')}, {format_bytes(sum(read))}",
        ),
        ("Checksums", f"match in {checksums:,} file(s)" if checksums else "none are stored"),
        *(_fit_facts(fit, survival) if fit else ()),
    ]
    if old is not None:
        report["against"] = old._location.name
        facts.append(("Can replace", old._location.name))
    return report, facts, found


def _read_everything(
    opened: Checkpoint, old: Checkpoint | None, served: torch.dtype | None, recoding: LoadOptions
) -> list[str]:
    """With `old`, whatever an update would refuse is an error."""
    replaced = {}
    if old is not None:
        check_config(config_of(opened), config_of(old), opened._location.name)
        pairs = pair_tensors(encoded_like(opened, old), old)
        check_ties(opened, old)
        replaced = {info.name: old[name] for name, info in pairs.items()}
    not_finite = []
    options = LoadOptions(names=lambda info: info.dtype is not None, progress=wants_progress())
    readable = opened.stream(**options | recoding)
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


def _fit_facts(fit: Fit, survival: Survival | None) -> Facts:
    facts = [("Adapter", f"fits, and changes {format_count(fit.tensors, 'tensor')}")]
    if fit.worst or survival is None:
        facts.append(("Rounded away", f"{fit.rounding_loss:.1%} of the delta (root mean square)"))
    for loss in fit.worst[:1]:
        facts.append(("  at worst", f"{loss.share:.1%} in {loss.tensor} ({loss.dtype})"))
    if survival is not None:
        facts += [
            (
                "Survives",
                f"{survival.kept:.1%} of the delta, in {survival.weights:,} quantised weights",
            ),
            ("Added error", f"{survival.added_error:.2%} of those weights (root mean square)"),
        ]
    return [*facts, ("Unties", ", ".join(fit.untied))] if fit.untied else facts
