"""What a folder that is to be replaced holds: weights, the files that go with them, or more."""

import re
from collections.abc import Iterable
from pathlib import Path

from ..errors import format_names
from ..formats.keras import ASSETS
from ..lora.files import ADAPTER_CONFIG
from ..sources import LocalFolder

_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pth?|ckpt|keras|h5|hdf5|index|pb|data-\d+-of-\d+)", re.IGNORECASE
)
_FOREIGN_WEIGHTS = re.compile(r".*\.(gguf|onnx|msgpack|npz|tflite|sft)", re.IGNORECASE)
_INDEXES = re.compile(r".*\.(index\.json|weights\.json|meta)|checkpoint")
_SIDECARS = re.compile(r"\.?[^.]*|.*\.(json|txt|md|model|jinja|tiktoken|spm|py|ya?ml|meta)")
_TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|random_states|training_args|trainer_state)([._-].*)?"
    r"|.*_optim_states\.pt|events\.out\.tfevents\..*"
)
# What tells the files of one model apart: a shard's number, or TensorFlow's endings.
_PART = re.compile(
    r"\.(index|data-\d+-of-\d+)$|\d+(?=-of-\d)|_\d{5}(?=\.weights\.h5$)|(?<=^consolidated\.)\d+"
    r"|^(saved_model|fingerprint|keras_metadata)(?=\.pb$)"
)
_SUBFOLDERS = (ASSETS, "variables", ".cache")
_NO_ASSET = (".safetensors", ".gguf", ".pt", ".pth", ".ckpt")


def more_than_a_checkpoint(folder: Path, is_adapter: bool, keeps_assets: bool) -> str | None:
    """Why an adapter, or else a model, must not take the folder's place."""
    entries = sorted(folder.iterdir())
    files = [entry.name for entry in entries if not entry.is_dir()]
    weights = list(filter(_WEIGHTS.fullmatch, files))
    others = [name for name in files if not (_WEIGHTS.fullmatch(name) or _SIDECARS.fullmatch(name))]
    if entries and not weights:
        return f"it holds no checkpoint, but {format_names([entry.name for entry in entries])}"
    if inner := [e.name for e in entries if e.is_dir() and e.name not in _SUBFOLDERS]:
        return f"it holds other folders, {format_names(inner)}"
    if len(others) > len(files) - len(others):
        return f"most of it is no part of a checkpoint: {format_names(others)}"
    if state := list(filter(_TRAINING_STATE.fullmatch, files)):
        return f"it holds training state, {format_names(state)}"
    if len(models := _models([*weights, *filter(_FOREIGN_WEIGHTS.fullmatch, files)])) > 1:
        return f"it holds several models, {format_names(models)}"
    has_adapter = any(name.startswith(("adapter_model", ADAPTER_CONFIG)) for name in files)
    if weights and has_adapter != is_adapter:
        kinds = ("an adapter", "a model") if has_adapter else ("a model", "an adapter")
        return f"it holds {kinds[0]}, and what is written is {kinds[1]}"
    assets = [] if keeps_assets else LocalFolder(str(folder)).names_under(ASSETS)
    if hidden := [name for name in assets if name.endswith(_NO_ASSET)]:
        return f"it holds several models, among them {format_names(hidden)}"
    return None


def is_of_weights(name: str) -> bool:
    """Whether an entry of a folder holds or describes the weights, and so is stale with them."""
    found = _WEIGHTS.fullmatch(name) or _INDEXES.fullmatch(name)
    return bool(found) or name in ("variables", ".cache")


def _models(names: Iterable[str]) -> list[str]:
    """A file of each."""
    return list({_PART.sub("#", n): n for n in names if not n.startswith("._")}.values())
