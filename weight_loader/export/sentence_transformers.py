"""An embedding model's modules, such as pooling and dense. Without them it embeds otherwise."""

import json
import posixpath
import re
import warnings
from contextlib import suppress

from ..catalog import File
from ..errors import CheckpointError, quote
from ..formats.checks import parsing, read_text
from ..formats.index import check_inside
from ..sources import Folder, LocalFolder

MODULES = "modules.json"
_SETTINGS = re.compile(r"(modules|config_sentence_transformers|sentence_[\w-]+_config)\.json")
_CONFIG, _WEIGHTS = "config.json", ("model.safetensors", "pytorch_model.bin")
# A remote subfolder cannot be listed, so this is how many of the usual files each class needs.
_NEEDED = {"Normalize": 0, "Pooling": 1, "SpladePooling": 1, "Dense": 2, "LayerNorm": 2}


def module_classes(folder: Folder) -> dict[str, str]:
    """The class of each module that has a subfolder, by the path of that."""
    if MODULES not in folder.names():
        return {}
    file = folder.file(MODULES)
    with parsing(file, "it is not a list of sentence-transformers' modules"):
        modules = json.loads(read_text(file))
        found = {posixpath.normpath(m["path"]): m["type"].rpartition(".")[2] for m in modules}
    for path in found:
        check_inside(file, path)
    found.pop(".", None)
    return found


def find(folder: Folder) -> dict[str, File]:
    if MODULES not in (names := folder.names()):
        return {}
    try:
        classes = module_classes(folder)
    except CheckpointError as error:
        warnings.warn(f"No module is copied: {error}", stacklevel=2)
        return {}
    files = {name: folder.file(name) for name in filter(_SETTINGS.fullmatch, names)}
    for path, kind in classes.items():
        if isinstance(folder, LocalFolder):
            files |= {name: folder.file(name) for name in folder.names_under(path)}
            continue
        own = _first_of(folder, path, (_CONFIG,)) | _first_of(folder, path, _WEIGHTS)
        if kind not in _NEEDED or len(own) < _NEEDED[kind]:
            warnings.warn(
                f"Not all files of the module {quote(path)}, which {folder.name}/{MODULES} names, "
                "may have been found. Copy that folder to the output, or convert a local copy.",
                stacklevel=2,
            )
        files |= own
    return files


def _first_of(folder: Folder, path: str, names: tuple[str, ...]) -> dict[str, File]:
    for name in names:
        with suppress(CheckpointError):
            return {f"{path}/{name}": folder.file(f"{path}/{name}")}
    return {}
