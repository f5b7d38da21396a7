"""A transformers model's config, class and generation settings, from any of our sources."""

from types import ModuleType
from typing import Any

from ...errors import CheckpointError, quote
from ...formats.checks import read_json
from ...formats.index import check_inside
from ...sources import Folder, Location
from ...target.transformers import find_class, parse_config

_CONFIG, _GENERATION = "config.json", "generation_config.json"


def find_weights(location: Location) -> Location:
    """A config can name the weights' file. One that the user named comes first."""
    if location.entry is not None or _CONFIG not in location.folder.names():
        return location
    file = location.folder.file(_CONFIG)
    if not isinstance(name := read_json(file).get("transformers_weights"), str):
        return location
    check_inside(file, name)
    return Location(location.folder, name)


def read_config(transformers: ModuleType, folder: Folder) -> tuple[Any, Any]:
    """The model's class and its config. Only classes that transformers itself has are used."""
    if _CONFIG not in folder.names():
        raise CheckpointError(
            f"{folder.name} has no {_CONFIG}, so the model's class is unknown. Build the model "
            "yourself, and fill it with load_into."
        )
    file = folder.file(_CONFIG)
    fields = read_json(file)
    names = fields.get("architectures")
    if not (isinstance(names, list) and names and isinstance(names[0], str)):
        raise CheckpointError(
            f'{file.name} does not name the model\'s class. Add it, as in "architectures": '
            '["LlamaForCausalLM"].'
        )
    if (kind := find_class(names[0])) is None:
        raise CheckpointError(
            f"{file.name} asks for {quote(names[0])}, which transformers "
            f"{transformers.__version__} does not have, and no code from a checkpoint is run. "
            "Upgrade transformers, or build the model yourself and fill it with load_into."
        )
    try:
        return kind, parse_config(fields)
    except ValueError as error:
        raise CheckpointError(f"transformers cannot use {file.name}: {error}") from None


def read_generation_config(transformers: ModuleType, folder: Folder) -> Any:
    """Old models keep these settings in config.json."""
    has_own = _GENERATION in folder.names()
    file = folder.file(_GENERATION if has_own else _CONFIG)
    fields = read_json(file)
    try:
        if has_own:
            return transformers.GenerationConfig.from_dict(fields)
        return transformers.GenerationConfig.from_model_config(fields)
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"transformers cannot use {file.name}: {error}") from None
