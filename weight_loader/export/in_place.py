"""Replaces the weights in a folder, and touches nothing else in it.

One rename must switch all shards at once, though old and new ones may share names. So the new
shards wait in a hidden staging folder, and an index that names them there is renamed into place.
That is the commit. Then the old files go, the new ones are linked under their usual names, and
the index is replaced again, or removed. After each step the folder opens as one whole model.
"""

import errno
import fcntl
import json
import os
import re
import secrets
import shutil
import stat
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import CheckpointError, format_names
from ..formats import read_catalog
from ..formats.discovery import INDEX_SUFFIX
from ..formats.index import read_index
from ..sources import LocalFolder, Location
from . import atomic
from .layout import ADAPTER, SAFETENSORS, encode_index, index_name, opens_as

DRAFT = "save"  # the name in the folder that drafts are made for
_LOCK = ".save.lock"
# A path in it is no longer than a shard's usual name, so its index is within the limit too.
_STAGING = re.compile(r"\.save-[0-9a-f]{8}")
_JOURNAL = "replaced.json"  # the old model's files, once no index names them any more
# A folder can open as any weights file at all, such as a replay buffer.
_SURELY_THE_MODEL = re.compile(
    r"(adapter_|(diffusion_)?pytorch_)?model(-\d+-of-\d+)?\.(bin|pth?|ckpt|keras|(weights\.)?h5)"
    r"|.*\.index\.json"
)


def is_temporary(name: str) -> bool:
    """Whether an entry of a folder was made by a save that is running, or was killed."""
    return name == _LOCK or bool(_STAGING.fullmatch(name)) or atomic.is_draft(name, DRAFT)


def sweep(folder: Path) -> None:
    """Removes what killed saves left, unless the folder's model is now in it."""
    atomic.sweep(folder / DRAFT, lambda _: False)
    if any(map(_STAGING.fullmatch, os.listdir(folder))):
        with _commit_lock(folder):
            _remove_unused_staging(folder)


