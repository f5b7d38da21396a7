"""A transformers model's config, class and generation settings, from any of our sources."""

import os
import re
import warnings
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import quote as escape

from ...errors import CheckpointError, format_names, quote
from ...formats.checks import read_json
from ...formats.index import check_inside
from ...layouts import CONFIG_KEYS
from ...sources import Folder, Location, Source
from ...target.transformers import find_class, parse_config

_CONFIG, _GENERATION = "config.json", "generation_config.json"
_VARIANTS = (
    *("model.{}.safetensors", "model.safetensors.index.{}.json"),
    *("pytorch_model.{}.bin", "pytorch_model.bin.index.{}.json"),
)


def in_subfolder(source: Source, subfolder: str, revision: str | None) -> tuple[Source, str | None]:
    """The source of that subfolder, and the revision if the source does not name it."""
    if not isinstance(source, str) or os.path.exists(os.path.expanduser(source)):
        return Path(source, subfolder), revision
    if "/" not in source:  # a hub id with no owner would take the subfolder for its name
        return f"hf://{source}@{escape(revision or 'main', safe='')}/{subfolder}", None
    path, mark, query = source.partition("?")
    return f"{path.rstrip('/')}/{subfolder}{mark}{query}", revision


def find_weights(location: Location, variant: str | None) -> Location:
    """A config can name the weights' file. One that the user named comes first."""
    folder = location.folder
    if location.entry is not None:
        return location
    if variant is not None:
        names = [pattern.format(variant) for pattern in _VARIANTS]
        if not (found := [name for name in names if name in folder.names()]):
            raise CheckpointError(
                f"{folder.name} has no variant {quote(variant)}, such as {names[0]}. It holds "
                f"{format_names(folder.names())}."
            )
        return Location(folder, found[0])
    if _CONFIG not in folder.names():
        return location
    file = folder.file(_CONFIG)
    if not isinstance(name := read_json(file).get("transformers_weights"), str):
        return location
    check_inside(file, name)
    return Location(folder, name)


def read_config(folder: Folder) -> Any:
    if _CONFIG not in folder.names():
        raise CheckpointError(
            f"{folder.name} has no {_CONFIG}, so the model's class is unknown. Pass config=, or "
            "build the model yourself and fill it with load_into."
        )
    file = folder.file(_CONFIG)
    try:
        return parse_config(read_json(file))
    except ValueError as error:
        raise CheckpointError(f"transformers cannot use {file.name}: {error}") from None


def choose_class(
    transformers: ModuleType, config: Any, asked: Any, folder: Folder
) -> tuple[Any, Any]:
    """The model's class and its config. Unless asked, only transformers' own classes are used."""
    if asked is None:
        if not config.architectures and _CONFIG in folder.names():  # the caller made this config
            config.architectures = read_config(folder).architectures
        return _named_class(transformers, config, f"{folder.name}/{_CONFIG}"), config
    if mapping := getattr(asked, "_model_mapping", None):
        if type(config) not in mapping:
            raise ValueError(f"{asked.__name__} has no model for a {type(config).__name__}")
        asked = _of_auto(config, mapping)
    if not (isinstance(asked, type) and issubclass(asked, transformers.PreTrainedModel)):
        raise TypeError(f"model_class must be a transformers model or Auto class, not {asked!r}")
    own = getattr(asked, "config_class", None)
    if (text := config.get_text_config()) is not config and type(text) is own:
        text.dtype = config.dtype  # the text half of a multimodal checkpoint
        if quantization := getattr(config, "quantization_config", None):
            text.quantization_config = quantization
        return asked, text
    return asked, config


def _named_class(transformers: ModuleType, config: Any, file: str) -> Any:
    names = config.architectures
    if not (isinstance(names, list) and names and isinstance(names[0], str)):
        raise CheckpointError(
            f"{file} does not name the model's class. Pass model_class=, or add it, as in "
            '"architectures": ["LlamaForCausalLM"].'
        )
    if (kind := find_class(names[0]) or _for_the_task(transformers, config, file)) is None:
        raise CheckpointError(
            f"{file} asks for {quote(names[0])}, which transformers {transformers.__version__} "
            "does not have, and no code from a checkpoint is run. Upgrade transformers, or pass "
            "model_class=."
        )
    return kind


def _for_the_task(transformers: ModuleType, config: Any, file: str) -> Any:
    """Trainers save the name of their own subclass, which an Auto class does not look at."""
    name = config.architectures[0]
    auto = getattr(transformers, "AutoModel" + re.sub("^.*(?=For[A-Z])", "", name), None)
    mapping = getattr(auto, "_model_mapping", ())
    if getattr(config, "auto_map", None) or type(config) not in mapping:
        return None
    kind = _of_auto(config, mapping)
    warnings.warn(
        f"{file} asks for {quote(name)}, which transformers does not have, so {kind.__name__} is "
        "used. To choose the class, pass model_class=.",
        stacklevel=5,
    )
    return kind


def _of_auto(config: Any, mapping: Any) -> Any:
    return import_module("transformers.models.auto.auto_factory")._get_model_class(config, mapping)


def read_generation_config(transformers: ModuleType, folder: Folder) -> Any:
    """Old models keep these settings in config.json."""
    has_own = _GENERATION in folder.names()
    if not has_own and _CONFIG not in folder.names():
        return None
    file = folder.file(_GENERATION if has_own else _CONFIG)
    fields = read_json(file)
    try:
        if has_own:
            return transformers.GenerationConfig.from_dict(fields)
        return transformers.GenerationConfig.from_model_config(fields)
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"transformers cannot use {file.name}: {error}") from None


def forget_quantisation(config: Any) -> None:
    for section in (config, config.get_text_config()):
        for key in CONFIG_KEYS:
            vars(section).pop(key, None)
