"""Which files of a folder are the model."""

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set

from ..errors import CheckpointError, format_names
from ..sources import Folder
from ..sources.local import is_absent
from .checks import read_json

INDEX_SUFFIX = ".index.json"
KERAS_INDEX_SUFFIX = ".weights.json"
DCP_SUFFIXES = DCP_DATA, DCP_METADATA = ".distcp", ".metadata"
# What each rank writes through torch.distributed.checkpoint: its rank, and file N of M.
RANK_SHARD = re.compile(r"shard-([0-9]{5,9})-model-([0-9]{5,9})-of-([0-9]{5,9})\.safetensors")

_CONFIG = "config.json"

# What training runs, PEFT and macOS leave beside a model.
_NOT_THE_MODEL = re.compile(
    r"\._|(adapter_model|optimizer|scheduler|scaler|rng_state|random_states|training_args)([._-]|$)"
)
# What transformers, diffusers and torch look for, best first. Beside these, other weights are a
# variant such as model.fp16.safetensors, or a side file such as a value head.
_USUAL = [
    re.compile(name + ending)
    for name, suffix in (
        ("model", "safetensors"),
        ("diffusion_pytorch_model", "safetensors"),
        (r"shard-\d+-model", "safetensors"),
        ("pytorch_model", "bin"),
        ("diffusion_pytorch_model", "bin"),
    )
    for ending in (rf"\.{suffix}\.index\.json", rf"\.{suffix}", rf"-\d+-of-\d+\.{suffix}")
] + [re.compile(r"__\d+_\d+\.distcp")]
_VARIANT = re.compile(
    r"((diffusion_)?pytorch_)?model(-\d+-of-\d+)?\.[a-z]\w*(-\d+-of-\d+)?\.(safetensors|bin)"
)
_KERAS_SHARD = re.compile(r".*_\d{5}\.weights\.h5")
_META_PART = re.compile(r"consolidated\.\d+\.pth?")
_SHARD = re.compile(r"(.*\D)?(\d+)-of-(\d+)(\D.*)?")


def model_files(folder: Folder) -> list[str]:
    return [name for name in folder.names() if not _NOT_THE_MODEL.match(name)]


def has_ending(name: str, endings: Sequence[str]) -> bool:
    """An ending that does not start with a dot is a whole name."""
    return any(name.endswith(end) if end[0] == "." else name == end for end in endings)


def find_model(folder: Folder, kinds: Sequence[tuple[str, ...]]) -> list[str]:
    """The model's index, or else its files. `kinds` holds each format's suffixes, best first."""
    names = model_files(folder)
    for usual in _USUAL:
        if found := list(filter(usual.fullmatch, names)):
            return _one_model(folder, found)
    for suffixes in kinds:
        index_suffixes = tuple(suffix + INDEX_SUFFIX for suffix in suffixes)
        if ".weights.h5" in suffixes:
            index_suffixes += (KERAS_INDEX_SUFFIX,)
        for endings in (index_suffixes, suffixes):
            if found := [name for name in names if has_ending(name, endings)]:
                return _one_model(folder, found)
    raise _no_model(folder, kinds)


def named_by_config(folder: Folder) -> str | None:
    """The file that config.json tells transformers to read, if it has an unusual name."""
    names = folder.names()
    weights = [
        name for name in names if name.endswith((".safetensors", ".safetensors" + INDEX_SUFFIX))
    ]
    usual = [name for name in weights if any(pattern.fullmatch(name) for pattern in _USUAL)]
    if _CONFIG not in names or len(usual) == len(weights):
        return None
    try:
        name = read_json(folder.file(_CONFIG)).get("transformers_weights")
    except CheckpointError as error:
        warnings.warn(f"{error} It may name the weights' file, and is passed over.", stacklevel=2)
        return None
    if name not in weights or name in usual:
        return None
    if usual:
        warnings.warn(
            f"{folder.name}/{_CONFIG} names {name} as the weights, so {format_names(usual, 2)} is "
            "not read. If that is the model, remove transformers_weights from the config.",
            stacklevel=2,
        )
    return str(name)


def find_parts(folder: Folder, suffixes: Sequence[str]) -> list[str]:
    """Any index, or else every file of the first kind present, whatever names they share."""
    names = _without_side_files(model_files(folder))
    for ending in (*(suffix + INDEX_SUFFIX for suffix in suffixes), *suffixes):
        if found := _without_copy([name for name in names if name.endswith(ending)]):
            if ending.endswith(INDEX_SUFFIX):
                return _one_model(folder, found)
            _check_complete(folder, found)
            return sorted(found, key=_by_value)
    raise _no_model(folder, [tuple(suffixes)])


def _without_side_files(names: list[str]) -> list[str]:
    """Beside a model of the usual name, neither its variants nor files of another format count."""
    usual = [name for name in names if any(pattern.fullmatch(name) for pattern in _USUAL)]
    suffixes = {name.removesuffix(INDEX_SUFFIX).rpartition(".")[2] for name in usual}
    return [
        name
        for name in names
        if not usual or name.removesuffix(INDEX_SUFFIX).rpartition(".")[2] in suffixes
        if not usual or not _VARIANT.fullmatch(name)
    ]


