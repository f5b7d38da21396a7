"""from_pretrained: our pipeline reads, casts and fuses, and transformers adopts the tensors."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from ..catalog import TensorInfo, in_memory
from ..checkpoint import Checkpoint
from ..checkpoint import open as open_checkpoint
from ..delta import Delta
from ..devices import HOST
from ..dtypes import CASTABLE, parse_dtype
from ..errors import AdapterError, MismatchError, format_names, import_extra, quote
from ..lora.base import of_model
from ..lora.files import Mix, open_mix
from ..lora.loading import adapt_catalog, resized
from ..lora.mixing import deltas_for, is_uneven, splits
from ..pipeline import run
from ..pipeline.destinations import Destinations
from ..pipeline.jobs import make_job
from ..pipeline.options import LoadOptions, Options, load_options
from ..pipeline.selection import rename, select
from ..sources import Source
from .transformers_config import read_config, read_generation_config
from .transformers_overlays import Layers
from .transformers_skeleton import Skeleton, sketch

if TYPE_CHECKING:
    from typing_extensions import Unpack

_OUR_WORDS = {"torch_dtype": "dtype=", "device_map": "device=, which names one device"}


def from_pretrained(
    source: Source,
    *,
    overlays: Source | Iterable[Source] = (),
    revision: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **options: Unpack[LoadOptions],
) -> Any:
    """A transformers model, in eval mode. With no `dtype`, the config's is used."""
    overlays = [overlays] if isinstance(overlays, str | os.PathLike) else list(overlays)
    for theirs, ours in _OUR_WORDS.items():
        if theirs in options:
            raise TypeError(f"from_pretrained has no option {theirs!r}; use {ours}")
    if options.get("dtype") == "auto":
        options["dtype"] = None
    with load_options(None, options) as parsed:
        if callable(parsed.dtype) or parsed.slices is not None:
            raise TypeError("from_pretrained takes one dtype and no slices; load_into takes both")
        transformers = import_extra("transformers", "transformers", "from_pretrained")
        with open_checkpoint(source, overlays, revision, storage_options) as checkpoint:
            folder = checkpoint._location.folder
            kind, config = read_config(transformers, folder)
            generation = (
                read_generation_config(transformers, folder) if kind.can_generate() else None
            )
            # The merged catalog no longer says which tensors are whose.
            each = [
                open_checkpoint(source, (), revision, storage_options) if overlays else checkpoint
            ]
            each += [open_checkpoint(overlay, (), None, storage_options) for overlay in overlays]
            layers = Layers([own._catalog for own in each])
            model = _load(checkpoint, layers, kind, config, parsed)
    model.name_or_path = model.config.name_or_path = folder.name
    if generation is not None:
        model.generation_config = generation
    return model


def _load(checkpoint: Checkpoint, layers: Layers, kind: Any, config: Any, options: Options) -> Any:
    infos, names = rename(select(checkpoint._catalog, options), options)
    stored = dict(zip(names, infos, strict=True))
    dtype = _main_dtype(options, config, infos)
    if not dtype.is_floating_point or dtype.itemsize < 2:
        raise ValueError(
            f"transformers cannot build a model in {dtype}; pass a dtype such as bfloat16, "
            "float16 or float32"
        )
    skeleton = sketch(kind, config, dtype, stored)
    if len(settled := layers.settle(stored, skeleton)) < len(stored):
        skeleton = sketch(kind, config, dtype, stored := settled)
    early: dict[str, Delta] = {}
    late: dict[str, Delta] = {}
    if mix := open_mix(options.lora):
        skeleton, early, late = _plan_fusion(checkpoint, mix, skeleton, stored, config, dtype)
    _check_shapes(stored, skeleton, early, config)
    if missing := skeleton.surely_missing():
        raise _misfit(checkpoint, kind, [f"It lacks {format_names(missing)}."])

    device = options.device or HOST
    jobs = [
        make_job(key, info, delta=early.get(key), dtype=skeleton.dtypes.get(key), device=device)
        for key, info in stored.items()
    ]
    model, unused = _adopt(checkpoint, kind, config, dtype, device, run.load(jobs, options))
    layers.refuse({key: stored[key] for key in unused if key in stored})
    if unused := [key for key in unused if key not in layers.beside]:
        warnings.warn(
            f"{checkpoint._catalog.name} holds {format_names(unused)}, which {kind.__name__} does "
            "not use. Check that config.json belongs to these weights.",
            stacklevel=3,
        )
    if late:
        _fuse_in_place(model, late, skeleton, stored, replace(options, group=None, progress=False))
    return model


def _main_dtype(options: Options, config: Any, infos: list[TensorInfo]) -> torch.dtype:
    if isinstance(options.dtype, torch.dtype):
        return options.dtype
    if isinstance(config.dtype, torch.dtype | str):
        return parse_dtype(config.dtype)
    floats = [info for info in infos if info.dtype in CASTABLE]
    return (min(floats, key=lambda i: (i.file, i.name)).dtype if floats else None) or torch.float32


