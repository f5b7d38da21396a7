"""From contents to a destination, in the format that its name asks for."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ..checkpoint import Checkpoint
from ..errors import CheckpointError, format_names
from ..formats.checks import read_json
from ..formats.discovery import INDEX_SUFFIX
from ..formats.keras import is_member
from ..formats.regions import SKIPPED
from ..formats.side_files import side_weights
from ..lora.files import ADAPTER_CONFIG
from ..modelspec import _PREFIX, _REQUIRED
from ..plan.options import Options
from ..sources import LocalFolder, Source, is_url
from . import keras, keras_files, safetensors, sidecars
from .contents import OutputCheckpoint, OutputTensor, Sidecar
from .destination import OutputPath
from .guard import Inputs
from .hashes import HASH_KEY
from .layout import ADAPTER, KERAS, SAFETENSORS, index_name, opens_as, stem_among
from .sentence_transformers import MODULES


@dataclass(frozen=True)
class Written:
    dest: str
    tensors: int
    files: Mapping[str, int]  # the size of each


def parse_metadata(metadata: Mapping[str, str] | None, destination: OutputPath) -> dict[str, str]:
    if not isinstance(metadata, Mapping | None):
        raise TypeError(f"metadata must be a mapping, not {type(metadata).__name__}")
    for key, value in (metadata or {}).items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(f"metadata maps str to str, but has {key!r}: {value!r}")
    if metadata and destination.suffix not in (None, SAFETENSORS):
        raise ValueError(f"{destination.name} cannot hold metadata; only safetensors can")
    return dict(metadata or {})


def carried(
    source: Checkpoint, entries: Sequence[OutputTensor], options: Options
) -> OutputCheckpoint:
    """These tensors, with all that the source has beside its own."""
    catalog, location = source._catalog, source._location
    members = keras_files.find(location, catalog)
    stem = stem_among([os.path.basename(catalog.files[0].file.name)])
    metadata = {
        key: value
        for key, value in catalog.metadata.items()
        if key not in ("format", HASH_KEY)
        and not key.startswith(("modelspec.hash_", "sshs_"))  # other hashes of the old data
        and not key.startswith(SKIPPED)
        and not (members and is_member(key))
    }
    files: Mapping[str, Sidecar] = members or sidecars.find(location, stem)
    return OutputCheckpoint(entries, options, metadata, files, keras=members, stem=stem)


def warn_of_left_out(
    source: Checkpoint, contents: OutputCheckpoint, destination: OutputPath
) -> None:
    """Names the parts of the source that the output will lack."""
    location = source._location
    if lost := [key.removeprefix(SKIPPED) for key in source.metadata if key.startswith(SKIPPED)]:
        warnings.warn(
            f"{location.name} also holds {format_names(lost)}. They are not numbers, and are left "
            "out.",
            stacklevel=2,
        )
    if location.entry is not None and contents.stem != ADAPTER:  # the user chose one file
        return
    if destination.suffix and MODULES in contents.sidecars:
        warnings.warn(
            f"{destination.name} gets none of the modules in {location.folder.name}/{MODULES}, "
            "such as pooling and dense. Write a folder, which gets them too.",
            stacklevel=2,
        )
    read = {os.path.basename(found.file.name) for found in source._catalog.files}
    if left := [n for n in side_weights(location.folder, contents.stem) if n not in read]:
        warnings.warn(
            f"{location.folder.name} also holds the weights {format_names(left)}, which are left "
            "out. If they belong to the model, as a head or a projector does, copy them too.",
            stacklevel=2,
        )


def warn_of_partial_modelspec(stated: Mapping[str, str], contents: OutputCheckpoint) -> None:
    absent = [key for key in _REQUIRED if not contents.metadata.get(_PREFIX + key)]
    if absent and any(key.startswith(_PREFIX) and key != HASH_KEY for key in stated):
        warnings.warn(
            f"The ModelSpec metadata lacks {format_names(absent)}, which ModelSpec requires, so "
            "other tools may ignore it. Give each as a flag, or to build_metadata.",
            stacklevel=3,
        )


def check_destination(
    destination: OutputPath, source: Checkpoint, contents: OutputCheckpoint, more: Iterable[Source]
) -> None:
    """`more` holds overlays, adapters and tokenizers. All of such a folder counts."""
    destination.check(_inputs_of(source, contents, more), contents.stem)
    if contents.stem == ADAPTER:
        _warn_of_lost_config(destination, contents)
    folder, name = os.path.split(destination.name)
    is_inside = destination.suffix and folder == source._location.name
    # With no index, engines read every weights file of a folder.
    model = opens_as(folder, name) if is_inside else []
    if is_inside and (model != opens_as(folder) or not _is_settled(model, name)):
        warnings.warn(
            f"With {name} in it, {folder} holds two models, and may no longer load as the one that "
            "it does now. Move the new file elsewhere, or open each by its file's name.",
            stacklevel=3,
        )


def _is_settled(model: list[str], added: str) -> bool:
    ending = os.path.splitext(added)[1]
    return bool(model) and (added in model or not model[0].endswith(ending))


def _warn_of_lost_config(destination: OutputPath, contents: OutputCheckpoint) -> None:
    """A PEFT adapter's strength is in its config, and a file takes the one that lies beside it."""
    if destination.suffix is None or ADAPTER_CONFIG not in contents.sidecars:
        return
    with suppress(CheckpointError):
        beside = LocalFolder(os.path.dirname(destination.name)).file(ADAPTER_CONFIG)
        if read_json(beside) == sidecars.read(contents.sidecars, ADAPTER_CONFIG):
            return
    warnings.warn(
        f"{destination.name} is written without the adapter's {ADAPTER_CONFIG}, and beside another "
        "it would be fused at that one's strength. Write a folder, which gets the config too.",
        stacklevel=4,
    )


