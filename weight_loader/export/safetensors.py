"""Writes safetensors: one file, or shards and their index."""

import hashlib
import json
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch

from ..dtypes import BY_TORCH, dtype_name
from ..errors import CheckpointError, format_bytes, quote
from ..formats.checks import MOST_DIMENSIONS, MOST_HEADER_BYTES
from ..formats.keras import as_metadata
from .contents import OutputCheckpoint, OutputTensor, stream_bytes
from .destination import Draft
from .hashes import HASH_KEY
from .layout import SAFETENSORS, encode_index

DEFAULT_SHARD_SIZE = "5GB"

_ALIGNMENT = 4096  # of the data, so that it can be read with O_DIRECT
_METADATA = "__metadata__"
_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_HASHED_ASIDE_BYTES = 1 << 20


@dataclass(frozen=True)
class Shard:
    name: str
    entries: Sequence[OutputTensor]
    metadata: Mapping[str, str]
    header_bytes: int


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as "5GB" or "512MiB"."""
    if isinstance(size, bool) or not (isinstance(size, str) or hasattr(size, "__index__")):
        raise TypeError(f'max_shard_size is an int or a str such as "5GB", not {size!r}')
    if not isinstance(size, str):
        count = operator.index(size)
    elif found := _SIZE.fullmatch(size):
        power = "kmgt".index(found[2].lower()) + 1 if found[2] else 0
        count = int(Fraction(found[1]) * (1024 if found[3] else 1000) ** power)
    else:
        count = 0
    if count < 1:
        raise ValueError(f"max_shard_size must be a size such as 5GB or 512MiB, not {size!r}")
    return count


def plan_shards(contents: OutputCheckpoint, most_bytes: int | None) -> list[Shard]:
    """Checks all that the format asks. A tensor over `most_bytes` gets a shard of its own.

    A shard whose header would be over the limit is halved. With no `most_bytes` there is one file.
    """
    groups: list[list[OutputTensor]] = [[]]
    used = 0
    for entry in contents.entries:
        if most_bytes is not None and groups[-1] and used + entry.nbytes > most_bytes:
            groups.append([])
            used = 0
        groups[-1].append(entry)
        used += entry.nbytes

    shards: list[Shard] = []
    later = {"format": "pt", **contents.metadata}
    first = {"format": "pt", **as_metadata(contents.keras), **contents.metadata}
    can_split = most_bytes is not None and _header_bytes([], first) < MOST_HEADER_BYTES
    groups.reverse()
    while groups:
        # The format allows no gaps, so only this order aligns every tensor to its element size.
        group = sorted(groups.pop(), key=lambda entry: -entry.dtype.itemsize)
        metadata = later if shards else first
        if (size := _header_bytes(group, metadata)) <= MOST_HEADER_BYTES:
            shards.append(Shard(contents.stem + SAFETENSORS, group, metadata, size))
        elif can_split and (half := len(group) // 2):
            groups += [group[half:], group[:half]]
        else:
            raise CheckpointError(
                f"The names and metadata take {format_bytes(size)}, over the limit of 100 MB for a "
                "safetensors header. Give less metadata, or write a folder, which gets shards."
            )
    if len(shards) == 1:
        return shards
    return [
        replace(shard, name=f"{contents.stem}-{n:05}-of-{len(shards):05}{SAFETENSORS}")
        for n, shard in enumerate(shards, 1)
    ]


def index_of(shards: Sequence[Shard]) -> bytes:
    shard_of = {entry.name: shard.name for shard in shards for entry in shard.entries}
    return encode_index(shard_of, sum(e.nbytes for shard in shards for e in shard.entries))


def write(output: Draft, contents: OutputCheckpoint, shards: Sequence[Shard]) -> None:
    entries = [entry for shard in shards for entry in shard.entries]
    with closing(stream_bytes(entries, contents.options)) as tensors:
        for shard in shards:
            with output.file(output.only or shard.name) as path:
                _write_shard(path, shard, tensors)
                if shard is shards[-1]:
                    next(tensors, None)


def _write_shard(path: Path, shard: Shard, tensors: Iterator[memoryview]) -> None:
    """The header comes last: it holds the hash, and without it a part cannot be opened."""
    digest = hashlib.sha256()
    with path.open("xb") as file, ThreadPoolExecutor(1) as aside:
        file.seek(shard.header_bytes)
        for _ in shard.entries:
            data = next(tensors)
            if len(data) < _HASHED_ASIDE_BYTES:
                digest.update(data)
                file.write(data)
            else:
                hashed = aside.submit(digest.update, data)
                file.write(data)
                hashed.result()
            del data
        file.seek(0)
        file.write(_header(shard.entries, shard.metadata, digest.hexdigest()))


def _header_bytes(entries: Sequence[OutputTensor], metadata: Mapping[str, str]) -> int:
    return len(_header(entries, metadata, hashlib.sha256().hexdigest()))


def _header(entries: Sequence[OutputTensor], metadata: Mapping[str, str], digest: str) -> bytes:
    fields: dict[str, Any] = {_METADATA: {**metadata, HASH_KEY: f"0x{digest}"}}
    end = 0
    for entry in entries:
        begin, end = end, end + entry.nbytes
        fields[entry.name] = _describe(entry) | {"data_offsets": (begin, end)}
    try:
        text = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
    except UnicodeEncodeError as error:
        near = error.object[max(0, error.start - 30) : error.end]
        raise ValueError(f"a name or some metadata is not valid Unicode, at {near!r}") from None
    text += b" " * (-(len(text) + 8) % _ALIGNMENT)
    return len(text).to_bytes(8, "little") + text


def _describe(entry: OutputTensor) -> dict[str, Any]:
    shape, packed = entry.shape, entry.dtype is torch.float4_e2m1fn_x2
    if entry.name == _METADATA:
        raise ValueError(f"safetensors reserves the name {_METADATA!r}; rename that tensor")
    if entry.dtype not in BY_TORCH or (packed and not shape):
        raise CheckpointError(
            f"{quote(entry.name)} is {dtype_name(entry.dtype)} {list(shape)}, which safetensors "
            "cannot hold. Cast it, or leave it out."
        )
    if len(shape) > MOST_DIMENSIONS:
        raise CheckpointError(
            f"{quote(entry.name)} has over {MOST_DIMENSIONS} dimensions, so it could not be read. "
            "Reshape it."
        )
    if packed:
        shape = (*shape[:-1], shape[-1] * 2)
    return {"dtype": BY_TORCH[entry.dtype].name, "shape": shape}