def _plan_fusion(
    checkpoint: Checkpoint,
    mix: Mix,
    skeleton: Skeleton,
    stored: dict[str, TensorInfo],
    config: Any,
    dtype: torch.dtype,
) -> tuple[Skeleton, dict[str, Delta], dict[str, Delta]]:
    """The deltas to fuse while reading, by stored name, and those to fuse later, by the model's."""
    try:
        deltas = _bind(mix, skeleton, stored, config, may_grow=True)
    except AdapterError as error:
        return skeleton, _bind_to_stored(checkpoint, mix, stored, error), {}
    model = skeleton.model
    for name, delta in deltas.items():
        if delta.base is not None and delta.base.shape != model.tensors[name].shape:
            config.get_text_config().vocab_size = len(delta.base)
            skeleton = sketch(type(model.model), config, dtype, stored)
            deltas = _bind(mix, skeleton, stored, config, may_grow=False)
            break
    splits(model := skeleton.model, deltas)

    ties = model.ties()
    uneven = {name for names in ties if is_uneven(names, deltas) for name in names}
    early, done = {}, set()
    for key, name in skeleton.becomes.items():
        if key not in skeleton.as_is or name not in deltas:
            continue
        if name not in uneven:
            early[key] = deltas[name]
            done.add(name)
        elif resized(stored[key], deltas[name]) is not stored[key]:
            early[key] = Delta(base=deltas[name].base)
    done.update(name for names in ties if done.intersection(names) for name in names)
    return skeleton, early, {name: delta for name, delta in deltas.items() if name not in done}


def _bind(
    mix: Mix, skeleton: Skeleton, stored: dict[str, TensorInfo], config: Any, may_grow: bool
) -> dict[str, Delta]:
    base = of_model(skeleton.model)
    slots = dict(base.slots)
    if getattr(config, "quantization_config", None) is not None:
        # The skeleton has floats where the checkpoint has packed values, perhaps by other names.
        dtypes = {name: stored[key].dtype for key, name in skeleton.becomes.items()}
        tied = {name for names in base.ties for name in names}
        for name, slot in base.slots.items():
            packed = slot.dtype if name in tied else torch.uint8
            slots[name] = replace(slot, dtype=dtypes.get(name, packed))
    return deltas_for(mix, replace(base, slots=slots, may_grow=may_grow))


def _bind_to_stored(
    checkpoint: Checkpoint, mix: Mix, stored: dict[str, TensorInfo], error: AdapterError
) -> dict[str, Delta]:
    """An adapter from before transformers renamed or stacked the modules has the file's names."""
    try:
        catalog, deltas, _ = adapt_catalog(checkpoint._catalog, checkpoint._location, mix)
    except AdapterError:
        raise error from None
    if catalog.tensors.keys() != checkpoint.keys():
        raise error
    if deltas.keys() - {info.name for info in stored.values()}:  # an overlay took its place
        raise error
    if any(catalog.tensors[name].shape != checkpoint[name].shape for name in deltas):
        raise error
    return {key: deltas[info.name] for key, info in stored.items() if info.name in deltas}


def _check_shapes(
    stored: dict[str, TensorInfo], skeleton: Skeleton, deltas: dict[str, Delta], config: Any
) -> None:
    """Finds the plain misfits before anything is read; transformers finds the rest."""
    if getattr(config, "quantization_config", None) is not None:
        return
    for key in filter(skeleton.as_is.__contains__, stored):
        info = resized(stored[key], deltas.get(key))
        tensor = skeleton.model.tensors[skeleton.becomes[key]]
        if info.shape != tensor.shape:
            raise MismatchError(
                f"{quote(info.name)} in {info.file} has shape {list(info.shape)}, but the model's "
                f"has {list(tensor.shape)}. Check that config.json belongs to these weights."
            )
        is_weight = isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point()
        if is_weight and info.dtype not in CASTABLE:
            raise MismatchError(
                f"{quote(info.name)} in {info.file} is quantised, but config.json has no "
                "quantization_config. Check that it belongs to these weights."
            )


def _adopt(
    checkpoint: Checkpoint,
    kind: Any,
    config: Any,
    dtype: torch.dtype,
    device: torch.device,
    tensors: dict[str, torch.Tensor],
) -> tuple[Any, list[str]]:
    """The model, and the names that it had no use for."""
    source = checkpoint._catalog.name
    try:
        model, report = kind.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=dtype,
            device_map=None if device == HOST else {"": device},
            use_kernels=False,  # on a GPU, it would fetch kernels from the hub and run them
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are reported, below
        )
    except RuntimeError as error:
        if "conversion" not in str(error).lower():
            raise
        raise MismatchError(
            f"{source} does not fit {kind.__name__}: transformers could not restack its tensors, "
            "as its report above shows. One of a set is missing, or has another shape."
        ) from error
    problems = []
    if missing := sorted(report["missing_keys"]):
        problems.append(f"It lacks {format_names(missing)}.")
    for name, found, wanted in sorted(report["mismatched_keys"])[:5]:
        problems.append(f"It gives {quote(name)} the shape {list(found)}, not {list(wanted)}.")
    if problems:
        raise _misfit(checkpoint, kind, problems)
    return model, sorted(report["unexpected_keys"])


def _misfit(checkpoint: Checkpoint, kind: Any, problems: list[str]) -> MismatchError:
    return MismatchError(
        f"{checkpoint._catalog.name} does not fit {kind.__name__}. {' '.join(problems)} Check that "
        "the download is whole, and that config.json belongs to these weights."
    )


def _fuse_in_place(
    loaded: Any,
    deltas: dict[str, Delta],
    skeleton: Skeleton,
    stored: dict[str, TensorInfo],
    options: Options,
) -> None:
    """For the tensors that transformers restacked, or tied."""
    model = Destinations(loaded)
    # Where the file still has the values, start from them, so that a cast is rounded only once.
    sources = {skeleton.becomes[key]: stored[key] for key in skeleton.as_is}
    for names in model.ties():
        known = [sources[name] for name in names if name in sources]
        sources |= {name: known[0] for name in names if known}
    with model.untying(splits(model, deltas)):
        twins = {name for names in model.ties() for name in names[1:]}
        jobs = [
            make_job(name, sources.get(name) or in_memory(name, tensor), delta=delta, into=tensor)
            for name, delta in deltas.items()
            if name not in twins
            for tensor in [model.tensors[name]]
        ]
        run.load(jobs, options)
