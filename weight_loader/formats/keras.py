"""Keras's files: the .keras archive, a bare HDF5 file, and the index of a sharded save."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ..catalog import Catalog, File, FileCatalog, TensorInfo
from ..errors import CheckpointError, format_bytes, quote
from ..sources import Folder
from . import hdf5, npz
from .archive import ZIP_MAGIC, Member, read_members, release, verify_members
from .checks import MOST_HEADER_BYTES, corrupt, read_start
from .index import check_inside, of_other_save, read_weight_map
from .regions import Region

# In the metadata, before the name of an archive's member that is not text.
BINARY_PREFIX = "base64:"

CONFIG, METADATA, ASSETS = "config.json", "metadata.json", "assets"
HDF5_WEIGHTS = "model.weights.h5"
_WEIGHTS = {HDF5_WEIGHTS: hdf5.read, "model.weights.npz": npz.read}
TRAINING_STATE = ("optimizer/", "optimizer_weights/", "metrics/")


def read(folder: Folder, name: str) -> FileCatalog:
    """By content: before version 2.13, a file named .keras was HDF5."""
    file = folder.file(name)
    is_archive = read_start(file).startswith(ZIP_MAGIC)
    found = _read_archive(file) if is_archive else hdf5.read(Region.whole(file))
    beside = frozenset(i.name for i in found.tensors if i.name.startswith(TRAINING_STATE))
    return replace(found, beside=beside)


def _read_archive(file: File) -> FileCatalog:
    members = read_members(Region.whole(file))
    weights = next((name for name in _WEIGHTS if name in members), None)
    if weights is None:
        raise CheckpointError(
            f"{file.name} is a zip archive with no {' or '.join(_WEIGHTS)} at its top, so it is "
            "not a Keras model. If the model is inside it, unpack it."
        )
    texts = _texts(file, members)
    found = _WEIGHTS[weights](members[weights].data)
    release(members[weights])
    verify = partial(verify_members, members.values())
    return FileCatalog(file, found.tensors, found.metadata | texts, verify)


def _texts(file: File, members: dict[str, Member]) -> dict[str, str]:
    wanted = [m for n, m in members.items() if is_member(n) and not n.startswith(BINARY_PREFIX)]
    if (size := sum(member.data.size for member in wanted)) > MOST_HEADER_BYTES:
        raise CheckpointError(
            f"The config and assets of {file.name} are {format_bytes(size)}, over the limit of 100 "
            "MB. If you trust it, unpack it and open its model.weights.h5."
        )
    for member in wanted:
        check_inside(file, member.name)  # whoever reads them may write them out under these names
    return as_metadata({member.name: member.read() for member in wanted})


def is_member(key: str) -> bool:
    """Whether a name in an archive, or a key of the metadata, is of the config or the assets."""
    name = key.removeprefix(BINARY_PREFIX)
    return name in (CONFIG, METADATA) or name.startswith(ASSETS + "/")


def as_metadata(members: Mapping[str, bytes]) -> dict[str, str]:
    texts = {}
    for name, content in members.items():
        try:
            texts[name] = content.decode()
        except UnicodeDecodeError:
            texts[BINARY_PREFIX + name] = base64.b64encode(content).decode()
    return texts


@dataclass(frozen=True)
class KerasIndex:
    """Says which files hold each group of variables. One group can be spread over several."""

    file: File
    places: set[tuple[str, str]]  # of group and shard
    shards: list[str]

    def assign(self, source: str, files: Sequence[FileCatalog]) -> Catalog:
        tensors: dict[str, TensorInfo] = {}
        absent = set(self.places)
        for shard, found in zip(self.shards, files, strict=True):
            absent -= {(key.partition(":")[2].rpartition("/")[0], shard) for key in found.metadata}
            for info in found.tensors:
                if (place := (info.name.rpartition("/")[0], shard)) in self.places:
                    absent.discard(place)
                    if tensors.setdefault(info.name, info) is not info:
                        raise of_other_save(self.file, f"has {quote(info.name)} in two shards")
        if absent:
            group, shard = min(absent)
            raise of_other_save(self.file, f"puts {quote(group)} in {shard}, which lacks it")
        return Catalog(source, tensors, tuple(files))


def read_index(file: File) -> KerasIndex:
    places = set()
    for group, given in read_weight_map(file).items():
        for shard in given if isinstance(given, list) and given else [given]:
            if not isinstance(shard, str):
                raise corrupt(file, f"its entry for {quote(group)} is not a list of file names")
            check_inside(file, shard)
            places.add((group.strip("/"), shard))
    return KerasIndex(file, places, sorted({shard for _, shard in places}))
