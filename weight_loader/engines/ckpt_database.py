"""rtp-llm's CkptDatabase: a folder's files, unmerged, behind the interface that engine expects."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch

from ..box import Box
from ..catalog import File, NameIndex, TensorInfo
from ..devices import HOST
from ..dtypes import CASTABLE, parse_dtype
from ..errors import AdapterError, CheckpointError, MismatchError, quote, suggest
from ..execute import Executor
from ..formats import read_file, read_files, read_indexed
from ..formats.checks import read_json
from ..formats.discovery import INDEX_SUFFIX, check_no_gap, find_parts
from ..lora.files import ADAPTER_CONFIG
from ..plan.moves import make_move, stored_dtype, to_new_tensors
from ..plan.options import LoadOptions, parse_options
from ..sources import Folder, Location, Source, resolve

T = TypeVar("T")

_log = logging.getLogger(__name__)

_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt")
_OVERLAY = "pytorch_model.bin"
# rtp-llm calls this keyword `datatype`, and `data_type` in its newest version.
_SAME: Any = ...


@dataclass(frozen=True)
class LoraConfig:
    rank: int = 0
    lora_alpha: float = 0
    lora_dropout: float = 0.0
    target_modules: list[str] | str = field(default_factory=list, hash=False)
    name: str = ""

    def get_scale(self) -> float:
        return self.lora_alpha / self.rank


class CkptFile:
    """One file of a database."""

    def __init__(self, file: File, infos: Iterable[TensorInfo]) -> None:
        self.file_name, self.file_size = file.name, file.size
        self.infos = {info.name: info for info in infos}  # in read order

    def is_safetensor(self) -> bool:
        return self.file_name.endswith(_SUFFIXES[0])

    def get_tensor_names(self) -> list[str]:
        return list(self.infos)

    def get_tensor_type(self, name: str) -> torch.dtype:
        return stored_dtype(_find(self.infos, name, self.file_name))

    def get_tensor_read_order(self, name: str) -> int:
        return _find(self._positions, name, self.file_name)

    @cached_property
    def _positions(self) -> dict[str, int]:
        return NameIndex(self.infos).position

    def load_tensor(self, name: str, datatype: torch.dtype | None = torch.float16) -> torch.Tensor:
        return _load([_find(self.infos, name, self.file_name)], _casting(datatype))[0]

    def load_tensors(
        self, device: str | torch.device = "cuda:0", direct_io: bool = True
    ) -> dict[str, torch.Tensor]:
        tensors = _load(list(self.infos.values()), _reading(device, direct_io))
        return dict(zip(self.infos, tensors, strict=True))


class _Adapter(NamedTuple):
    file: CkptFile
    config: LoraConfig


class AdapterFiles(NamedTuple):
    LoraFileList: dict[LoraConfig, list[CkptFile]]


class CkptDatabase:
    """The tensors of a folder, and of a fine-tune overlay, with one entry for each file."""

    def __init__(
        self, path: Source | None, ptuning_path: Source | None = None, recycle_handles: bool = False
    ) -> None:
        """`recycle_handles` changes nothing, as no file is kept open."""
        self._source = "An empty database"
        self._base: list[CkptFile] = []
        self._overlay: list[CkptFile] = []
        self._index_fields: dict[str, Any] = {}
        if path is not None:
            folder = _folder(path)
            self._source, (self._base, self._index_fields) = folder.name, _base(folder)
            if ptuning_path:
                self._overlay = _overlay(ptuning_path, {file.file_name for file in self._base})
        self._adapters: dict[str, _Adapter] = {}
        self._list_tensors()

    def _list_tensors(self) -> None:
        self._infos = [info for file in self._base + self._overlay for info in file.infos.values()]
        places = defaultdict(list)
        for place, info in enumerate(self._infos):
            places[info.name].append(place)
        self._places = dict(places)
        self._index = NameIndex(places)

    @property
    def pretrain_file_list(self) -> list[CkptFile]:
        return list(self._base)

    @property
    def finetune_file_list(self) -> list[CkptFile]:
        return list(self._overlay)

    @property
    def lora_ckpt(self) -> AdapterFiles:
        return AdapterFiles({config: [file] for file, config in self._adapters.values()})

    # As rtp-llm spelled them in March 2025.
    PretrainFileList, FinetuneFileList, LoraCkpt = pretrain_file_list, finetune_file_list, lora_ckpt

    @property
    def is_safetensor(self) -> bool:
        return all(file.is_safetensor() for file in self._base)

    @property
    def is_ft_style(self) -> bool:
        """Whether the engine exported these weights itself."""
        return bool(self._index_fields.get("is_ft_style_weight"))

    @property
    def ft_weight_params(self) -> dict[str, Any] | None:
        """The settings of that export."""
        return self._index_fields.get("__env__params__") if self.is_ft_style else None

    def get_max_file_size(self) -> int:
        return max((file.file_size for file in self._base), default=0)

    def filter_by_tensor_name_regexes(
        self, required_tensor_patterns: Sequence[re.Pattern[str]]
    ) -> None:
        """Keeps the base files in which a whole name matches. If none does, all stay."""
        self._base = [
            file
            for file in self._base
            if any(any(map(pattern.fullmatch, file.infos)) for pattern in required_tensor_patterns)
        ] or self._base
        self._list_tensors()

    def has_tensor(self, name: str) -> bool:
        return name in self._places

    def get_pretrain_tensor_names(self) -> list[str]:
        """The names in the base and the overlay, each once, in read order."""
        return list(self._places)

    def load_tensor(
        self,
        name: str,
        datatype: torch.dtype | None = torch.float16,
        *,
        data_type: torch.dtype | None = _SAME,
    ) -> list[torch.Tensor]:
        """One tensor for each file that holds the name: base files first, the overlay last."""
        infos = [self._infos[at] for at in self._places.get(name, ())]
        return _load(infos, _casting(datatype if data_type is _SAME else data_type))

    def load_tensor_slice(
        self, name: str, tensor_slice: Sequence[int | slice], data_type: torch.dtype | None
    ) -> torch.Tensor:
        """A part of the tensor in the last file that holds it. An integer drops its axis."""
        info = self._infos[_find(self._places, name, self._source)[-1]]
        shape = torch.empty(info.shape, device="meta")[tuple(tensor_slice)].shape
        part = tuple(
            at if isinstance(at, slice) else slice(at, at + 1 or None) for at in tensor_slice
        )
        return _load([info], {**_casting(data_type), "slices": {name: part}})[0].view(shape)

    def get_tensor_shape(self, name: str) -> torch.Size:
        """In the last file that holds the name."""
        return torch.Size(self._infos[_find(self._places, name, self._source)[-1]].shape)

    def get_tensor_type(self, name: str) -> torch.dtype:
        """The stored dtype, in the first file that holds the name."""
        return stored_dtype(self._infos[_find(self._places, name, self._source)[0]])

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
        tensors = _load(infos, _reading(device, direct_io))
        found: dict[str, list[torch.Tensor]] = {}
        for info, tensor in zip(infos, tensors, strict=True):
            found.setdefault(info.name, []).append(tensor)
        return found

    def fastsafetensors_weights_iterator(
        self,
        device: str | torch.device,
        use_tqdm_on_load: bool = False,
        stacked_key_config: Mapping[str, str] | None = None,
        local_copyout_filter: Callable[[str], bool] | None = None,
        stacked_moe_mode: str | None = None,
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """The base's tensors as they are stored. Only those that the filter takes are read.

        `stacked_key_config` gives a stack's experts names of their own, in either mode.
        """
        options = parse_options(None, {"device": device, "progress": bool(use_tqdm_on_load)})
        wanted: list[tuple[str, TensorInfo, Box | None]] = []
        for info in (info for file in self._base for info in file.infos.values()):
            if (template := (stacked_key_config or {}).get(info.name)) is None:
                wanted.append((info.name, info, None))
                continue
            for expert in range(info.shape[0]):
                box = Box([slice(expert, expert + 1, 1), *Box.whole(info.shape[1:])])
                wanted.append((template.format(expert_id=expert), info, box))
        wanted = [one for one in wanted if not local_copyout_filter or local_copyout_filter(one[0])]
        moves = [
            make_move(str(number), info, part=part, device=options.device or HOST)
            for number, (_, info, part) in enumerate(wanted)
        ]
        with closing(Executor().stream(moves, options)) as tensors:
            for number, tensor in tensors:
                name, _, part = wanted[int(number)]
                yield name, tensor if part is None else tensor[0]

    def load_lora(self, config_name: str, lora_path: Source) -> None:
        """Registers a PEFT adapter's folder under a name. Only its config and header are read."""
        if config_name in self._adapters:
            raise AdapterError(
                f"The adapter name {quote(config_name)} is in use, for "
                f"{self._adapters[config_name].file.file_name}. Choose another, or call "
                "remove_lora first."
            )
        try:
            self._adapters[config_name] = _adapter(config_name, _folder(lora_path))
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
        return adapter.file.get_tensor_names() if adapter else []

    def load_lora_tensor(
        self,
        lora_name: str,
        tensor_name: str,
        datatype: torch.dtype | None = torch.float16,
        *,
        data_type: torch.dtype | None = _SAME,
    ) -> list[torch.Tensor]:
        """As `load_tensor`, from an adapter."""
        adapter = self._adapters.get(lora_name)
        info = adapter.file.infos.get(tensor_name) if adapter else None
        return _load(
            [info] if info else [], _casting(datatype if data_type is _SAME else data_type)
        )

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
        for name, (file, config) in self._adapters.items():
            _log.info(
                "Adapter %r: %d tensors in %s, %s", name, len(file.infos), file.file_name, config
            )


