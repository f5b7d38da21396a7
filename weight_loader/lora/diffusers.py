"""An adapter in a model's original naming, as the installed diffusers renames it for its own."""

import math
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch

from ..errors import AdapterError
from .adapter import Adapter, Contents
from .keys import read_single_file

_MIXIN = "LoraLoaderMixin"


def conversions(adapter: Adapter, config: Mapping[str, Any]) -> Iterator[Adapter]:
    """`config` is a diffusers model's. There are none if diffusers is absent, or cannot help."""
    held = adapter._contents
    if any(factors.magnitude is not None for factors in held.factors):
        return  # converters drop a DoRA's magnitudes
    for spell in (_as_saved, _as_comfyui):
        try:
            tensors = _convert(spell(held), config)
        except Exception:  # each converter rejects another spelling in its own way
            continue
        contents = read_single_file(adapter._name, tensors, {})
        _check_whole(adapter, contents, config)
        if held.dialect == "kohya":  # some underscores may still stand for dots
            factors = tuple(replace(f, module=f.module.replace(".", "_")) for f in contents.factors)
            contents = replace(contents, dialect="kohya", factors=factors)
        yield replace(adapter, _contents=contents)


def _check_whole(adapter: Adapter, contents: Contents, config: Mapping[str, Any]) -> None:
    # Converters pass over what they do not know. Renaming and splitting keep these sums.
    (factors, rest), (all_factors, all_rest) = _squares(contents), _squares(adapter._contents)
    if not math.isclose(factors, all_factors, rel_tol=1e-5):
        raise AdapterError(
            f"diffusers converts only a part of {adapter._name} for {config['_class_name']}. "
            "Upgrade diffusers, or fuse the adapter into the model in its original naming."
        )
    if not math.isclose(rest, all_rest, rel_tol=1e-5):
        warnings.warn(
            f"diffusers leaves out some of the diff and diff_b tensors of {adapter._name}, and so "
            "they are not fused. To keep them, fuse it into the model in its original naming.",
            stacklevel=2,
        )


def _as_saved(contents: Contents) -> dict[str, torch.Tensor]:
    """The file's tensors at a scale of 1, since not every converter reads alpha."""
    tensors = {key: values.clone() for key, values in contents.tensors.items()}
    for factors in contents.factors:
        for key in factors.keys:
            if contents.tensors[key] is factors.up or key.endswith(".bias"):
                tensors[key] *= factors.scale(factors.module)
            elif key.endswith(".alpha"):
                tensors[key] = torch.tensor(float(len(factors.down)), device="cpu")
    return tensors


def _as_comfyui(contents: Contents) -> dict[str, torch.Tensor]:
    """For converters that know neither kohya's names nor alpha, such as HunyuanVideo's."""
    tensors = {}
    for factors in contents.factors:
        name = re.sub(r"_(\d+)_", r".\1.", factors.module).replace("_linear", ".linear")
        name = f"diffusion_model.{name if contents.dialect == 'kohya' else factors.module}"
        tensors[f"{name}.lora_A.weight"] = factors.down.clone()
        tensors[f"{name}.lora_B.weight"] = factors.up * factors.scale(factors.module)
    return tensors


def _convert(tensors: dict[str, torch.Tensor], config: Mapping[str, Any]) -> dict[str, Any]:
    loaders, kind = import_module("diffusers.loaders.lora_pipeline"), config["_class_name"]
    families = [name.removesuffix(_MIXIN) for name in vars(loaders) if name.endswith(_MIXIN)]
    if kind.startswith("UNet"):
        family, options = "StableDiffusionXL", {"unet_config": SimpleNamespace(**config)}
    else:
        family, options = max(filter(kind.startswith, filter(None, families)), key=len), {}
    read = getattr(loaders, family + _MIXIN).lora_state_dict
    result = read(tensors, **options)
    return dict(result[0] if isinstance(result, tuple) else result)


def _squares(contents: Contents) -> tuple[float, float]:
    """Of the change that the factors make, and of the other changes."""
    total = 0.0
    for factors in contents.factors:
        up, down = factors.up.flatten(1).double(), factors.down.flatten(1).double()
        total += factors.scale(factors.module) ** 2 * float(((up.T @ up) * (down @ down.T)).sum())
    others = [found.values for found in contents.differences]
    others += [f.bias * f.scale(f.module) for f in contents.factors if f.bias is not None]
    return total, sum(float(values.double().square().sum()) for values in others)
