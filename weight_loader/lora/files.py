"""From a source to an Adapter: finds its files, reads them, and checks their values."""

import glob
import math
import numbers
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..bits import is_finite
from ..catalog import Catalog, TensorInfo
from ..dtypes import dtype_name
from ..errors import LEFT_EMPTY, AdapterError, CheckpointError, format_names, quote
from ..execute import Executor
from ..formats import read_catalog
from ..formats.checks import read_json
from ..formats.discovery import model_files
from ..formats.side_files import side_weights
from ..plan.moves import make_move
from ..plan.options import parse_options
from ..sources import Location, Source, resolve, shown
from .adapter import Adapter, AdapterContents
from .config import MLX, PeftConfig, parse_config
from .keys import (
    PEFT_PREFIX,
    are_factors,
    has_own_strength,
    is_factor,
    is_kohya,
    read_peft,
    read_single_file,
)

ADAPTER_CONFIG = "adapter_config.json"
_USUAL_WEIGHTS = (
    *("adapter_model.safetensors", "adapter_model.bin"),
    *("pytorch_lora_weights.safetensors", "pytorch_lora_weights.bin"),
)

Mix = list[tuple[Adapter, float]]


def open_adapter(
    source: Source | Adapter,
    *,
    revision: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Adapter:
    """Reads and checks a PEFT folder or hub id, or a kohya, diffusers or ComfyUI file."""
    if isinstance(source, Adapter):
        return source
    try:
        return _read(resolve(source, revision, storage_options))
    except CheckpointError as error:
        raise AdapterError(str(error)) from None


def is_adapter(location: Location) -> bool:
    """Whether a source holds an adapter and no model. At most one header is read."""
    if location.entry is None:
        names = model_files(location.folder)
        others = [name for name in names if name.endswith((".safetensors", ".bin"))]
        if not others:
            return ADAPTER_CONFIG in names
        if len(others) > 1:
            return False
        location = Location(location.folder, others[0])
    if location.entry is not None and location.entry.endswith(".json"):
        return location.entry == ADAPTER_CONFIG
    return are_factors(read_catalog(location).tensors) or location.entry in _USUAL_WEIGHTS


def open_mix(lora: object, recent: Sequence[Adapter] = ()) -> Mix:
    """What `lora=` asks for. An adapter of strength 0 is left out.

    One of `recent` is not read again, if its files are local and unchanged.
    """
    if lora is None:
        return []
    given = []
    for source, strength in lora.items() if isinstance(lora, Mapping) else [(lora, 1)]:
        if not isinstance(source, str | os.PathLike | Adapter):
            raise TypeError(
                "lora must be a source, an Adapter, or a mapping from those to strengths, not "
                f"{type(source).__name__}"
            )
        given.append((source, parse_strength(source, strength)))
    return [(_reopen(source, recent), strength) for source, strength in given if strength]


def _reopen(source: Source | Adapter, recent: Sequence[Adapter]) -> Adapter:
    if isinstance(source, Adapter):
        return source
    stamp = _stamp(source)  # before the read, so that a change during it shows next time
    same = (adapter for adapter in recent if stamp and adapter._stamp == stamp)
    return next(same, None) or replace(open_adapter(source), _stamp=stamp)


def _stamp(source: Source) -> object:
    """Changes with the files that an adapter at this path could be read from."""
    path = os.path.abspath(source)
    try:
        if os.path.isdir(path):
            files = [os.path.join(path, name) for name in sorted(os.listdir(path))]
        else:
            beside = os.path.join(os.path.dirname(path), ADAPTER_CONFIG)
            files = [] if path == beside else [path, *filter(os.path.exists, [beside])]
        stats = [(file, os.stat(file)) for file in files]
    except (OSError, ValueError):
        return None
    return [(file, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in stats]


def parse_strength(adapter: object, value: object) -> float:
    name = shown(adapter) if isinstance(adapter, str) else adapter
    if not isinstance(value, numbers.Real):
        raise TypeError(f"the strength of {name} must be a number, not {type(value).__name__}")
    if not math.isfinite(value) or abs(float(value)) > torch.finfo(torch.float32).max:
        raise ValueError(f"the strength of {name} must be finite, not {value}")
    return float(value)


def _read(location: Location) -> Adapter:
    # An unsupported config is the better reason to give, so it is read before the weights.
    config = _read_config(location) if location.entry in (None, ADAPTER_CONFIG) else None
    catalog = read_catalog(weights := weights_of(location))
    is_peft = weights.entry in _USUAL_WEIGHTS[:2] or any(map(PEFT_PREFIX.match, catalog.tensors))
    if is_peft or not has_own_strength(catalog.tensors, catalog.metadata):
        config = config or _read_config(location)
    else:
        config = None
    if any(name.endswith(".lora_a") for name in catalog.tensors):
        raise AdapterError(f"{catalog.name} {MLX}")
    if not catalog.tensors or (config is None and not any(map(is_factor, catalog.tensors))):
        raise AdapterError(
            f"{catalog.name} is not a LoRA adapter: it has no lora_A or lora_down tensor. It holds "
            f"{format_names(catalog.tensors, 3) or 'no tensors'}."
        )
    if empty := next((name for name, info in catalog.tensors.items() if info.shape == (0,)), None):
        raise AdapterError(f"{quote(empty)} in {catalog.name} {LEFT_EMPTY}.")
    tensors = _load(catalog)
    if config is None or is_kohya(tensors):
        contents = read_single_file(catalog.name, tensors, catalog.metadata, config)
    else:
        contents = read_peft(catalog.name, tensors, config)
    _warn_if_idle(catalog.name, contents)
    # Trainers of multimodal models save the projector in a file of its own, beside the factors.
    has_own_folder = weights.entry in _USUAL_WEIGHTS[:2] or weights.entry != location.entry
    stem = os.path.splitext(str(weights.entry))[0]
    if has_own_folder and (left := side_weights(weights.folder, stem)):
        warnings.warn(
            f"{weights.folder.name} also holds the weights {format_names(left)}, which are not "
            "fused. If they were trained with the adapter, as a projector is, give them as an "
            "overlay, under the model's own names.",
            stacklevel=3,
        )
    size = sum(info.nbytes for info in catalog.tensors.values())
    return Adapter(location.name, contents, dict(catalog.metadata), _bytes=size)


def _read_config(location: Location) -> PeftConfig | None:
    if location.entry != ADAPTER_CONFIG and ADAPTER_CONFIG not in location.folder.names():
        return None
    file = location.folder.file(ADAPTER_CONFIG)
    return parse_config(read_json(file), file.name)


def weights_of(location: Location) -> Location:
    """An adapter's weights file."""
    if location.entry not in (None, ADAPTER_CONFIG):
        return location
    names = location.folder.names()
    found = [name for name in _USUAL_WEIGHTS if name in names][:1]
    if not found:
        found = [n for n in names if n.endswith(".safetensors") and not n.startswith("._")]
        found = [n for n in found if not (ADAPTER_CONFIG in names and n.startswith("model"))]
    if len(found) > 1:
        raise AdapterError(
            f"{location.folder.name} has no {_USUAL_WEIGHTS[0]}, and several files that could be "
            f"the adapter: {format_names(found)}. Name the one that you want."
        )
    if not found and (inner := _adapter_subfolders(location, names)):
        raise AdapterError(
            f"{location.folder.name} has no adapter of its own, but has one in the subfolder "
            f"{format_names(inner)}. Name that subfolder."
        )
    if not found:
        raise AdapterError(
            f"{location.folder.name} has no adapter weights ({' or '.join(_USUAL_WEIGHTS[:2])}). "
            f"It holds {format_names(names) or 'no files'}."
        )
    return Location(location.folder, found[0])


def _adapter_subfolders(location: Location, names: list[str]) -> list[str]:
    """PEFT saves an adapter whose name is not "default" in a subfolder of that name."""
    if not location.folder.remote:
        names = glob.glob(f"*/{ADAPTER_CONFIG}", root_dir=location.folder.name)
    return sorted(os.path.dirname(name) for name in names if name.endswith(f"/{ADAPTER_CONFIG}"))


def _load(catalog: Catalog) -> dict[str, torch.Tensor]:
    """Factors in fp32, and the rest as they are stored."""

    def dtype_of(info: TensorInfo) -> torch.dtype | None:
        if not is_factor(info.name):
            return None
        if info.dtype is None or not info.dtype.is_floating_point:
            raise AdapterError(
                f"{quote(info.name)} in {info.file} is {dtype_name(info.dtype)}, but a factor "
                "must be a float. Use the unquantised adapter."
            )
        return torch.float32

    moves = [make_move(name, info, dtype=dtype_of(info)) for name, info in catalog.tensors.items()]
    tensors = Executor().load(moves, parse_options())
    for name, tensor in tensors.items():
        if not is_finite(tensor):
            raise AdapterError(
                f"{quote(name)} in {catalog.name} holds a NaN or an infinity. Training diverged "
                "or the file is damaged; use an earlier checkpoint of the adapter."
            )
    return tensors


def _warn_if_idle(file: str, contents: AdapterContents) -> None:
    if contents.replacements or contents.token_rows or contents.differences:
        return
    for factors in contents.factors:
        moves = factors.scale(factors.module) != 0 and factors.up.any() and factors.down.any()
        if moves or factors.magnitude is not None or factors.bias is not None:
            return
    warnings.warn(
        f"{file} changes nothing: its factors multiply to zero, as they do before training.",
        stacklevel=4,
    )
