"""Tied weights: which names are one tensor, when an adapter parts them, and what follows.

A model shows its ties in its memory, and a checkpoint in its config. A dict of views may hide one,
since it need not list the head that is also its embedding.
"""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from ..catalog import TensorInfo
from ..delta import Delta
from ..errors import AdapterError, format_names, quote
from .memory import identity
from .transformers import Rules, model_of

T = TypeVar("T")

_FLAG = "tie_word_embeddings"
_EMBEDDING = re.compile(
    r"(.*\.)?(embed_tokens|wte|word_embeddings|shared|embed_in|tok_embeddings|embeddings?)\.weight"
)
_HAS_HEAD = re.compile("CausalLM|LMHead|ConditionalGeneration|MaskedLM")
_MASKED = re.compile("MaskedLM|PreTraining")
_HEADS = {
    "bert": "cls.predictions.decoder",
    "biogpt": "output_projection",
    "distilbert": "vocab_projector",
    "gpt_neox": "embed_out",
    "modernbert": "decoder",
    "roberta": "lm_head.decoder",
    "whisper": "proj_out",
    "xlm-roberta": "lm_head.decoder",
}
_HEAD = re.compile(rf"(.*\.)?({'|'.join(['lm_head', *_HEADS.values()])})\.weight|output\.weight")
_LAYER = re.compile(r"(?:^|\.)(\d+)\.")


