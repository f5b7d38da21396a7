"""from_pretrained: our pipeline reads, casts and fuses, and transformers adopts the tensors."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from importlib import import_module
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

if TYPE_CHECKING:
    from typing_extensions import Unpack


def from_pretrained(
    source: Source,
    *,
    overlays: Source | Iterable[Source] = (),
    revision: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **options: Unpack[LoadOptions],
) -> Any:
    """A transformers model, in eval mode. With no `dtype`, the config's is used."""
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
            model = _load(checkpoint, kind, config, parsed)
    model.name_or_path = model.config.name_or_path = folder.name
    if generation is not None:
        model.generation_config = generation
    return model


@dataclass(frozen=True)
class _Skeleton:
    """The model on the meta device, and what transformers will do with each stored tensor."""

    model: Destinations
    # By the name in the state dict that we hand over.
    becomes: dict[str, str]  # the model's tensor that it is, or is a part of
    as_is: set[str]  # it is neither restacked nor transposed on the way
    dtypes: dict[str, torch.dtype]


def _load(checkpoint: Checkpoint, kind: Any, config: Any, options: Options) -> Any:
    infos, names = rename(select(checkpoint._catalog, options), options)
    stored = dict(zip(names, infos, strict=True))
    dtype = _main_dtype(options, config, infos)
    skeleton = _sketch(kind, config, dtype, stored)
    early: dict[str, Delta] = {}
    late: dict[str, Delta] = {}
    if mix := open_mix(options.lora):
        skeleton, early, late = _plan_fusion(checkpoint, mix, skeleton, stored, config, dtype)
    _check_shapes(stored, skeleton, early, config)

    device = options.device or HOST
    jobs = [
        make_job(key, info, delta=early.get(key), dtype=skeleton.dtypes.get(key), device=device)
        for key, info in stored.items()
    ]
    model = _adopt(checkpoint, kind, config, dtype, device, run.load(jobs, options))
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


def _sketch(kind: Any, config: Any, dtype: torch.dtype, stored: dict[str, TensorInfo]) -> _Skeleton:
    loading = import_module("transformers.core_model_loading")
    with torch.device("meta"), import_module("transformers.initialization").no_init_weights():
        empty = kind._from_config(copy.deepcopy(config), dtype=dtype)
    empty.tie_weights()
    model = Destinations(empty)
    steps = import_module("transformers.conversion_mapping").get_model_conversion_mapping(empty)
    renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
    converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
    kept_wide = [pattern.replace("*", ".*") for pattern in empty._get_dtype_plan(dtype)]
    is_quantised = getattr(config, "quantization_config", None) is not None

    skeleton = _Skeleton(model, {}, set(), {})
    for key, info in stored.items():
        name, converter = loading.rename_source_key(
            key, renamings, converters, empty.base_model_prefix, model.tensors
        )
        if name not in model.tensors and key in model.tensors:
            name, converter = key, None
        if name not in model.tensors:
            continue
        skeleton.becomes[key] = name
        if converter is None:
            skeleton.as_is.add(key)
        declared = model.tensors[name].dtype
        if not is_quantised and CASTABLE.keys() >= {info.dtype, declared}:
            is_wide = any(re.search(pattern, name) for pattern in kept_wide)
            skeleton.dtypes[key] = torch.float32 if is_wide else declared
    return skeleton


def _plan_fusion(
    checkpoint: Checkpoint,
    mix: Mix,
    skeleton: _Skeleton,
    stored: dict[str, TensorInfo],
    config: Any,
    dtype: torch.dtype,
) -> tuple[_Skeleton, dict[str, Delta], dict[str, Delta]]:
    """The deltas to fuse while reading, by stored name, and those to fuse later, by the model's."""
    try:
        deltas = _bind(mix, skeleton, stored, config, may_grow=True)
    except AdapterError as error:
        return skeleton, _bind_to_stored(checkpoint, mix, stored, error), {}
    model = skeleton.model
    for name, delta in deltas.items():
        if delta.base is not None and delta.base.shape != model.tensors[name].shape:
            config.get_text_config().vocab_size = len(delta.base)
            skeleton = _sketch(type(model.model), config, dtype, stored)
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
    mix: Mix, skeleton: _Skeleton, stored: dict[str, TensorInfo], config: Any, may_grow: bool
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
        catalog, deltas = adapt_catalog(checkpoint._catalog, checkpoint._location, mix)
    except AdapterError:
        raise error from None
    if catalog.tensors.keys() != checkpoint.keys():
        raise error
    if any(catalog.tensors[name].shape != checkpoint[name].shape for name in deltas):
        raise error
    return {key: deltas[info.name] for key, info in stored.items() if info.name in deltas}


def _check_shapes(
    stored: dict[str, TensorInfo], skeleton: _Skeleton, deltas: dict[str, Delta], config: Any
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
) -> Any:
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
        raise MismatchError(
            f"{source} does not fit {kind.__name__}. {' '.join(problems)} Check that the download "
            "is whole, and that config.json belongs to these weights."
        )
    return model


def _fuse_in_place(
    loaded: Any,
    deltas: dict[str, Delta],
    skeleton: _Skeleton,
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
