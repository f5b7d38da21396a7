"""What the installed transformers makes of a config, and of each stored tensor as it loads."""

import copy
import json
import re
import sys
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..box import Shape
from .blocks import Block, Traced
from .names import unwrapped

_NUMBERED = re.compile(r"(.*\.)(\d+)(\..*)")  # around its last number


def transformers_in(model: Any) -> Any:
    """The transformers model that this is, or that torch has wrapped in it. None for any other."""
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return transformers_in(model.module)
    modeling = sys.modules.get("transformers.modeling_utils")
    return model if modeling and isinstance(model, modeling.PreTrainedModel) else None


def decompress_now(model: Any) -> None:
    """compressed-tensors replaces a model's codes with floats in its first forward pass.

    Whoever will hold on to the model's tensors needs those floats, so the hook is run early.
    """
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if handle := vars(module).get("ct_decompress_hook"):
            module._forward_pre_hooks[handle.id](module, ())


def is_left_over(owner: nn.Module | None, name: str) -> bool:
    """A scale or the like, which a decompressed module keeps and no longer uses."""
    is_decompressed = owner is not None and vars(owner).get("quantization_status") == "decompressed"
    return is_decompressed and name.rpartition(".")[2].startswith("weight_")


def parse_config(fields: Mapping[str, Any]) -> Any:
    """transformers mends old configs as it reads them, and reads only from a folder or the hub."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps(_without_remote_code(fields)))
        try:
            auto = import_module("transformers").AutoConfig
            return auto.from_pretrained(scratch, trust_remote_code=False)
        except Exception as error:  # each config class checks its fields in its own way
            raise ValueError(str(error).replace(scratch, "this folder")) from None


def _without_remote_code(fields: Mapping[str, Any]) -> dict[str, Any]:
    """An implementation such as "someone/kernel" would be fetched from the hub, and run."""
    return {
        key: _without_remote_code(value) if isinstance(value, dict) else value
        for key, value in fields.items()
        if not ("_implementation" in key and "/" in str(value))
    }


def find_class(name: str) -> Any:
    """None if transformers has no such model. FSDP2 and early converters changed the spelling."""
    transformers, name = import_module("transformers"), re.sub("^(FSDP)+", "", name)
    # Not by dir(), which takes transformers a third of a second.
    for spelling in (name, *(one for one in transformers.__all__ if one.lower() == name.lower())):
        kind = getattr(transformers, spelling, None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            return kind
    return None


def empty_model(kind: Any, config: Any, dtype: torch.dtype | None = None) -> Any:
    """The model on the meta device, tied as its config says."""
    with torch.device("meta"), import_module("transformers.initialization").no_init_weights():
        model = kind._from_config(copy.deepcopy(config), dtype=dtype or torch.float32)
    model.tie_weights()
    return model


def model_of(fields: Mapping[str, Any]) -> Any:
    """The empty model of a config.json. None without transformers, or if it cannot build one."""
    with suppress(Exception):
        return empty_model(find_class(fields["architectures"][0]), parse_config(fields))
    return None


@dataclass(frozen=True)
class Route:
    """Where a stored tensor goes."""

    name: str  # the model's tensor that it is, or the first that takes some of it
    pattern: str | None = None  # the rule that restacks or transposes it on the way
    converter: Any = None

    @property
    def names(self) -> list[str]:
        """All the model's tensors that take some of it."""
        ends = self.converter.target_patterns if self.converter else []
        return [self.name, *(self.name.replace(ends[0], end) for end in ends[1:])]


@dataclass(frozen=True)
class Converted:
    """How one of the model's tensors is made from stored ones."""

    shape: Shape
    keys: list[str]
    blocks: tuple[Block, ...] | None = None  # None where it is not made of blocks
    compute: Callable[[Mapping[str, torch.Tensor]], torch.Tensor] | None = None

    @property
    def is_as_stored(self) -> bool:
        return self.compute is None


Conversion = dict[str, Converted]  # by the model's name


