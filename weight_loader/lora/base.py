"""What an adapter is bound to: the names, shapes and ties of a checkpoint or of a model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import nn

from ..box import Shape
from ..catalog import Catalog, TensorInfo
from ..formats.checks import read_json
from ..sources import Location
from ..target import Target, Ties

MODEL = "the model"  # the name of a base that is no checkpoint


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
    ties: Ties
    prefix: str | None = None  # the model's own name for its body, which a checkpoint may omit
    may_grow: bool = False  # whether an adapter may bring a vocabulary of another size
    is_transformers: bool = False  # a checkpoint, whose tensors the model may have by other names


@dataclass(frozen=True)
class Stored:
    """A checkpoint, with the names of tied tensors that it stores only once."""

    base: Base
    tensors: dict[str, TensorInfo]  # in read order, with those names
    aliases: dict[str, str]  # each of those names, and the one that is stored


def of_model(model: Target) -> Base:
    slots = {
        name: Slot(tuple(tensor.shape), tensor.dtype, model.owner(name))
        for name, tensor in model.tensors.items()
    }
    return Base(MODEL, slots, model.ties, getattr(model.model, "base_model_prefix", None))


def of_checkpoint(catalog: Catalog, location: Location) -> Stored:
    has_config = "config.json" in location.folder.names()
    config = read_json(location.folder.file("config.json")) if has_config else {}
    ties = Ties.in_config(config, catalog.tensors)
    aliases, tensors = ties.aliases(catalog.tensors), {}
    for name, info in catalog.tensors.items():
        tensors[name] = info
        if name in ties:
            tensors |= {new: replace(info, name=new) for new, old in aliases.items() if old == name}
    slots = {name: Slot(info.shape, info.dtype) for name, info in tensors.items()}
    prefix = str(config["model_type"]) if "model_type" in config else None
    base = Base(catalog.name, slots, ties, prefix, True, "architectures" in config)
    return Stored(base, tensors, aliases)
