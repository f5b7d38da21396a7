"""Checks a checkpoint against its model, loads it, and hands the tensors to transformers."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import torch

from ...catalog import Catalog, TensorInfo, in_memory
from ...delta import Delta
from ...devices import HOST
from ...dtypes import CASTABLE, parse_dtype
from ...errors import (
    LEFT_EMPTY,
    AdapterError,
    CheckpointError,
    MismatchError,
    format_names,
    import_extra,
    quote,
)
from ...execute import Executor
from ...export.quantisation import describe
from ...fill.match import Matcher
from ...formats import Overlays, read_catalog, resolve_layers
from ...lora.files import ADAPTER_CONFIG, open_mix
from ...lora.loading import Fuser, resized
from ...plan.moves import make_move
from ...plan.options import LoadOptions, Options, load_options
from ...plan.selection import rename, select
from ...recoding import Recodings, with_refusal
from ...sources import Folder, Location, Source, resolve
from ...target.names import unwrapped
from ...target.transformers import gap_in_a_stack
from .config import (
    choose_class,
    find_weights,
    forget_quantisation,
    in_subfolder,
    read_config,
    read_generation_config,
)
from .fusion import fuse_in_place, plan_fusion
from .overlays import Layers
from .skeleton import Skeleton, sketch

if TYPE_CHECKING:
    from typing_extensions import Unpack

_OUR_WORDS = {"torch_dtype": "dtype=", "prefix": "names="}


def from_pretrained(
    source: Source,
    *,
    overlays: Overlays = (),
    revision: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    model_class: Any = None,
    config: Any = None,
    subfolder: str | None = None,
    variant: str | None = None,
    token: str | bool | None = None,
    device_map: Any = None,
    attn_implementation: Any = None,
    **options: Unpack[LoadOptions],
) -> Any:
    """A transformers model, in eval mode. With no `dtype`, the config's is used."""
    for theirs, ours in _OUR_WORDS.items():
        if theirs in options:
            raise TypeError(f"from_pretrained has no option {theirs!r}; use {ours}")
    if unknown := sorted(options.keys() - LoadOptions.__annotations__.keys()):
        known = ", ".join([*(from_pretrained.__kwdefaults__ or ()), *LoadOptions.__annotations__])
        raise TypeError(
            f"unknown option {unknown[0]!r}; the options are {known}. To change a field of the "
            "config, pass config=. For the hub's cache, set HF_HOME or HF_HUB_OFFLINE."
        )
    if options.get("dtype") == "auto":
        options["dtype"] = None
    if device_map is not None and options.get("device") is not None:
        raise TypeError("from_pretrained takes device or device_map, not both")
    if (device := _one_device(device_map)) is not None:
        options["device"], device_map = device, None
    with load_options(None, options) as parsed:
        if callable(parsed.dtype) or parsed.slices is not None:
            raise TypeError("from_pretrained takes one dtype and no slices; load_into takes both")
        transformers = import_extra("transformers", "transformers", "from_pretrained")
        if subfolder:
            source, revision = in_subfolder(source, subfolder, revision)
        location, *over = resolve_layers(source, overlays, revision, storage_options, token)
        folder, location = location.folder, find_weights(location, variant)
        catalog = read_catalog(location, over).with_unlisted
        if not isinstance(config, transformers.PretrainedConfig):
            config = read_config(folder if config is None else resolve(config, token=token).folder)
        kind, config = choose_class(transformers, copy.deepcopy(config), model_class, folder)
        generation = read_generation_config(transformers, folder) if kind.can_generate() else None
        if "lora" not in options:
            _warn_of_adapter(folder)
        handed = {"device_map": device_map, "attn_implementation": attn_implementation}
        handed = {key: value for key, value in handed.items() if value is not None}
        model = _load_recoded(catalog, location, kind, config, parsed, handed)
    model.name_or_path = model.config.name_or_path = folder.name
    if generation is not None:
        model.generation_config = generation
    return model


def _one_device(device_map: Any) -> Any:
    """None if it takes transformers to place the model, as for "auto" or several devices."""
    if isinstance(device_map, Mapping):
        return device_map[""] if list(device_map) == [""] and device_map[""] != "disk" else None
    is_policy = device_map in ("auto", "balanced", "balanced_low_0", "sequential")
    return None if is_policy else device_map


def _warn_of_adapter(folder: Folder) -> None:
    if ADAPTER_CONFIG in folder.names():
        warnings.warn(
            f"{folder.name} also holds an adapter, which transformers would apply. To fuse it, "
            "pass that folder as lora=; for the base alone, pass lora=None.",
            stacklevel=3,
        )


def _load_recoded(
    catalog: Catalog,
    location: Location,
    kind: Any,
    config: Any,
    options: Options,
    handed: dict[str, Any],
) -> Any:
    """Adapters are bound to the model, except one that goes into codes, which is to the files."""
    recodings = Recodings(catalog, location, Matcher(catalog), Fuser(catalog, location))
    if options.dequantize or options.quantize:
        forget_quantisation(config)
    if options.dequantize and not options.quantize:
        return _load(recodings.as_floats(options), location, kind, config, options, handed)
    if not options.quantize:
        try:
            return _load(catalog, location, kind, copy.deepcopy(config), options, handed)
        except AdapterError as error:
            if not recodings.quantisation.can_be_decoded:
                raise with_refusal(error, recodings.quantisation.refusal) from None
    adapted, options = recodings.adapt_catalog(options), replace(options, lora=None)
    return _load(adapted.catalog, location, kind, config, options, handed, adapted.deltas)