def _warn_of_index(destination: OutputPath) -> None:
    if destination.is_local and os.path.lexists(index := destination.name + INDEX_SUFFIX):
        warnings.warn(
            f"{index} is from an earlier save, and its shards are read in place of the new file. "
            "Remove them, or write the whole folder.",
            stacklevel=4,
        )


def _inputs_of(source: Checkpoint, contents: OutputCheckpoint, more: Iterable[Source]) -> Inputs:
    catalog = source._catalog
    paths = [source._location.name, *(found.file.name for found in catalog.files)]
    paths += {info.file for info in catalog.tensors.values()}
    paths += [
        sidecar.name for sidecar in contents.sidecars.values() if not isinstance(sidecar, bytes)
    ]
    if source._location.entry is None:
        paths += filter(os.path.islink, _inside(source._location.name))
    for other in more:
        if not is_url(other):
            path = os.path.abspath(os.path.expanduser(other))
            paths += [path, *_inside(path)]
    return Inputs(paths)


def _inside(folder: str) -> Iterator[str]:
    with suppress(OSError):
        yield from (entry.path for entry in list(os.scandir(folder)) if not entry.is_dir())


def write(contents: OutputCheckpoint, destination: OutputPath, shard_bytes: int) -> Written:
    if destination.suffix in (None, SAFETENSORS):
        is_folder = destination.suffix is None
        shards = safetensors.plan_shards(contents, shard_bytes if is_folder else None)
        index = safetensors.index_of(shards) if len(shards) > 1 else None
        if not is_folder:
            _warn_of_index(destination)
        elif len(shards) > 1 and contents.stem == ADAPTER:
            warnings.warn(
                f"{destination.name} gets the adapter in shards, which neither PEFT nor lora= "
                "reads. Give a larger max_shard_size.",
                stacklevel=3,
            )
        with destination.writing(contents.nbytes) as output:
            # The weights come last, so that what opens in a store is complete.
            for name, sidecar in contents.sidecars.items() if is_folder else ():
                output.write(name, sidecars.chunks(name, sidecar))
            safetensors.write(output, contents, shards)
            if index is not None:
                output.write(index_name(contents.stem), [index])
    else:
        is_archive = destination.suffix == KERAS
        keras.check(contents, destination.name, is_archive)
        with (
            destination.writing(contents.nbytes * (2 if is_archive else 1)) as output,
            output.file(str(output.only)) as path,
        ):
            (keras.write_archive if is_archive else keras.write_weights)(path, contents)
    return Written(destination.name, len(contents.entries), output.sizes)