class Ties:
    """Groups of names that are one tensor. Iterating gives the groups."""

    def __init__(self, groups: Iterable[list[str]] = (), is_complete: bool = True) -> None:
        self._groups = [names for names in groups if len(names) > 1]
        self._group_of = {name: names for names in self._groups for name in names}
        self.is_complete = is_complete  # False where there may be ties that nothing tells of

    @classmethod
    def among(cls, tensors: Mapping[str, torch.Tensor], is_complete: bool = True) -> Ties:
        groups = defaultdict(list)
        for name, tensor in tensors.items():
            groups[identity(tensor)].append(name)
        return cls(groups.values(), is_complete)

    @classmethod
    def in_config(cls, config: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> Ties:
        """The names that transformers ties, stored or not. The first of each group is stored."""
        groups = [_tied_names(config, tensors)]
        # Masked models each have their own name for the head, and tie its bias too. For the
        # others, the usual names spare the seconds that importing transformers takes.
        is_unusual = _MASKED.search(str(config.get("architectures"))) or any(
            name.endswith(".decoder.weight") for name in groups[0]
        )
        if groups[0] and is_unusual and (model := model_of(config)) is not None:
            groups = _stored_ties(model, tensors)
        return cls(groups, "model_type" in config or _FLAG in config)

    def __iter__(self) -> Iterator[list[str]]:
        return iter(self._groups)

    def __contains__(self, name: object) -> bool:
        return name in self._group_of

    def of(self, name: str) -> list[str]:
        """All the names of this tensor. It is kept and written under the first."""
        return self._group_of.get(name) or [name]

    def with_twins(self, names: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(twin for name in names for twin in self.of(name)))

    def repeats(self, names: Iterable[str]) -> dict[str, str]:
        """Each of these names whose tensor an earlier one has too, and the earliest."""
        firsts: dict[str, str] = {}
        pairs = [(n, firsts.setdefault(self.of(n)[0], n)) for n in names if n in self._group_of]
        return {name: first for name, first in pairs if name != first}

    def spread(self, values: Mapping[str, T]) -> dict[str, T]:
        """`values`, where a name that has none takes that of the first of its twins that has."""
        result = dict(values)
        for names in self:
            if known := [values[name] for name in names if name in values]:
                result |= {name: known[0] for name in names if name not in values}
        return result

    def aliases(self, stored: Collection[str]) -> dict[str, str]:
        """Each name that is not stored, and the first name of its tensor."""
        return {name: names[0] for names in self for name in names if name not in stored}

    def agree(self, other: Ties, names: Iterable[str]) -> bool:
        return all({*self.of(name)} == {*other.of(name)} for name in names)

    def touching(self, names: Iterable[str]) -> Ties:
        groups = {self.of(name)[0]: self.of(name) for name in names if name in self}
        return Ties(groups.values(), self.is_complete)

    def broken_by(self, deltas: Mapping[str, Delta]) -> list[str]:
        """The names in the groups whose members these deltas change differently."""
        return [name for names in self if len(_alike(names, deltas)) > 1 for name in names]

    def check_kept(self, deltas: Mapping[str, Delta]) -> None:
        if broken := self.broken_by(deltas):
            raise _must_stay_tied(self.of(broken[0]))

    def splits(
        self, deltas: Mapping[str, Delta], place: Callable[[str], Hashable | None]
    ) -> list[list[str]]:
        """The groups of names that must leave a tied tensor, each for a new one.

        `place` tells where a name's tensor is kept, or None if it cannot be replaced there.
        """
        leaving = []
        for names in self:
            if len(groups := _alike(names, deltas)) > 1:
                places = [set(map(place, group)) for group in groups]
                every = set().union(*places)
                if None in every or len(every) < sum(map(len, places)):  # one module, two names
                    raise _must_stay_tied(names)
            leaving += groups[1:]
        return leaving

    def check_views(
        self,
        deltas: Mapping[str, Delta],
        held: Collection[str],
        every: Collection[str],
        is_rank: bool,
    ) -> None:
        """For a dict that has `held` of `every` name. `is_rank`: the rest may be other ranks'."""
        for names in self:
            own = [name for name in names if name in held]
            # The engine may use the one tensor that it gave us for both.
            may_leak = 0 < len(own) < len(names) and len(_alike(names, deltas)) > 1
            if may_leak and not (is_rank and _is_one_end(names, held, every)):
                raise _must_stay_tied(names)
        for name in () if self.is_complete else filter(_EMBEDDING.fullmatch, deltas):
            # Trained rows are meant for a tied head too.
            changes = bool(deltas[name].terms) or deltas[name].base is not None
            if changes and name in held and not _has_head(every):
                warnings.warn(
                    f"The adapter changes {quote(name)}, and the dict has no head. If the model "
                    "uses that tensor as its head too, the change leaks into the head. Pass the "
                    "Module, or use a base checkpoint with a config.json that says whether they "
                    "are tied.",
                    stacklevel=5,
                )


def _alike(names: list[str], deltas: Mapping[str, Delta]) -> list[list[str]]:
    """The names, in groups that can stay one tensor."""
    groups: list[list[str]] = []
    for name in names:
        same = (group for group in groups if _same_change(deltas.get(group[0]), deltas.get(name)))
        if (found := next(same, None)) is None:
            groups.append(found := [])
        found.append(name)
    return groups


def _same_change(first: Delta | None, second: Delta | None) -> bool:
    if first is None or second is None or first is second:
        return first is second
    return (first.magnitude is None or first.magnitude_axis == second.magnitude_axis) and all(
        one is other if one is None or other is None else one is other or torch.equal(one, other)
        for one, other in zip(first.tensors, second.tensors, strict=True)
    )


def _is_one_end(names: list[str], held: Collection[str], every: Collection[str]) -> bool:
    """Whether this is a pipeline's first or last stage, with no use for the tie's other name."""

    def layers(of: Collection[str]) -> set[int]:
        return {int(found[1]) for name in of if (found := _LAYER.search(name))}

    own, all_layers = layers(held), layers(every)
    if len(names) != 2 or not own or not own <= all_layers:
        return False
    near, far = (min, max) if names[0] in held else (max, min)
    return near(all_layers) in own and far(all_layers) not in own


def _must_stay_tied(names: list[str]) -> AdapterError:
    return AdapterError(
        f"{format_names(names)} are tied as one tensor, but the adapter changes them differently, "
        "so one's change would leak into the other. Give each a tensor of its own first."
    )


def warn_of_untying(source: str, names: Collection[str]) -> None:
    warnings.warn(
        f"The adapter changes {format_names(names)} differently, though {source} ties them. Put "
        "the result into an untied model, or one will overwrite the other. from_pretrained, "
        "load_into and convert do that for you.",
        stacklevel=4,
    )


def _tied_names(config: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> list[str]:
    inner = config.get("text_config")
    settings = {**(inner if isinstance(inner, dict) else {}), **config}
    # Before version 5, tying was the default, and defaults were not written out. Since then
    # each class has its own default, and a head that is not stored can only be tied.
    version = str(config.get("transformers_version", "4"))
    is_old = version.startswith(("2", "3", "4"))
    by_default = "model_type" in config and (is_old or not _has_head(tensors))
    if not settings.get(_FLAG, by_default):
        return []
    if (embedding := find_embedding(tensors)) is None:
        return []
    names = [embedding]
    if embedding.split(".")[-2] == "shared":
        body = embedding.removesuffix("shared.weight")
        names += [f"{body}{side}.embed_tokens.weight" for side in ("encoder", "decoder")]
    if _HAS_HEAD.search(str(config.get("architectures") or "CausalLM")):
        outer = "language_model." if embedding.startswith("language_model.model.") else ""
        names.append(f"{outer}{_HEADS.get(str(config.get('model_type')), 'lm_head')}.weight")
    shape = tensors[embedding].shape
    return [name for name in names if name not in tensors or tensors[name].shape == shape]


def _stored_ties(model: nn.Module, tensors: Mapping[str, TensorInfo]) -> list[list[str]]:
    state = model.state_dict(keep_vars=True)
    routes = Rules(model).routes(tensors, state)
    key_of = {route.name: key for key, route in routes.items() if route.pattern is None}
    return [
        [key_of.get(name, name) for name in sorted(names, key=lambda name: name not in key_of)]
        for names in Ties.among(state)
        if not key_of.keys().isdisjoint(names)
    ]


def _has_head(names: Iterable[str]) -> bool:
    return any(map(_HEAD.fullmatch, names))


def find_embedding(tensors: Mapping[str, TensorInfo]) -> str | None:
    """The name of the vocabulary's embedding."""
    found = [n for n, info in tensors.items() if len(info.shape) == 2 and _EMBEDDING.fullmatch(n)]
    # A vision or audio tower can have an embedding too; the vocabulary's is the long one.
    return max(found, key=lambda name: (tensors[name].shape[0], -len(name)), default=None)


def may_be_tied(config: object) -> bool:
    return bool(getattr(config, _FLAG, True))


def untie_config(config: dict[str, Any]) -> None:
    """Makes a config's fields say that nothing is tied, for a model that stores every name."""
    # T5 and its relatives, known by d_kv, also scale their output by the flag, so there it stays.
    # transformers does not tie tensors that a checkpoint stores with different values.
    if config.get("is_encoder_decoder") and "d_kv" in config:
        return
    config[_FLAG] = False
    sections = list(config.items())
    for key, section in sections:
        fields = vars(section) if hasattr(section, "sub_configs") else section
        if isinstance(fields, dict):
            sections += fields.items()
            if key == "text_config" or fields.get(_FLAG):
                fields[_FLAG] = False


def declare_untied(model: nn.Module) -> None:
    """Keeps transformers from tying names again that no longer share a tensor."""
    parts: list[Any] = [part for part in model.modules() if hasattr(part, "all_tied_weights_keys")]
    for part in parts:
        ties = Ties.among(part.state_dict(keep_vars=True))
        # One mapping is what tie_weights() and a save go by, and the other is its cached result.
        if declared := part.get_expanded_tied_weights_keys():
            part._tied_weights_keys = {n: to for n, to in declared.items() if to in ties.of(n)}
        declared = part.all_tied_weights_keys
        part.all_tied_weights_keys = {n: to for n, to in declared.items() if to in ties.of(n)}
    # The flag stands for all of a model's ties, and a save leaves out the names that still have
    # one, as an encoder's and a decoder's embeddings do when only the head has left.
    config = getattr(model, "config", None)
    sections = (config, getattr(config, "text_config", None))
    says_tied = any(getattr(section, _FLAG, False) for section in sections)
    if says_tied and not getattr(model, "all_tied_weights_keys", None):
        untie_config(vars(config))
