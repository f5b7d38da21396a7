"""`convert`: any checkpoint, cast and with adapters fused, to one that is ready to serve."""

import os
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

from .. import checkpoint
from ..dtypes import CASTABLE, dtype_name
from ..errors import format_names
from ..formats import as_layers
from ..lora import Adapter, open_mix
from ..lora.base import Base
from ..lora.mixing import deltas_for
from ..modelspec import _MERGED_KEY
from ..plan.moves import Moves
from ..plan.options import LoadOptions, parse_options
from ..sources import LocalFolder, Source, options_for
from ..target.ties import untie_config
from . import keras, sidecars
from .contents import OutputTensor, Sidecar
from .destination import OutputPath
from .quantisation import follow_encoding
from .safetensors import DEFAULT_SHARD_SIZE, parse_size
from .writing import (
    Written,
    carried,
    check_destination,
    parse_metadata,
    warn_of_left_out,
    warn_of_partial_modelspec,
    write,
)


def convert(
    source: Source,
    dest: Source,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    overwrite: bool = False,
    **options: Any,
) -> None:
    """Writes what `load(source, **options)` would return, a tensor at a time.

    `dest` is a .safetensors, .weights.h5 or .keras file, or else a folder, which gets safetensors
    shards with the source's config and tokenizer. It appears whole or not at all.
    """
    write_converted(source, dest, metadata, max_shard_size, overwrite, **options)


def write_converted(
    source: Source,
    dest: Source,
    metadata: Mapping[str, str] | None,
    max_shard_size: int | str,
    overwrite: bool,
    *,
    prefix: Any = None,
    overlays: Any = (),
    revision: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **given: Any,
) -> Written:
    if given.get("group") is not None:
        raise ValueError("convert takes no group, as every rank would write dest; call it on one")
    destination = OutputPath(dest, overwrite, storage_options)
    shard_bytes, stated = parse_size(max_shard_size), parse_metadata(metadata, destination)
    options = parse_options(prefix, cast(LoadOptions, given))
    overlays = as_layers(overlays)
    stored = [layer for layer in overlays if not isinstance(layer, Mapping)]
    storage_options = options_for([source, *stored], [dest], storage_options)

    with checkpoint.open(source, overlays, revision, storage_options) as opened:
        mix: dict[Adapter, float] = {}
        for adapter, strength in open_mix(options.lora):
            mix[adapter] = mix.get(adapter, 0) + strength
        moves = opened._moves(replace(options, lora=mix or None))
        if not moves:
            raise ValueError(f"no tensor of {opened._catalog.name} is selected to be written")
        contents = carried(opened, [OutputTensor(move, move.shape) for move in moves], options)
        # An adapter of strength 0 is not fused, but is no more to be overwritten than the others.
        named = options.lora if isinstance(options.lora, Mapping) else [options.lora]
        adapters = [a._name if isinstance(a, Adapter) else a for a in (*named, *mix) if a]
        check_destination(destination, opened, contents, [*stored, *adapters])
        keras.check_whole(contents, opened._catalog, destination)

        notes, files = {**contents.metadata, **stated}, dict(contents.sidecars)
        if mix:
            named_here = [title.strip() for title in stated.get(_MERGED_KEY, "").split(",")]
            titles = [
                notes.get(_MERGED_KEY),
                *(a._title for a in mix if a._title not in named_here),
            ]
            notes[_MERGED_KEY] = ", ".join(filter(None, titles))
        if not contents.keras:  # there, a dtype is a policy for computing, and Keras casts to it
            if any(move.dtype is not move.info.dtype for move in moves):
                sidecars.edit(files, sidecars.CONFIG, partial(_set_dtype, moves))
            if mix:
                files = _follow_adapters(
                    files,
                    opened._recodings.base_for(options),
                    mix,
                    {move.info.name for move in moves},
                )
        if not (options.prefixes or options.names):
            warn_of_left_out(opened, contents, destination)
        contents = follow_encoding(replace(contents, metadata=notes, sidecars=files))
        warn_of_partial_modelspec(stated, contents)
        return write(contents, destination, shard_bytes)


def _set_dtype(moves: Moves, config: dict[str, Any]) -> None:
    sizes: Counter[str] = Counter()
    for move in moves:
        if move.dtype in CASTABLE:
            sizes[dtype_name(move.dtype)] += move.nbytes // move.dtype.itemsize
    for name, _ in sizes.most_common(1):
        if "model_type" in config and "dtype" not in config:
            config["torch_dtype"] = name  # every version of transformers reads this spelling
        for section in sidecars.sections(config):
            section.update({key: name for key in ("dtype", "torch_dtype") if section.get(key)})


def _follow_adapters(
    files: dict[str, Sidecar], base: Base, mix: Mapping[Adapter, float], taken: set[str]
) -> dict[str, Sidecar]:
    """An adapter can untie the embeddings, and can bring a vocabulary of another size."""
    deltas = deltas_for(list(mix.items()), base)  # the moves lack the names that stay tied
    if names := base.ties.broken_by(deltas):
        sidecars.edit(files, sidecars.CONFIG, untie_config)
        if taken.intersection(names) and (left := [name for name in names if name not in taken]):
            warnings.warn(
                f"The adapter unties {format_names(names)}, but the selection leaves out "
                f"{format_names(left)}. For a whole model, select that too.",
                stacklevel=2,
            )
    sizes = {
        old[0]: len(delta.base)
        for name, delta in deltas.items()
        if delta.base is not None and (old := base.slots[name].shape) and old[0] != len(delta.base)
    }
    if not sizes:
        return files
    sidecars.edit(files, sidecars.CONFIG, partial(_resize, sizes))
    for folder in filter(os.path.isdir, (adapter._name for adapter in mix)):
        if tokenizer := sidecars.tokenizer_of(LocalFolder(folder)):
            return sidecars.with_tokenizer(files, tokenizer)
    warnings.warn(
        "The adapter changes the size of the vocabulary, but no tokenizer was found in a local "
        "folder of its own. Put the one that it was trained with beside the output.",
        stacklevel=2,
    )
    return files


def _resize(sizes: Mapping[int, int], config: dict[str, Any]) -> None:
    for section in sidecars.sections(config):
        if isinstance(old := section.get("vocab_size"), int):
            section["vocab_size"] = sizes.get(old, old)
