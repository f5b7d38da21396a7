"""What an adapter is bound to: the names, shapes and ties of a checkpoint or of a model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from ..box import Shape
from ..catalog import Catalog, TensorInfo
from ..formats.checks import read_json
from ..sources import Location
from ..target import Target, Ties
from ..target.transformers import model_of, transformers_in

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
    # Adapters also go by the names from before, or after, transformers renamed these tensors.
    model: Any = None  # the transformers model whose names these are
    sketch: Callable[[], Any] | None = None  # or, for a checkpoint, builds the one that loads it
    rename: Callable[[str], str] | None = None  # gives a module's name in this base
    diffusers: Mapping[str, Any] | None = None  # the config, if this is diffusers' model

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: slot.shape for name, slot in self.slots.items() if slot.shape is not None}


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
    inner = transformers_in(model.model)
    prefix = getattr(model.model if inner is None else inner, "base_model_prefix", None)
    diffusers = diffusers_config(model.model) if inner is None else None
    return Base(MODEL, slots, model.ties, prefix, model=inner, diffusers=diffusers)


def diffusers_config(model: Any) -> dict[str, Any] | None:
    """That of the denoiser, which may lie beside its text encoders in a ModuleDict."""
    for network in (model, *getattr(model, "children", tuple)()):
        for kind in type(network).__mro__:  # FSDP makes a subclass
            if kind.__module__.startswith("diffusers.") and hasattr(network, "load_lora_adapter"):
                return {**getattr(network, "config", {}), "_class_name": kind.__name__}
    return None


def read_config(location: Location) -> dict[str, Any]:
    has_config = "config.json" in location.folder.names()
    return read_json(location.folder.file("config.json")) if has_config else {}


def of_checkpoint(catalog: Catalog, location: Location) -> Stored:
    config = read_config(location)
    ties = Ties.in_config(config, catalog.tensors)
    aliases, tensors = ties.aliases(catalog.tensors), {}
    for name, info in catalog.tensors.items():
        tensors[name] = info
        if name in ties:
            tensors |= {new: replace(info, name=new) for new, old in aliases.items() if old == name}
    slots = {name: Slot(info.shape, info.dtype) for name, info in tensors.items()}
    prefix = str(config["model_type"]) if "model_type" in config else None
    sketch = partial(model_of, config) if "architectures" in config else None
    diffusers = config if "_class_name" in config else None
    base = Base(catalog.name, slots, ties, prefix, True, sketch=sketch, diffusers=diffusers)
    return Stored(base, tensors, aliases)