def _load(
    catalog: Catalog,
    location: Location,
    kind: Any,
    config: Any,
    options: Options,
    handed: dict[str, Any],
    bound: Mapping[str, Delta] = MappingProxyType({}),
) -> Any:
    """`handed` goes to transformers as it is. `bound` has deltas by the catalog's names."""
    layers = Layers(catalog.layers or [catalog])
    infos, names = rename(select(catalog, options), options)
    if len(set(bare := list(map(unwrapped, names)))) == len(names):
        names = bare
    stored = dict(zip(names, infos, strict=True))
    dtype = _main_dtype(options, config, infos)
    if options.quantize:
        made = [make_move(key, info) for key, info in stored.items()]
        config.quantization_config = describe(options.quantize, made)
    if not dtype.is_floating_point or dtype.itemsize < 2:
        raise ValueError(
            f"transformers cannot build a model in {dtype}; pass a dtype such as bfloat16, "
            "float16 or float32"
        )
    try:
        skeleton = sketch(kind, config, dtype, stored)
    except (KeyError, AttributeError) as error:
        raise CheckpointError(
            f"transformers cannot build {kind.__name__} from {location.folder.name}/"
            f"config.json ({type(error).__name__}: {error}). Correct it, or upgrade transformers."
        ) from error
    if len(settled := layers.settle(stored, skeleton)) < len(stored):
        skeleton = sketch(kind, config, dtype, stored := settled)
    early = {key: bound[info.name] for key, info in stored.items() if info.name in bound}
    late: dict[str, Delta] = {}
    if mix := open_mix(options.lora):
        skeleton, early, late = plan_fusion(catalog, location, mix, skeleton, stored, config, dtype)
        # A classifier's adapter brings the head that its base lacks.
        bases = {name: late[name].base for name in skeleton.surely_missing() if name in late}
        if heads := {
            name: in_memory(name, base) for name, base in bases.items() if base is not None
        }:
            skeleton = sketch(kind, config, dtype, stored := stored | heads)
    _check_shapes(stored, skeleton, early, config)
    if gap := gap_in_a_stack(skeleton.routes):
        raise _misfit(catalog, kind, [f"It lacks {quote(gap)}."])
    if missing := skeleton.surely_missing():
        raise _misfit(catalog, kind, [f"It lacks {format_names(missing)}."])

    device = options.device or HOST
    moves = [
        make_move(key, info, delta=early.get(key), dtype=skeleton.dtypes.get(key), device=device)
        for key, info in stored.items()
    ]
    handed = {"dtype": dtype, "device_map": None if device == HOST else {"": device}} | handed
    model, unused = _adopt(catalog, kind, config, Executor().load(moves, options), handed)
    layers.refuse({key: stored[key] for key in unused if key in stored})
    if unused := [key for key in unused if key not in layers.beside]:
        warnings.warn(
            f"{catalog.name} holds {format_names(unused)}, which {kind.__name__} does "
            "not use. Check that config.json belongs to these weights.",
            stacklevel=3,
        )
    if late:
        fuse_in_place(model, late, skeleton, stored, replace(options, group=None, progress=False))
    return model


def _main_dtype(options: Options, config: Any, infos: list[TensorInfo]) -> torch.dtype:
    if isinstance(options.dtype, torch.dtype):
        return options.dtype
    if isinstance(config.dtype, torch.dtype | str):
        return parse_dtype(config.dtype)
    floats = [info for info in infos if info.dtype in CASTABLE]
    return (min(floats, key=lambda i: (i.file, i.name)).dtype if floats else None) or torch.float32


def _check_shapes(
    stored: dict[str, TensorInfo], skeleton: Skeleton, deltas: dict[str, Delta], config: Any
) -> None:
    """Finds the plain misfits before anything is read; transformers finds the rest."""
    if getattr(config, "quantization_config", None) is not None:
        return
    for key in filter(skeleton.as_is.__contains__, stored):
        info = resized(stored[key], deltas.get(key))
        tensor = skeleton.model.tensors[skeleton.becomes[key]]
        if info.shape == (0,) and tensor.numel():
            raise MismatchError(f"{quote(info.name)} in {info.file} {LEFT_EMPTY}.")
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
    catalog: Catalog,
    kind: Any,
    config: Any,
    tensors: dict[str, torch.Tensor],
    handed: dict[str, Any],
) -> tuple[Any, list[str]]:
    """The model, and the names that it had no use for."""
    source = catalog.name
    try:
        model, report = kind.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            use_kernels=False,  # on a GPU, it would fetch kernels from the hub and run them
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are reported, below
            **handed,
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
        raise _misfit(catalog, kind, problems)
    return model, sorted(report["unexpected_keys"])


def _misfit(catalog: Catalog, kind: Any, problems: list[str]) -> MismatchError:
    return MismatchError(
        f"{catalog.name} does not fit {kind.__name__}. {' '.join(problems)} Check that "
        "the download is whole, and that config.json belongs to these weights."
    )
