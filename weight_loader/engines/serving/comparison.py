"""Whether a new checkpoint can take the place of an old one in a running model."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from ...bits import is_finite, same_bits
from ...catalog import TensorInfo, read_order
from ...checkpoint import (
    Checkpoint,
    catalog_of,
    config_of,
    quantisation_of,
    stored_of,
    with_tensors,
)
from ...dtypes import CASTABLE, dtype_name
from ...errors import CheckpointError, MismatchError, format_names, quote
from ...fill.misfits import tie_error
from ...layouts import Quantisation, find, stated_in
from ...live.encodings import UNCHANGED, as_stored, check_encoding, quantised_like
from ...live.matching import COMPUTED, misfit_error
from ...live.staging import check_no_new_nan
from ...target.names import locate
from ...target.transformers import parse_config

Config = Mapping[str, Any]

_QUANTISATION = "quantization_config"
# Fields that only bear on training, on generation's defaults, or on how the files were saved.
_INERT = re.compile(
    r"_.*|(.*_)?version|unsloth.*|transformers\.js_config|name_or_path|architectures|auto_map"
    r"|(torch_)?dtype|use_cache|.*(dropout|pdrop|layerdrop|drop_path).*|initializer_.*|init_std"
    r"|gradient_checkpointing|pretraining_tp|.*loss_coef|aux_loss_alpha|loss_type|return_dict"
    r"|output_(attentions|hidden_states|router_logits|scores)|(bos|eos|pad)_token_id"
    r"|task_specific_params|global_compression_ratio|quantization_status"
    r"|do_sample|temperature|top_p|max_length|repetition_penalty"
)


def check_config(new: Config | None, old: Config | None, source: str) -> None:
    """A checkpoint with no config is judged by its tensors alone."""
    if not new or not old or new == old:
        return
    if not (new.get(_QUANTISATION) and old.get(_QUANTISATION)):  # the tensors will tell
        new, old = ({k: v for k, v in one.items() if k != _QUANTISATION} for one in (new, old))
    if changes := list(_changes(_with_defaults(new), _with_defaults(old), "")):
        raise MismatchError(
            f"The config.json of {source} changes what the model computes: "
            f"{'; '.join(changes[:5])}. {UNCHANGED} Another config needs a fresh start."
        )


def _with_defaults(config: Config) -> Config:
    """As transformers reads it, since its versions spell one setting in several ways."""
    with suppress(ValueError, ImportError):  # a model that it does not know, or no transformers
        return dict(parse_config(config).to_dict())
    return config


def _changes(new: Config, old: Config, path: str) -> Iterator[str]:
    for key in {**old, **new}:
        now, then = new.get(key), old.get(key)
        if now == then or _INERT.fullmatch(str(key)):
            continue
        if isinstance(now, Mapping) and isinstance(then, Mapping):
            yield from _changes(now, then, f"{path}{key}.")
        elif key != "ignore" or sorted(map(str, now or ())) != sorted(map(str, then or ())):
            yield f"{quote(f'{path}{key}')} is {now!r:.100}, but was {then!r:.100}"


def encoded_like(new: Checkpoint, old: Checkpoint) -> Checkpoint:
    """`new`, with codes and scales in place of the floats of each weight that `old` quantises."""
    if not (wanted := quantisation_of(old)).can_be_decoded:
        return new
    offered = quantisation_of(new := _described_like(new, wanted))
    tensors, weights = dict(catalog_of(new).tensors), dict(offered.weights)
    names, before = {**_of_model(new), **weights}, {**old, **wanted.weights}
    for name, key in locate(names, before, stored_of(old).base.prefix).found.items():
        if (weight := wanted.weights.get(key)) is None:
            continue
        if name in weights:
            check_encoding(weights[name], weight)
        elif tensors[name].dtype in CASTABLE:
            made = quantised_like(tensors[name], weight)
            if made["scales"].name not in tensors:  # or else it is neither one thing nor the other
                tensors |= {info.name: info for info in made.values()}
                stored = {r: replace(weight.components[r], info=as_stored(made[r])) for r in made}
                weights[name] = replace(weight, name=name, components=stored, spent=())
    if len(weights) == len(offered.weights):
        return new
    spent = offered.spent.union(*(weight.names for weight in weights.values()))
    in_order = sorted(tensors.values(), key=read_order)
    tensors = {info.name: info for info in in_order}  # so that one pass makes codes and scales
    return with_tensors(new, tensors, replace(offered, weights=weights, spent=spent))


def _described_like(new: Checkpoint, old: Quantisation) -> Checkpoint:
    """Codes that come with no config, as tensors do, mean what the model's mean."""
    is_described = quantisation_of(new).stated or stated_in(config_of(new) or {})
    if is_described or old.stated is None:
        return new
    catalog = catalog_of(new)
    if not (found := find(catalog.name, old.stated, catalog.tensors, {})).can_be_decoded:
        return new
    found = replace(found, rescaled_by=old.rescaled_by, source=old.source)
    return with_tensors(new, catalog.tensors, found)


