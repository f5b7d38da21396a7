"""Finds a checkpoint's quantised weights, from its config together with dtypes and shapes."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import torch

from ..catalog import TensorInfo
from ..encoding import Encoded
from ..errors import CheckpointError, format_bytes, quote
from ..formats.checks import over_limit, read_json
from ..formats.regions import Region
from ..sources import Folder
from . import awq, bitsandbytes, comfy, compressed_tensors, fp8, gpt_oss, gptq, modelopt
from .tensors import Config, Tensors, Unsupported

LAYOUTS: Mapping[str, Callable[[Config, Tensors], Iterator[Encoded]]] = {
    "fp8": fp8.find,
    "compressed-tensors": compressed_tensors.find,
    "modelopt": modelopt.find,
    "mxfp4": gpt_oss.find,
    "gptq": gptq.find,
    "awq": awq.find,
    "bitsandbytes": bitsandbytes.find,
}
CONFIG_KEYS = ("quantization_config", "compression_config")
# Files that stand in for quantization_config, and the method of each if it names none.
CONFIG_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
RECIPE = "recipe.yaml"

_LARGEST_RECIPE = 10**7
_RESCALING = re.compile(
    rb"(AWQ|SmoothQuant|LogarithmicEqualization|SpinQuant|QuIP)\w{0,40}Modifier"
)
_PACKED = ("qweight", "weight_packed", "W_q")
_CACHE_SCALES = (".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".k_zero_point", ".v_zero_point")


@dataclass(frozen=True)
class Quantisation:
    """What is quantised in a checkpoint."""

    weights: dict[str, Encoded] = field(default_factory=dict)  # by their unquantised names
    spent: frozenset[str] = frozenset()  # tensors that only the quantised model has
    refusal: str | None = None  # why some of it cannot be decoded
    rescaled_by: str | None = None  # the method that moved factors between layers
    source: str = ""
    stated: Config | None = None  # its quantization_config

    @property
    def can_be_decoded(self) -> bool:
        return bool(self.weights) and self.refusal is None

    @property
    def encodings(self) -> dict[str, int]:
        """How many weights have each."""
        return dict(Counter(weight.encoding.name for weight in self.weights.values()))


def read_config(folder: Folder) -> Config:
    return read_json(folder.file("config.json")) if "config.json" in folder.names() else {}


def find_in_folder(
    name: str, folder: Folder, tensors: Tensors, metadata: Mapping[str, str]
) -> Quantisation:
    try:
        names, stated, recipe = folder.names(), stated_in(read_config(folder)), b""
        for file, method in CONFIG_FILES.items():
            if stated is None and file in names:
                stated = {"quant_method": method, **read_json(folder.file(file))}
        if stated and RECIPE in names:
            if (found := folder.file(RECIPE).prepare()).size > _LARGEST_RECIPE:
                raise over_limit(found, f"the recipe, at {format_bytes(found.size)},", "10 MB")
            recipe = bytes(Region.whole(found).read())
    except CheckpointError as error:
        return Quantisation(refusal=str(error))
    return find(name, stated, tensors, metadata, recipe)


def stated_in(config: Config) -> Config | None:
    for section in (config, config.get("text_config")):
        for key in CONFIG_KEYS:
            if isinstance(section, Mapping) and isinstance(stated := section.get(key), Mapping):
                return stated
    return None


def find(
    name: str,
    stated: Config | None,
    tensors: Tensors,
    metadata: Mapping[str, str],
    recipe: bytes = b"",
) -> Quantisation:
    """`stated` is the quantization_config. What cannot be decoded is noted, and not raised."""
    method = None if stated is None else _method(stated)
    try:
        weights = {weight.name: weight for weight in _weights(method, stated, tensors, metadata)}
    except Unsupported as error:
        return Quantisation(
            refusal=f"{name} is quantised with {error}, which can be loaded only as it is stored."
        )
    except CheckpointError as error:
        return Quantisation(refusal=str(error))
    except (
        AttributeError,
        TypeError,
        KeyError,
        ValueError,
        OverflowError,
        RecursionError,
    ) as error:
        return Quantisation(
            refusal=f"What {name} says of its quantisation is malformed ({error!r}), so it can be "
            "loaded only as it is stored."
        )
    spent = {stored for weight in weights.values() for stored in weight.names}
    if weights:
        spent |= {stored for stored in tensors if stored.endswith((*_CACHE_SCALES, comfy.MARKER))}
    refusal = None
    for info in tensors.values():
        if info.name not in spent and (info.name in weights or _holds_codes(info)):
            refusal = (
                f"{quote(info.name)} in {info.file} is quantised in no known layout, or is stored "
                "twice, so it can be loaded only as it is. Check that config.json is beside the "
                "weights, and has their quantization_config."
            )
            break
    step = _RESCALING.search(recipe)
    rescaled_by = "AWQ" if method == "awq" else step[1].decode() if step else None
    return Quantisation(weights, frozenset(spent), refusal, rescaled_by, name, stated)


def _method(stated: Config) -> str:
    unnamed = "modelopt" if "quant_algo" in stated else None
    unnamed = "bitsandbytes" if "load_in_4bit" in stated else unnamed
    return str(stated.get("quant_method", unnamed)).lower()


def _weights(
    method: str | None, stated: Config | None, tensors: Tensors, metadata: Mapping[str, str]
) -> Iterator[Encoded]:
    if method is not None and stated is not None:
        if method not in LAYOUTS:
            raise Unsupported(f"the method {quote(method)}")
        yield from LAYOUTS[method](stated, tensors)
    elif comfy.is_used(metadata, tensors):
        yield from comfy.find(metadata, tensors)
    else:
        yield from bitsandbytes.find({}, tensors)
        yield from fp8.find_unconfigured(tensors)


def _holds_codes(info: TensorInfo) -> bool:
    if info.dtype is None or len(info.shape) < 2:
        return False
    if info.dtype.is_floating_point:
        return info.dtype.itemsize == 1
    is_byte = info.dtype in (torch.int8, torch.uint8)
    return info.name.endswith(_PACKED) or (is_byte and info.name.endswith(("weight", "blocks")))
