"""rtp-llm's CkptDatabase: a folder's files, unmerged, behind the interface that engine expects."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from ..catalog import File, NameIndex, TensorInfo
from ..dtypes import CASTABLE, parse_dtype
from ..errors import AdapterError, CheckpointError, MismatchError, quote, suggest
from ..execute import Executor
from ..formats import read_file, read_files, read_indexed
from ..formats.checks import read_json
from ..formats.discovery import INDEX_SUFFIX, check_no_gap, find_parts
from ..lora.files import ADAPTER_CONFIG
from ..plan.moves import stored_dtype, to_new_tensors
from ..plan.options import LoadOptions, parse_options
from ..sources import Folder, Location, Source, resolve

_log = logging.getLogger(__name__)

_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt")
_OVERLAY = "pytorch_model.bin"


@dataclass(frozen=True)
class LoraConfig:
    rank: int = 0
    lora_alpha: float = 0
    lora_dropout: float = 0.0
    target_modules: list[str] | str = field(default_factory=list)


class _Adapter(NamedTuple):
    file: str
    config: LoraConfig
    tensors: dict[str, TensorInfo]


class CkptDatabase:
    """The tensors of a folder, and of a fine-tune overlay, with one entry for each file."""

    def __init__(self, path: Source | None, ptuning_path: Source | None = None) -> None:
        self._source = "An empty database"
        self._infos: list[TensorInfo] = []  # in read order
        if path is not None:
            folder = _folder(path)
            self._source, self._infos = folder.name, _base(folder)
            if ptuning_path:
                self._infos += _overlay(ptuning_path, {info.file for info in self._infos})
        places = defaultdict(list)
        for place, info in enumerate(self._infos):
            places[info.name].append(place)
        self._places = dict(places)
        self._index = NameIndex(places)
        self._adapters: dict[str, _Adapter] = {}

    def get_pretrain_tensor_names(self) -> list[str]:
        """The names in the base and the overlay, each once, in read order."""
        return list(self._places)

    def load_tensor(
        self, name: str, datatype: torch.dtype | None = torch.float16
    ) -> list[torch.Tensor]:
        """One tensor for each file that holds the name: base files first, the overlay last."""
        return _load([self._infos[at] for at in self._places.get(name, ())], _casting(datatype))

    def get_tensor_type(self, name: str) -> torch.dtype:
        """The stored dtype, in the first file that holds the name."""
        if name not in self._places:
            nearest = suggest(name, self._places)
            raise MismatchError(f"{self._source} has no tensor {quote(name)}. {nearest}")
        return stored_dtype(self._infos[self._places[name][0]])

    def get_tensor_order(self, name: str) -> list[tuple[str, int]]:
        """(file name, position in the read order) for each file that holds it."""
        return [(self._infos[at].file, at) for at in self._places.get(name, ())]

    def load_tensors_by_prefix(
        self, prefix_list: str | Iterable[str], device: str | torch.device, direct_io: bool
    ) -> dict[str, list[torch.Tensor]]:
        """The tensors whose names start with any of the prefixes, as they are stored."""
        prefixes = [prefix_list] if isinstance(prefix_list, str) else list(prefix_list)
        if not all(isinstance(prefix, str) for prefix in prefixes):
            raise TypeError("prefix_list must be a str, or a list or tuple of them")
        names = {name for prefix in prefixes for name in self._index.starting_with(prefix)}
        infos = [self._infos[at] for at in sorted(at for n in names for at in self._places[n])]
        tensors = _load(infos, {"device": device, "io": "direct" if direct_io else "buffered"})
        found: dict[str, list[torch.Tensor]] = {}
        for info, tensor in zip(infos, tensors, strict=True):
            found.setdefault(info.name, []).append(tensor)
        return found

    def load_lora(self, config_name: str, lora_path: Source) -> None:
        """Registers a PEFT adapter's folder under a name. Only its config and header are read."""
        if config_name in self._adapters:
            raise AdapterError(
                f"The adapter name {quote(config_name)} is in use, for "
                f"{self._adapters[config_name].file}. Choose another, or call remove_lora first."
            )
        try:
            self._adapters[config_name] = _adapter(_folder(lora_path))
        except CheckpointError as error:
            raise AdapterError(str(error)) from None

    def remove_lora(self, name: str) -> bool:
        """Whether there was such an adapter."""
        return self._adapters.pop(name, None) is not None

    def get_lora_config(self, config_name: str) -> LoraConfig:
        """Its rank is 0 for an unknown name."""
        adapter = self._adapters.get(config_name)
        if adapter is None:
            return LoraConfig()
        return replace(adapter.config, target_modules=adapter.config.target_modules[:])

    def get_lora_tensor_names(self, config_name: str) -> list[str]:
        adapter = self._adapters.get(config_name)
        return list(adapter.tensors) if adapter else []

    def load_lora_tensor(
        self, lora_name: str, tensor_name: str, datatype: torch.dtype | None = torch.float16
    ) -> list[torch.Tensor]:
        """As `load_tensor`, from an adapter."""
        adapter = self._adapters.get(lora_name)
        info = adapter.tensors.get(tensor_name) if adapter else None
        return _load([info] if info else [], _casting(datatype))

    def has_lora(self) -> bool:
        """Whether there is exactly one adapter, which the engine then merges into the base."""
        return len(self._adapters) == 1

    def get_first_lora_name(self) -> str | None:
        """The name of the adapter that was registered first, if there is any."""
        return next(iter(self._adapters), None)

    def dump_lora_info(self) -> None:
        """Logs each adapter, at INFO."""
        if not self._adapters:
            _log.info("No adapter is registered.")
        for name, (file, config, tensors) in self._adapters.items():
            _log.info("Adapter %r: %d tensors in %s, %s", name, len(tensors), file, config)


