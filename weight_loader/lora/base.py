"""What an adapter is bound to: the names, shapes and ties of a checkpoint or of a model."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from ..box import Shape
from ..catalog import Catalog, TensorInfo
from ..formats.checks import read_json
from ..pipeline.destinations import Destinations
from ..sources import Location

MODEL = "the model"  # the name of a base that is no checkpoint

_EMBEDDING = re.compile(
    r"(.*\.)?(embed_tokens|wte|word_embeddings|shared|embed_in|tok_embeddings|embeddings?)\.weight"
)
_HAS_HEAD = re.compile("CausalLM|LMHead|ConditionalGeneration|MaskedLM")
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


@dataclass(frozen=True)
class Slot:
    """One tensor of a base."""

    shape: Shape | None  # None where only a part is at hand, and the adapter must tell the whole
    dtype: torch.dtype | None
    module: nn.Module | None = None  # its owner, whose type says which way round a weight lies


@dataclass(frozen=True)
class Base:
    name: str  # fit for a message
    slots: Mapping[str, Slot]
    ties: list[list[str]] = field(default_factory=list)
    prefix: str | None = None  # the model's own name for its body, which a checkpoint may omit
    may_grow: bool = False  # whether an adapter may bring a vocabulary of another size
    knows_ties: bool = False  # whether a config says what is tied
    is_transformers: bool = False  # a checkpoint, whose tensors the model may have by other names


@dataclass(frozen=True)
class Stored:
    """A checkpoint, with the names of tied tensors that it stores only once."""

    base: Base
    tensors: dict[str, TensorInfo]  # in read order, with those names
    aliases: dict[str, str]  # each of those names, and the one that is stored


def of_model(model: Destinations) -> Base:
    slots = {
        name: Slot(tuple(tensor.shape), tensor.dtype, model.owner(name))
        for name, tensor in model.tensors.items()
    }
    prefix = getattr(model.model, "base_model_prefix", None)
    return Base(MODEL, slots, model.ties(), prefix)


def of_checkpoint(catalog: Catalog, location: Location) -> Stored:
    has_config = "config.json" in location.folder.names()
    config = read_json(location.folder.file("config.json")) if has_config else {}
    tie = _tied_names(catalog.tensors, config)
    aliases = {name: tie[0] for name in tie if name not in catalog.tensors}
    tensors = {}
    for name, info in catalog.tensors.items():
        tensors[name] = info
        if aliases and name == tie[0]:
            tensors |= {alias: replace(info, name=alias) for alias in aliases}
    slots = {name: Slot(info.shape, info.dtype) for name, info in tensors.items()}
    prefix = str(config["model_type"]) if "model_type" in config else None
    knows_ties = "model_type" in config or "tie_word_embeddings" in config
    ties = [tie] if tie else []
    base = Base(catalog.name, slots, ties, prefix, True, knows_ties, "architectures" in config)
    return Stored(base, tensors, aliases)


def _tied_names(tensors: Mapping[str, TensorInfo], config: Mapping[str, Any]) -> list[str]:
    """The input embedding and the names that transformers ties to it."""
    inner = config.get("text_config")
    settings = {**(inner if isinstance(inner, dict) else {}), **config}
    # Before version 5, tying was the default, and defaults were not written out. Since then
    # each class has its own default, and a head that is not stored can only be tied.
    version = str(config.get("transformers_version", "4"))
    is_old = version.startswith(("2", "3", "4"))
    by_default = "model_type" in config and (is_old or not has_head(tensors))
    if not settings.get("tie_word_embeddings", by_default):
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


def has_head(names: Iterable[str]) -> bool:
    return any(map(_HEAD.fullmatch, names))


def is_embedding(name: str) -> bool:
    return _EMBEDDING.fullmatch(name) is not None


def find_embedding(tensors: Mapping[str, TensorInfo]) -> str | None:
    """The name of the vocabulary's embedding."""
    found = [n for n, info in tensors.items() if len(info.shape) == 2 and _EMBEDDING.fullmatch(n)]
    # A vision or audio tower can have an embedding too; the vocabulary's is the long one.
    return max(found, key=lambda name: (tensors[name].shape[0], -len(name)), default=None)