def rival_of(folder: Folder, index: str, shards: Sequence[str]) -> str | None:
    """The whole file that an index is named after, if the folder has that too."""
    whole = index.removesuffix(INDEX_SUFFIX)
    return whole if whole != index and whole not in shards and whole in folder.names() else None


def is_left_over(folder: Folder, shards: Sequence[str]) -> bool:
    """save_pretrained removes the shards of an earlier save, but not their index."""
    return not folder.remote and all(is_absent(f"{folder.name}/{shard}") for shard in shards)


def check_no_gap(folder: Folder, tensors: Mapping[str, Set[str]]) -> None:
    """Takes each file's tensor names. Numbered files that share one are model-parallel parts."""
    series = defaultdict(list)
    for name in tensors:
        for digits in re.finditer(r"[0-9]+", name):
            series[name[: digits.start()], name[digits.end() :]].append(digits[0])
    for (head, tail), numbers in series.items():
        names = [head + number + tail for number in numbers]
        parts = [tensors[name] for name in names]
        is_meta = head == "consolidated."
        if not is_meta and len(set().union(*parts)) == sum(map(len, parts)):
            continue
        present = set(map(int, numbers))
        first = 0 if is_meta or 0 in present or head.endswith(("rank", "rank_")) else 1
        if absent := set(range(first, first + len(present))) - present:
            raise CheckpointError(
                f"{folder.name}/{head}{min(absent):0{min(map(len, numbers))}}{tail} is missing: "
                f"the model-parallel parts are only {format_names(names)}. "
                "Fetch the rest, or, if they are separate models, give each a folder of its own."
            )


def _by_value(name: str) -> list[str | int]:
    """So that part2 comes before part10."""
    return [int(text) if n % 2 else text for n, text in enumerate(re.split(r"([0-9]+)", name))]


def several_models(folder: Folder, names: Sequence[str], sign: str = "") -> CheckpointError:
    if all(_META_PART.fullmatch(name) for name in names):
        return CheckpointError(
            f"{folder.name} holds the model-parallel parts of a model, {format_names(names)}."
            f"{sign} The files do not say along which axis each tensor was split, so they cannot "
            "be joined. Name one part, or get all of them in order from CkptDatabase."
        )
    return CheckpointError(
        f"{folder.name} holds more than one candidate model, and no index says which is meant: "
        f"{format_names(names, 20)}.{sign} Name the file that you want."
    )


def _without_copy(names: list[str]) -> list[str]:
    # Mistral ships the same weights a second time, under its own names.
    return [name for name in names if not name.startswith("consolidated.")] or names


def _one_model(folder: Folder, names: list[str]) -> list[str]:
    names = _without_copy(names)
    if names[0].endswith(DCP_DATA) or all(map(RANK_SHARD.fullmatch, names)):
        return names  # their readers know which must be there
    # Files whose names differ only in a number are parts of one model.
    series = defaultdict(list)
    for name in names:
        shard = _SHARD.fullmatch(name)
        series[shard.group(1, 3, 4) if shard else re.sub(r"\d+", "#", name)].append(name)
    if len(series) > 1 or (len(names) > 1 and names[0].endswith(".json")):
        raise several_models(folder, names)
    _check_complete(folder, names)
    if all(map(_KERAS_SHARD.fullmatch, names)) and len(names) > 1:
        raise several_models(
            folder, names, f" If they are shards, fetch their {KERAS_INDEX_SUFFIX}."
        )
    return names


def _check_complete(folder: Folder, names: list[str]) -> None:
    shards = [shard for name in names if (shard := _SHARD.fullmatch(name))]
    if not shards or len(shards) >= int(shards[0][3]):
        return
    present = {int(shard[2]) for shard in shards}
    absent = next(number for number in range(1, len(present) + 2) if number not in present)
    head, number, total, tail = shards[0].groups("")
    raise CheckpointError(
        f"{folder.name}/{head}{absent:0{len(number)}}-of-{total}{tail} is missing: the folder has "
        f"{len(shards)} of {int(total)} shards. Fetch the rest."
    )


def _no_model(folder: Folder, kinds: Sequence[tuple[str, ...]]) -> CheckpointError:
    names = folder.names()
    if "adapter_config.json" in names:
        advice = "It holds an adapter; to read that as plain tensors, name its weights file."
    elif "model_index.json" in names:
        advice = "It holds a diffusers pipeline; name one of its subfolders, such as transformer."
    else:
        held = format_names(names) if names else "no files"
        advice = f"It holds {held}. If the model is in a subfolder, name that."
    wanted = ", ".join(suffix for suffixes in kinds for suffix in suffixes)
    return CheckpointError(f"{folder.name} has no model weights ({wanted}). {advice}")