def check(folder: Path, stem: str, overwrite: bool) -> list[str]:
    """The files of the model that a save would replace."""
    names = LocalFolder(str(folder)).names()
    usual = re.compile(rf"{stem}(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
    if not (replaced := list(filter(usual.fullmatch, names))):
        model = {f"{ADAPTER}.bin"}.intersection(names) if stem == ADAPTER else opens_as(str(folder))
        replaced = list(filter(_SURELY_THE_MODEL.fullmatch, model))
    listed = {n for i in replaced if i.endswith(INDEX_SUFFIX) for n in _listed_by(folder, i)}
    replaced = sorted(listed.intersection(names).union(replaced))
    if replaced and not overwrite:
        raise CheckpointError(
            f"{folder} already exists, and holds a model. To replace it, pass overwrite=True. That "
            f"removes {format_names(replaced, 20)}."
        )
    return replaced


def commit(draft: Path, folder: Path, stem: str, overwrite: bool) -> None:
    """Makes the draft's weights, which have been synced, the model of `folder`."""
    if not folder.exists():
        try:
            return atomic.commit(draft, None, folder, replace=False)
        except OSError as error:  # unless another writer made it just now
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                raise
    with _commit_lock(folder):
        replaced, whole = check(folder, stem, overwrite), stem + SAFETENSORS
        _inherit_mode(draft, folder, replaced)
        try:
            if (draft / whole).exists() and replaced in ([], [whole]):
                _publish(draft / whole, folder / whole)
            else:
                _switch(draft, folder, stem, replaced)
        finally:
            _remove_unused_staging(folder)
    return None


def warn_of_kept(folder: Path) -> None:
    """Under a name of its own it may be another model, such as an EMA copy, so it stays."""
    if kept := [name for name in opens_as(str(folder)) if name.endswith(SAFETENSORS)]:
        warnings.warn(
            f"{folder} keeps {format_names(kept)}, but will open as the new weights. If that is "
            "the old model, remove it: some engines read every safetensors file of a folder.",
            stacklevel=4,
        )


def _switch(draft: Path, folder: Path, stem: str, replaced: list[str]) -> None:
    index, whole = folder / index_name(stem), stem + SAFETENSORS
    entry = whole if (draft / whole).exists() else index.name
    catalog = read_catalog(Location(LocalFolder(str(draft)), entry))
    shard_of = {name: os.path.basename(info.file) for name, info in catalog.tensors.items()}
    nbytes = sum(info.nbytes for info in catalog.tensors.values())
    shards = [os.path.basename(found.file.name) for found in catalog.files]

    (staging := folder / f".save-{secrets.token_hex(4)}").mkdir()
    staged = {name: f"{staging.name}/{n}{SAFETENSORS}" for n, name in enumerate(shards, 1)}
    mode, pending = stat.S_IMODE((draft / entry).stat().st_mode), staging / "pending"

    def publish_index(weight_map: dict[str, str]) -> None:
        pending.write_bytes(encode_index(weight_map, nbytes))
        with suppress(OSError):
            pending.chmod(mode)
        _publish(pending, index)

    for name in shards:
        os.rename(draft / name, folder / staged[name])
    (staging / _JOURNAL).write_text(json.dumps(replaced))
    atomic.sync(staging / _JOURNAL, staging, folder)
    publish_index({name: staged[shard] for name, shard in shard_of.items()})

    # Old shards go first, so that a reader that ignores the index never finds both kinds. A whole
    # file is renamed over, and other formats go last, so that its own readers always find one.
    old = [name for name in replaced if name != index.name and (name, entry) != (whole, whole)]
    for name in old:
        if name.endswith(SAFETENSORS):
            (folder / name).unlink(missing_ok=True)
    for name in shards:
        try:
            os.link(folder / staged[name], pending)
        except OSError:  # exFAT and mounted buckets have no hard links
            shutil.copyfile(folder / staged[name], pending)
            with suppress(OSError):
                pending.chmod(mode)
        _publish(pending, folder / name)
    for name in old:
        if not name.endswith(SAFETENSORS):
            (folder / name).unlink(missing_ok=True)
    if entry != whole:
        publish_index(shard_of)
    else:
        index.unlink()
        atomic.sync(folder)


def _publish(new: Path, place: Path) -> None:
    atomic.sync(new)
    os.replace(new, place)
    atomic.sync(place.parent)


def _listed_by(folder: Path, index: str) -> list[str]:
    """The weights files that an index stands for. A corrupt one stands for none."""
    try:
        shards = read_index(LocalFolder(str(folder)).file(index)).shards
    except CheckpointError:
        return []
    ending = os.path.splitext(index.removesuffix(INDEX_SUFFIX))[1]
    listed = [os.path.normpath(shard) for shard in shards if shard.endswith(ending)]
    for staging in filter(_STAGING.fullmatch, {os.path.dirname(shard) for shard in listed}):
        with suppress(FileNotFoundError):
            listed += json.loads((folder / staging / _JOURNAL).read_bytes())
    return listed


def _inherit_mode(draft: Path, folder: Path, replaced: list[str]) -> None:
    """Weights that were private stay private."""
    if replaced:
        for new in draft.iterdir():
            atomic.copy_mode(folder / replaced[0], new)


def _remove_unused_staging(folder: Path) -> None:
    names = os.listdir(folder)
    if unused := list(filter(_STAGING.fullmatch, names)):
        for index in (folder / name for name in names if name.endswith(index_name(""))):
            text = index.read_bytes() if index.is_file() else b""
            unused = [name for name in unused if name.encode() not in text]
    for name in unused:
        shutil.rmtree(folder / name, ignore_errors=True)


@contextmanager
def _commit_lock(folder: Path) -> Iterator[None]:
    """Saves into one folder take turns. The folder itself may be locked by whoever runs us."""
    path = folder / _LOCK
    while True:
        with path.open("ab") as file:
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            try:
                if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    continue
            except FileNotFoundError:  # its last holder removed it
                continue
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
            return
