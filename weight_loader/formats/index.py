"""The index of a sharded checkpoint: a JSON map from each tensor to the file that holds it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..catalog import File, FileCatalog, TensorInfo
from ..errors import CheckpointError, quote
from .checks import corrupt, read_json

# Checked as text: in the hub's cache every shard is a link that leads out of its folder.
_ESCAPES = re.compile(r"^([/\\]|[A-Za-z]:|$)|(^|[/\\])\.\.([/\\]|$)|://|\0")


@dataclass(frozen=True)
class Index:
    file: File
    shard_of: dict[str, str]
    shards: list[str]

    def assign(self, files: Sequence[FileCatalog]) -> dict[str, TensorInfo]:
        """The tensors that it names. Shards can hold stale ones too, which are passed over."""
        shard_of = self.shard_of.get
        tensors = {
            info.name: info
            for shard, found in zip(self.shards, files, strict=True)
            for info in found.tensors
            if shard_of(info.name) == shard
        }
        if len(tensors) < len(self.shard_of):
            name = next(name for name in self.shard_of if name not in tensors)
            sign = f"puts {quote(name)} in {self.shard_of[name]}, which lacks it"
            raise of_other_save(self.file, sign)
        return tensors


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


def read_weight_map(file: File) -> dict[str, Any]:
    weight_map = read_json(file).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(
            f'{file.name} is not a checkpoint index: it has no "weight_map" of tensors to files. '
            "Name the model's folder, or a weights file."
        )
    return weight_map


def read_index(file: File) -> Index:
    shard_of = read_weight_map(file)
    if set(map(type, shard_of.values())) != {str}:
        name = next(name for name, shard in shard_of.items() if not isinstance(shard, str))
        raise corrupt(file, f"its entry for {quote(name)} is not a file name")
    shards = sorted(set(shard_of.values()))
    for shard in shards:
        check_inside(file, shard)
    return Index(file, shard_of, shards)
