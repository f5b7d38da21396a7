"""An adapter in a model's original naming, as the installed diffusers renames it for its own."""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any, TypeVar

import torch

from ..errors import AdapterError
from .adapter import Adapter, AdapterContents, Difference, Factors
from .keys import DENOISER, read_single_file

Tensors = dict[str, torch.Tensor]
Change = TypeVar("Change", Factors, Difference)
T = TypeVar("T")

_MIXIN = "LoraLoaderMixin"
_BORROWED = {"Chroma": "Flux", "UNet": "StableDiffusionXL"}  # whose converter a model uses
# The underscores of kohya's names that stand for dots, where a converter wants them back.
_DOTS = re.compile(r"_(?=\d)|(?<=\d)_|_(?=linear)|(?<=_attn)_(?=[qkvo](_img)?$)")
_TOLERANCE = 1e-5


def conversions(
    adapter: Adapter, config: Mapping[str, Any], bind: Callable[[Adapter], T]
) -> Iterator[Callable[[], T]]:
    """Ways to `bind` it to a diffusers model with this config. None if diffusers cannot help."""
    held = adapter._contents
    if held.replacements or held.token_rows or any(f.magnitude is not None for f in held.factors):
        return  # converters drop these
    # Text encoders have their names already, and converters drop some of them.
    ours, aside = _part(held, is_text=False), _part(held, is_text=True)
    for spell in (_as_saved, _as_comfyui, _as_kohya):
        try:
            made = read_single_file(adapter._name, _convert(spell(ours), config), {})
        except Exception:  # each converter rejects another spelling in its own way
            continue
        # Some underscores may still stand for dots.
        factors = tuple(map(_flattened, made.factors + aside.factors))
        differences = tuple(map(_flattened, made.differences + aside.differences))
        converted = replace(
            adapter, _contents=AdapterContents("kohya", factors, differences=differences)
        )
        yield partial(_bind_if_whole, converted, adapter, config["_class_name"], bind)


def _part(contents: AdapterContents, is_text: bool) -> AdapterContents:
    def of(changes: tuple[Change, ...]) -> tuple[Change, ...]:
        return tuple(c for c in changes if c.module.startswith("text_encoder") is is_text)

    left = {key for f in set(contents.factors) - set(of(contents.factors)) for key in f.keys}
    tensors = {key: values for key, values in contents.tensors.items() if key not in left}
    factors, differences = of(contents.factors), of(contents.differences)
    return replace(contents, factors=factors, differences=differences, tensors=tensors)


def _flattened(change: Change) -> Change:
    module = change.module.replace(".", "_")
    if isinstance(change, Difference):
        return replace(change, module=module)
    alpha = change.scale(change.module) * len(change.down)
    return replace(change, module=module, alpha=alpha, config=None)


def _bind_if_whole(
    converted: Adapter, adapter: Adapter, kind: str, bind: Callable[[Adapter], T]
) -> T:
    """Converters pass over what they do not know. Renaming and splitting keep these sums."""
    bound = bind(converted)
    (factors, rest), (all_factors, all_rest) = map(_squares, (converted, adapter))
    # A difference can become factors too.
    lost, slack = all_factors + all_rest - factors - rest, _TOLERANCE * (all_factors + all_rest)
    if factors < all_factors * (1 - _TOLERANCE) or lost < -slack:
        raise AdapterError(
            f"diffusers converts only a part of {adapter._name} for {kind}. Upgrade diffusers, or "
            "fuse the adapter into the model in its original naming."
        )
    if rest < all_rest * (1 - _TOLERANCE) and (lost > slack or factors <= all_factors + slack):
        warnings.warn(
            f"diffusers leaves out some of the diff and diff_b tensors of {adapter._name}, and so "
            "they are not fused. To keep them, fuse it into the model in its original naming.",
            stacklevel=2,
        )
    return bound


def _as_saved(contents: AdapterContents) -> Tensors:
    """The file's tensors at a scale of 1, since not every converter reads alpha."""
    if not contents.tensors:
        raise ValueError("it is not a single file")
    tensors = {key: values.clone() for key, values in contents.tensors.items()}
    for factors in contents.factors:
        for key in factors.keys:
            if contents.tensors[key] is factors.up or key.endswith(".bias"):
                tensors[key] *= factors.scale(factors.module)
            elif key.endswith(".alpha"):
                tensors[key] = _alpha_of_one(factors)
    return tensors


def _as_comfyui(contents: AdapterContents) -> Tensors:
    """For converters that know neither kohya's names nor alpha, such as HunyuanVideo's."""

    def spell(module: str) -> str:
        name = _DOTS.sub(".", module) if contents.dialect == "kohya" else module
        return f"diffusion_model.{DENOISER.sub('', name)}"

    return _spelt(contents, spell, "lora_A", "lora_B")


def _as_kohya(contents: AdapterContents) -> Tensors:
    """For converters that know only kohya's names, such as Flux's."""

    def spell(module: str) -> str:
        return f"lora_unet_{DENOISER.sub('', module).replace('.', '_')}"

    alphas = {f"{spell(f.module)}.alpha": _alpha_of_one(f) for f in contents.factors}
    return _spelt(replace(contents, differences=()), spell, "lora_down", "lora_up") | alphas


def _spelt(contents: AdapterContents, spell: Callable[[str], str], down: str, up: str) -> Tensors:
    tensors = {}
    for factors in contents.factors:
        tensors[f"{spell(factors.module)}.{down}.weight"] = factors.down.clone()
        tensors[f"{spell(factors.module)}.{up}.weight"] = factors.up * factors.scale(factors.module)
    for found in contents.differences:
        ending = "diff_b" if found.leaf == "bias" else "diff"
        tensors[f"{spell(found.module)}.{ending}"] = found.values.clone()
    return tensors


def _alpha_of_one(factors: Factors) -> torch.Tensor:
    return torch.tensor(float(len(factors.down)), device="cpu")


def _convert(tensors: Tensors, config: Mapping[str, Any]) -> Tensors:
    loaders, kind = import_module("diffusers.loaders.lora_pipeline"), config["_class_name"]
    names = [name.removesuffix(_MIXIN) for name in vars(loaders) if name.endswith(_MIXIN)]
    families = _BORROWED | {name: name for name in names if name}
    family = families[max(filter(kind.startswith, families), key=len)]
    options = {"unet_config": SimpleNamespace(**config)} if kind.startswith("UNet") else {}
    read = getattr(loaders, family + _MIXIN).lora_state_dict
    if family == "HunyuanVideo":  # which would convert only an adapter that has an img_attn_qkv
        read = getattr(loaders, "_convert_hunyuan_video_lora_to_diffusers", read)
    result = read(tensors, **options)
    made = dict(result[0] if isinstance(result, tuple) else result)
    # A diff_b comes back as the bias of a factor, which may not be there.
    for key in [key for key in made if key.endswith(".lora_B.bias")]:
        if key.replace(".lora_B.bias", ".lora_B.weight") not in made:
            made[key.replace(".lora_B.bias", ".diff_b")] = made.pop(key)
    return made


def _squares(adapter: Adapter) -> tuple[float, float]:
    """Of the change that the factors make, and of the other changes."""
    total, contents = 0.0, adapter._contents
    for factors in contents.factors:
        up, down = factors.up.flatten(1).double(), factors.down.flatten(1).double()
        total += factors.scale(factors.module) ** 2 * float(((up.T @ up) * (down @ down.T)).sum())
    others = [found.values for found in contents.differences]
    others += [f.bias * f.scale(f.module) for f in contents.factors if f.bias is not None]
    return total, sum(float(values.double().square().sum()) for values in others)
