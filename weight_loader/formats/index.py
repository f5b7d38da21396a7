"""The index of a sharded checkpoint: a JSON map from each tensor to the file that holds it."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from .._core import WeightMap
from ..catalog import Catalog, File, FileCatalog, TensorInfo
from ..errors import CheckpointError, format_names, quote
from .checks import corrupt, read_json, read_json_bytes
from .regions import unloadable

# Checked as text: in the hub's cache every shard is a link that leads out of its folder.
_ESCAPES = re.compile(r"^([/\\]|[A-Za-z]:|$)|(^|[/\\])\.\.([/\\]|$)|://|\0")


@dataclass(frozen=True)
class Index:
    file: File
    data: bytearray
    usual: WeightMap | None
    shards: list[str]

    def assign(self, source: str, files: Sequence[FileCatalog]) -> Catalog:
        """The tensors that it names. A shard can hold a stale copy of one, which is passed over."""
        names = [[info.name for info in found.tensors] for found in files]
        if self.usual and self.usual.lists(names):
            infos = chain.from_iterable(found.tensors for found in files)
            return Catalog(source, dict(zip(chain(*names), infos, strict=True)), tuple(files))

        shard_of = _shard_of(self.file, self.data)
        tensors = {
            info.name: info
            for shard, found in zip(self.shards, files, strict=True)
            for info in found.tensors
            if shard_of.get(info.name) == shard
        }
        is_all = len(tensors) == sum(len(found.tensors) for found in files)
        strays = {} if is_all else self._strays(files, tensors)
        unlisted = {name: info for name, info in strays.items() if name not in shard_of}
        if len(unlisted) < len(strays):  # some are not in the shard that it says
            tensors = {n: tensors.get(n) or strays[n] for n in chain(*names) if n in shard_of}
        if not tensors:
            raise of_other_save(self.file, "lists none of the tensors that its shards hold")
        # Published indexes list tied heads and draft layers that were dropped.
        if len(tensors) < len(shard_of):
            absent = [name for name in shard_of if name not in tensors]
            warnings.warn(
                f"{self.file.name} lists {format_names(absent)}, which no shard holds. If the "
                "model needs them, the index and the shards are from different saves; fetch them "
                "again together.",
                stacklevel=2,
            )
        if unlisted:
            warnings.warn(
                f"{self.file.name} leaves out {format_names(unlisted)}, which its shards hold. "
                "They may be stale, and are loaded only into a model that needs them.",
                stacklevel=2,
            )
        return Catalog(source, tensors, tuple(files), unlisted=unlisted)

    def _strays(
        self, files: Sequence[FileCatalog], placed: dict[str, TensorInfo]
    ) -> dict[str, TensorInfo]:
        """What the shards hold, but not where the index says."""
        strays: dict[str, TensorInfo] = {}
        for found in files:
            for info in found.tensors:
                if info.name not in placed and strays.setdefault(info.name, info) is not info:
                    cause = "is in several shards, and the index names none of them: correct it"
                    strays[info.name] = unloadable(self.file, info.name, cause)
        return strays


def of_other_save(index: File, sign: str) -> CheckpointError:
    return CheckpointError(
        f"{index.name} {sign}. The index and the shards are from different saves; fetch them "
        "again together."
    )


def check_inside(file: File, name: str) -> None:
    """Refuses a file name, found in `file`, that leads out of its folder."""
    if _ESCAPES.search(name):
        raise CheckpointError(
            f"{file.name} points outside its folder, at {quote(name)}. An index may name only "
            "files beside or below it."
        )


def read_weight_map(file: File, data: bytearray | None = None) -> dict[str, Any]:
    weight_map = read_json(file, data).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(
            f'{file.name} is not a checkpoint index: it has no "weight_map" of tensors to files. '
            "Name the model's folder, or a weights file."
        )
    return weight_map


def read_index(file: File) -> Index:
    data, usual = read_json_bytes(file), None
    try:
        usual = WeightMap(bytes(data))
        shards = usual.shards()
    except (ValueError, OverflowError):
        shards = sorted(set(_shard_of(file, data).values()))
    for shard in shards:
        check_inside(file, shard)
    return Index(file, data, usual, shards)


def _shard_of(file: File, data: bytearray) -> dict[str, str]:
    shard_of = read_weight_map(file, data)
    if set(map(type, shard_of.values())) != {str}:
        name = next(name for name, shard in shard_of.items() if not isinstance(shard, str))
        raise corrupt(file, f"its entry for {quote(name)} is not a file name")
    return shard_of