def _load(infos: Sequence[TensorInfo], given: LoadOptions) -> list[torch.Tensor]:
    options = parse_options(None, given)
    # By number, as one name can be in several files.
    keys = list(map(str, range(len(infos))))
    loaded = Executor().load(to_new_tensors(infos, keys, options), options) if infos else {}
    return [loaded[key] for key in keys]


def _find(known: Mapping[str, T], name: str, source: str) -> T:
    if name not in known:
        raise MismatchError(f"{source} has no tensor {quote(name)}. {suggest(name, known)}")
    return known[name]


def _reading(device: str | torch.device, direct_io: bool) -> LoadOptions:
    return {"device": device, "io": "direct" if direct_io else "buffered"}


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


def _base(folder: Folder) -> tuple[list[CkptFile], dict[str, Any]]:
    """The files, and the fields of their index."""
    names = find_parts(folder, _SUFFIXES)
    if names[0].endswith(INDEX_SUFFIX):
        catalog, assigned = read_indexed(Location(folder), names[0]), defaultdict(list)
        for info in catalog.tensors.values():
            assigned[info.file].append(info)
        fields = read_json(folder.file(names[0]))
        fields.pop("weight_map", None)
        return [CkptFile(found.file, assigned[found.file.name]) for found in catalog.files], fields
    files = read_files(folder, names)
    check_no_gap(
        folder, {n: {i.name for i in f.tensors} for n, f in zip(names, files, strict=True)}
    )
    return [CkptFile(found.file, found.tensors) for found in files], {}


def _overlay(path: Source, base_files: set[str]) -> list[CkptFile]:
    folder = _folder(path)
    if _OVERLAY not in folder.names():
        _log.warning("%s has no %s, so there is no fine-tune overlay.", folder.name, _OVERLAY)
        return []
    if os.path.realpath(folder.file(_OVERLAY).name) in map(os.path.realpath, base_files):
        return []
    found = read_file(folder, _OVERLAY)
    return [CkptFile(found.file, found.tensors)]


def _adapter(name: str, folder: Folder) -> _Adapter:
    wanted, names = [f"adapter_model{suffix}" for suffix in _SUFFIXES], folder.names()
    weights = next((file for file in wanted if file in names), None)
    if weights is None:
        raise AdapterError(f"{folder.name} is not a PEFT adapter: it has no {' or '.join(wanted)}.")
    config = _lora_config(folder.file(ADAPTER_CONFIG))
    found = read_file(folder, weights)
    return _Adapter(CkptFile(found.file, found.tensors), replace(config, name=name))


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