def pair_tensors(new: Checkpoint, old: Checkpoint) -> dict[str, TensorInfo]:
    """The new tensor for each name that `old` stores. Names, shapes and encodings must agree."""
    before, offered = stored_of(old), _of_model(new)
    located = locate(offered, before.tensors, before.base.prefix)
    pairs = before.base.ties.spread({name: new[key] for key, name in located.found.items()})
    stored = _of_model(old)
    missing = [name for name in stored if name not in pairs and not is_computed(name, stored)]
    spare = [n for n in offered if n not in located.found and not is_computed(n, offered)]
    problems = [f"It lacks {format_names(missing)}."] if missing else []
    problems += [f"It has {format_names(spare)}, which the model lacks."] if spare else []
    if problems:
        raise MismatchError(
            f"{catalog_of(new).name} cannot replace {catalog_of(old).name}. {' '.join(problems)} "
            f"{UNCHANGED} Check that it is complete, and of the same architecture."
        )
    pairs = {name: pairs[name] for name in stored if name in pairs}
    if misfits := {info: why for name, info in pairs.items() if (why := _misfit(info, old[name]))}:
        raise misfit_error(misfits)
    return pairs


def check_ties(new: Checkpoint, old: Checkpoint) -> None:
    """Where `old` stores one tensor for several names, `new` may repeat it, but not part them."""
    before = stored_of(old)
    found = locate(_of_model(new), before.tensors, before.base.prefix).found
    keys = {name: key for key, name in found.items()}
    for alias, name in before.aliases.items():
        if alias in keys and name in keys:
            one, other = new.load(names=(pair := [keys[name], keys[alias]])).values()
            if not same_bits(one, other.to(one.dtype)):
                raise tie_error(name, alias, [new[key].file for key in pair])


def _of_model(checkpoint: Checkpoint) -> dict[str, TensorInfo]:
    beside = {name for file in catalog_of(checkpoint).files for name in file.beside}
    return {name: info for name, info in checkpoint.items() if name not in beside}


def is_computed(name: str, among: Collection[str]) -> bool:
    """A buffer that the model makes itself. The bias of a layer that has a weight is none."""
    return bool(COMPUTED.fullmatch(name)) and f"{name.rpartition('.')[0]}.weight" not in among


def _misfit(new: TensorInfo, old: TensorInfo) -> str | None:
    if new.shape != old.shape:
        return f"has shape {list(new.shape)}, but the model's has {list(old.shape)}"
    if new.dtype is old.dtype or CASTABLE.keys() >= {new.dtype, old.dtype}:
        return None
    now, then = (dtype_name(i.dtype) if i.dtype else "not loadable" for i in (new, old))
    return f"is {now}, but the model's is {then}"


def check_values(
    info: TensorInfo, values: torch.Tensor, dtype: torch.dtype | None, old: Checkpoint, name: str
) -> None:
    """Refuses a NaN or an infinity, as `dtype` holds it, that the old tensor does not have."""
    if dtype is torch.float16 and values.dtype in CASTABLE:
        values = values.half()
    if is_finite(values):
        return
    before = None
    with suppress(CheckpointError):  # its files may be gone by now
        before = old.load(names=name)[name]
    check_no_new_nan(info, values, before)