def _load(infos: Sequence[TensorInfo], given: LoadOptions) -> list[torch.Tensor]:
    options = parse_options(None, given)
    # By number, as one name can be in several files.
    keys = list(map(str, range(len(infos))))
    loaded = Executor().load(to_new_tensors(infos, keys, options), options) if infos else {}
    return [loaded[key] for key in keys]


def _casting(datatype: torch.dtype | None) -> LoadOptions:
    if datatype is None or parse_dtype(datatype).is_floating_point:
        return {"dtype": datatype}
    # The engine asks for a packed weight by its integer type.
    return {"dtype": lambda info: datatype if info.dtype in CASTABLE else None}


def _folder(path: Source) -> Folder:
    location = resolve(path)
    if location.entry is not None:
        raise CheckpointError(
            f"{location.name} is not a folder. CkptDatabase takes the folder that holds the files."
        )
    return location.folder


def _base(folder: Folder) -> list[TensorInfo]:
    names = find_parts(folder, _SUFFIXES)
    if names[0].endswith(INDEX_SUFFIX):
        return list(read_indexed(Location(folder), names[0]).tensors.values())
    files = read_files(folder, names)
    check_no_gap(
        folder, {n: {i.name for i in f.tensors} for n, f in zip(names, files, strict=True)}
    )
    return [info for file in files for info in file.tensors]


def _overlay(path: Source, base_files: set[str]) -> Sequence[TensorInfo]:
    folder = _folder(path)
    if _OVERLAY not in folder.names():
        _log.warning("%s has no %s, so there is no fine-tune overlay.", folder.name, _OVERLAY)
        return []
    if os.path.realpath(folder.file(_OVERLAY).name) in map(os.path.realpath, base_files):
        return []
    return read_file(folder, _OVERLAY).tensors


def _adapter(folder: Folder) -> _Adapter:
    wanted, names = [f"adapter_model{suffix}" for suffix in _SUFFIXES], folder.names()
    weights = next((name for name in wanted if name in names), None)
    if weights is None:
        raise AdapterError(f"{folder.name} is not a PEFT adapter: it has no {' or '.join(wanted)}.")
    config = _lora_config(folder.file(ADAPTER_CONFIG))
    found = read_file(folder, weights)
    return _Adapter(found.file.name, config, {info.name: info for info in found.tensors})


def _lora_config(file: File) -> LoraConfig:
    given = read_json(file)
    rank, alpha = given.get("r"), given.get("lora_alpha")
    dropout, targets = given.get("lora_dropout") or 0.0, given.get("target_modules") or []
    for key, is_valid in {
        "r": type(rank) is int and rank > 0,
        "lora_alpha": type(alpha) in (int, float),
        "lora_dropout": type(dropout) in (int, float),
        "target_modules": type(targets) in (str, list) and all(type(t) is str for t in targets),
    }.items():
        if not is_valid:
            raise AdapterError(f'{file.name} is not a LoRA config: "{key}" is missing or wrong.')
    # The engine scales by lora_alpha / rank, and this interface has no way to tell it otherwise.
    for key in ("use_rslora", "use_dora", "rank_pattern", "alpha_pattern"):
        if given.get(key):
            _log.warning("%s sets %s: lora_alpha / rank is not its whole scale.", file.name, key)
    return LoraConfig(given["r"], given["lora_alpha"], dropout, targets)