class Rules:
    """The renamings and converters that transformers has for one model."""

    def __init__(self, model: Any) -> None:
        self._loading = loading = import_module("transformers.core_model_loading")
        steps = import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
        self._renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
        self._converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
        self._model = model

    @property
    def splits_tensors(self) -> bool:
        return any(len(step.target_patterns) > 1 for step in self._converters)

    def renamed(self, module: str) -> str:
        """Today's name for a module that an older checkpoint or adapter has."""
        key, _ = self._loading.rename_source_key(f"{module}.weight", self._renamings, [])
        return str(key.rpartition(".")[0])

    def routes(
        self, keys: Iterable[str], names: Collection[str], rename: bool = True
    ) -> dict[str, Route]:
        """For the keys that go to one of the model's `names`, in the order of stacking."""
        known, prefix = {unwrapped(name): name for name in names}, self._model.base_model_prefix
        converter_of = {text: step for step in self._converters for text in step.source_patterns}
        renamings, routes = self._renamings if rename else [], {}
        for key in sorted(keys, key=self._loading.dot_natural_key):
            name, pattern = self._loading.rename_source_key(
                bare := unwrapped(key), renamings, self._converters, prefix, known
            )
            if name in known:
                routes[key] = Route(known[name], pattern, converter_of.get(pattern))
            elif bare in known:
                routes[key] = Route(known[bare])
        return routes

    def convert(
        self, shapes: Mapping[str, Shape], names: Collection[str], rename: bool = True
    ) -> Conversion:
        """What these stored tensors give. Where several would fill one name, none does."""
        groups: dict[str, dict[str, Route]] = defaultdict(dict)
        for key, route in self.routes(shapes, names, rename).items():
            groups[route.name][key] = route
        found = defaultdict(list)
        for first, routes in groups.items():
            for key in [key for key, route in routes.items() if route.pattern is None]:
                del routes[key]
                found[first].append(Converted(shapes[key], [key]))
            if routes and not gap_in_a_stack(routes):
                for name, converted in self._restacked(routes, shapes).items():
                    found[name].append(converted)
        return {name: ways[0] for name, ways in found.items() if len(ways) == 1}

    def _restacked(self, routes: dict[str, Route], shapes: Mapping[str, Shape]) -> Conversion:
        run, keys = partial(_run, weakref.proxy(self._model), routes), list(routes)
        # Whatever transformers raises, these tensors do not fit, and stay under their own names.
        with suppress(Exception):
            return {
                name: Converted(made.shape, keys, made.blocks, partial(_one_of, run, name))
                for name, made in run(
                    {key: Traced.stored(key, shapes[key]) for key in keys}
                ).items()
            }
        with suppress(Exception):
            empty = {key: torch.empty(shapes[key], device="meta") for key in keys}
            return {
                name: Converted(tuple(made.shape), keys, None, partial(_one_of, run, name))
                for name, made in run(empty).items()
            }
        return {}

    def unstacked(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        """The model's tensors as they were before transformers stacked, joined or split them."""
        model = copy.copy(self._model)
        model._weight_conversions = self._converters
        empty = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
        with suppress(Exception):  # not every operation can be reversed
            reverted = self._loading.revert_weight_conversion(model, empty)
            return {key: tuple(tensor.shape) for key, tensor in reverted.items()}
        return dict(shapes)


def _run(model: Any, routes: Mapping[str, Route], values: Mapping[str, Any]) -> dict[str, Any]:
    first = next(iter(routes.values()))
    converter = copy.deepcopy(first.converter)
    for key, route in routes.items():
        converter.add_tensor(first.name, key, route.pattern, values[key])
    made = converter.convert(first.name, model=model, config=model.config)
    return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}


def _one_of(run: Any, name: str, values: Mapping[str, torch.Tensor]) -> torch.Tensor:
    made: torch.Tensor = run(values)[name]
    return made.contiguous()


def gap_in_a_stack(routes: Mapping[str, Route]) -> str | None:
    """A missing expert. transformers stacks them in order, without looking at their numbers."""
    stacks = defaultdict(list)
    for key, route in routes.items():
        if "*" in (route.pattern or "") and (parts := _NUMBERED.fullmatch(key)):
            stacks[route.name, route.pattern, parts[3]].append(parts)
    for members in stacks.values():
        if absent := set(range(len(members))) - {int(parts[2]) for parts in members}:
            return f"{members[0][1]}{min(absent)}{members[0][3]}"
    return None
