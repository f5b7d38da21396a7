"""What the files of a checkpoint are called, and the index that ties its shards together."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ..errors import CheckpointError, format_bytes
from ..formats import FORMATS
from ..formats.checks import MOST_HEADER_BYTES
from ..formats.discovery import INDEX_SUFFIX, find_model
from ..sources import LocalFolder

SAFETENSORS, KERAS_WEIGHTS, KERAS = ".safetensors", ".weights.h5", ".keras"
ADAPTER = "adapter_model"
# Their libraries look for the weights under these names.
_STEMS = (ADAPTER, "diffusion_pytorch_model")


def stem_among(names: Iterable[str]) -> str:
    return next((stem for name in names for stem in _STEMS if name.startswith(stem)), "model")


def index_name(stem: str) -> str:
    return stem + SAFETENSORS + INDEX_SUFFIX


def encode_index(shard_of: Mapping[str, str], nbytes: int) -> bytes:
    """Indented as transformers writes it, unless only the compact form is within our limit."""
    index = {"metadata": {"total_size": nbytes}, "weight_map": shard_of}
    for indent, colon in ((2, ": "), (None, ":")):
        text = json.dumps(
            index, indent=indent, separators=(",", colon), sort_keys=True, ensure_ascii=False
        )
        if len(data := f"{text}\n".encode()) <= MOST_HEADER_BYTES:
            return data
    raise CheckpointError(
        f"The index of {len(shard_of):,} tensors would take {format_bytes(len(data))}, over the "
        "limit of 100 MB, so it could not be read. Shorten the names, or write several checkpoints."
    )


@dataclass(frozen=True)
class _PlannedFolder(LocalFolder):
    planned: list[str]

    def names(self) -> list[str]:
        return self.planned


def opens_as(folder: str, *added: str) -> list[str]:
    """The index or the files that a folder would open as, with `added`; none if it would not."""
    names = {*LocalFolder(folder).names(), *added}
    try:
        return find_model(_PlannedFolder(folder, sorted(names)), [f.suffixes for f in FORMATS])
    except CheckpointError:
        return []
