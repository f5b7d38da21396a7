"""Checks a new checkpoint against a live model by names, shapes and dtypes, and makes its moves."""

import re
import warnings
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

import torch

from ..catalog import Catalog, TensorInfo
from ..dtypes import CASTABLE
from ..errors import MismatchError, format_names, quote, suggest
from ..fill.filling import make_moves, one_for_each_tie
from ..fill.hooks import split_off_hooked
from ..fill.match import Match, Matcher
from ..fill.misfits import has_companions
from ..layouts import Quantisation
from ..plan.moves import Move
from ..plan.options import Options
from ..recoding import decoded
from ..target import Target
from ..target.names import locate
from ..target.transformers import is_left_over
from .encodings import UNCHANGED, check_encoding, quantised_like
from .parts import Parts

# Buffers that older libraries saved, and that every model now computes from its config.
COMPUTED = re.compile(
    r"(.*\.)?(rotary_emb\.(inv_freq|cos_cached|sin_cached)|position_ids|masked_bias"
    r"|attn\.bias|attention\.bias)"
)
_CODES = ("weight", "qweight", "weight_packed")


def match(
    catalog: Catalog,
    quantisation: Quantisation,
    model: Target,
    parts: Parts,
    options: Options,
    partial: bool,
) -> tuple[list[Move], dict[str, TensorInfo]]:
    """A move into each view that changes, and the stored tensor for each of the model's names."""
    unused = {name for name in model.tensors if is_left_over(model.owner(name), name)}
    if quantisation.can_be_decoded and (unused or parts.quantised.is_held_decoded):
        catalog = replace(catalog, tensors=decoded(catalog.tensors, quantisation, torch.float32))
    found = _find(catalog, model, parts, options)
    found = replace(found, pairs=found.pairs | _encoded(found.pairs, quantisation, parts))
    ties = parts.ties if model.is_module else model.ties
    pairs = {name: parts.as_in_base(name, info) for name, info in found.pairs.items()}
    # With a head that an adapter has untied, or that an engine holds apart.
    pairs = {n: info for n, info in parts.ties.spread(pairs).items() if n in model.tensors}
    pairs = model.ties.spread(pairs)
    _check_names(found, pairs, unused, model, parts, partial)
    if hooked := split_off_hooked(found, strict=False)[1]:
        modules = [prefix[:-1] or type(module).__name__ for prefix, module in hooked.roots.items()]
        warnings.warn(
            f"An update copies the stored values, and does not run the load hooks or other loading "
            f"code of {format_names(modules, 3)}. If that matters, call load_into in updating().",
            stacklevel=2,
        )
    if stale := model.replaced(pairs) or [name for name in pairs if model.views[name].is_meta]:
        raise MismatchError(
            f"The model's {format_names(stale, 4)} was replaced or is on the meta device, so an "
            "update would miss it. Change the model only inside updating()."
        )
    moves, misfits = make_moves(replace(found, target=model, pairs=pairs), options, {})
    misfits = parts.resized(pairs) | misfits
    if misfits:
        raise misfit_error({pairs[name]: cause for name, cause in misfits.items()})
    stored_twice = {name: moves[name] for name in found.pairs if name in ties}
    one_for_each_tie(stored_twice, ties, options)
    firsts = [name for name in pairs if model.ties.of(name)[0] == name]
    return [move for name in firsts for move in moves[name]], pairs


def _find(catalog: Catalog, model: Target, parts: Parts, options: Options) -> Match:
    matcher = Matcher(catalog)
    if options.slices is not None:  # they may go by the model's names
        options = replace(options, slices=lambda _: None)
    found = matcher.match(model.model, options)
    absent = [name for name in model.tensors if name not in found.pairs]
    if options.rename or not (absent and found.unexpected):
        return found
    # As for `base`: a checkpoint may name the model's body otherwise.
    moved = locate(found.unexpected, absent, parts.prefix).found
    if not moved:
        return found
    return matcher.match(model.model, replace(options, rename=lambda name: moved.get(name, name)))


def _encoded(
    pairs: dict[str, TensorInfo], quantisation: Quantisation, parts: Parts
) -> dict[str, TensorInfo]:
    """Codes and scales for each of the model's quantised weights that comes as floats."""
    offered = {one.components["codes"].info.name: one for one in quantisation.weights.values()}
    made: dict[str, TensorInfo] = {}
    for weight, views in parts.quantised.weights():
        if (info := pairs.get(views["codes"][0])) is None:
            continue
        if info.name in offered:
            check_encoding(offered[info.name], weight)
        elif info.dtype in CASTABLE and pairs.keys().isdisjoint(views.get("scales", ())):
            components = quantised_like(info, weight)
            made |= {name: one for role, one in components.items() for name in views[role]}
    return made


def _check_names(
    found: Match,
    filled: Collection[str],
    unused: Collection[str],
    model: Target,
    parts: Parts,
    partial: bool,
) -> None:
    missing = [name for name in model.tensors if name not in filled and name not in unused]
    spare = [n for n in found.unexpected if not (n in found.beside or n in model.transient)]
    unexpected = parts.strangers([name for name in spare if not COMPUTED.fullmatch(name)])
    problems = []
    if missing and not partial:
        problems.append(f"It lacks {format_names(missing)}, which the model has.")
    if unexpected:
        nearest = suggest(unexpected[0], missing or model.tensors)
        problems.append(f"It has {format_names(unexpected)}, which the model lacks. {nearest}")
    elif not filled and not found.unexpected:
        problems.append("It holds no tensors.")
    if problems:
        remedy = "Map the names with rename=" if unexpected else "Check that it is complete"
        if has_companions(unexpected):
            remedy += ". If only the source is quantised, pass load(source, dequantize=True)"
        elif unexpected and has_companions(missing):
            remedy += ". If only the model is quantised, quantise the source in the same way first"
        raise MismatchError(
            f"{found.source} does not fit the model. {' '.join(problems)} {UNCHANGED} {remedy}."
        )
    if left := _parted_from_codes(missing, filled):
        raise MismatchError(
            f"{found.source} lacks {format_names(left)}, but has the rest of that quantised "
            f"weight. {UNCHANGED} Send codes and scales together."
        )


def _parted_from_codes(missing: Collection[str], filled: Collection[str]) -> list[str]:
    modules = defaultdict(list)
    for name in (*filled, *missing) if missing else ():
        module, _, leaf = name.rpartition(".")
        if leaf in _CODES or (has_companions([leaf]) and not leaf.startswith("input")):
            modules[module].append(name)
    split = (own for own in modules.values() if own[0] in filled and own[-1] not in filled)
    return [name for own in split for name in own if name not in filled]


def misfit_error(misfits: dict[TensorInfo, str]) -> MismatchError:
    shown = [f"{quote(info.name)} in {info.file} {cause}" for info, cause in misfits.items()][:5]
    more = f"; and {len(misfits) - len(shown):,} more" if len(misfits) > len(shown) else ""
    return MismatchError(
        f"{'; '.join(shown)}{more}. {UNCHANGED} A model of another shape or encoding needs a "
        "fresh start."
    )
