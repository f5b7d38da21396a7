"""What each tensor of an adapter's file is, in PEFT's, kohya's, diffusers' and ComfyUI's words."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

import torch

from ..devices import HOST
from ..errors import AdapterError, format_names, quote
from .adapter import AdapterContents, Difference, Factors, Replacement, TokenRows
from .config import PeftConfig, parse_config

# With what torch has wrapped around the whole PeftModel.
PEFT_PREFIX = re.compile(r"^((module|_orig_mod|_fsdp_wrapped_module)\.)*base_model\.model\.")

_ROLES = {
    "down": r"(?:lora_A|lora_down|lora\.down|lora_linear_layer\.down)(?:\.default)?\.weight",
    "up": r"(?:lora_B|lora_up|lora\.up|lora_linear_layer\.up)(?:\.default)?\.weight",
    "embedding_down": r"lora_embedding_A(?:\.default)?",
    "embedding_up": r"lora_embedding_B(?:\.default)?",
    "bias": r"lora_B(?:\.default)?\.bias",
    "magnitude": r"lora_magnitude_vector(?:\.default)?(?:\.weight)?",
    "alpha": r"alpha",
}
_KEY = re.compile(rf"(.+?)\.(?:{'|'.join(f'(?P<{r}>{text})' for r, text in _ROLES.items())})")
_WRAPPERS = re.compile(r"\.(?:base_layer|token_adapter|modules_to_save(?:\.default)?)(?=\.|$)")
# VeLoRA and MonteCLoRA use these only in training, and are a plain LoRA otherwise.
_TRAINING_STATE = re.compile(r"\.(lora_velora_embed|lora_monteclora_sampler)(\.|$)")
_TOKENS = ".trainable_tokens_delta"
# PEFT saves these beside the factors when the vocabulary was resized.
VOCABULARY = re.compile(
    r"(^|\.)(\w*embed\w*|wte|shared|lm_head|lm_head\.decoder|predictions\.decoder|proj_out|output)$"
)

# The denoiser's prefix is dropped; a text encoder keeps the name that a pipeline gives it.
_KOHYA_PARTS = {
    **dict.fromkeys(("lora_unet_", "lora_transformer_"), ""),
    **dict.fromkeys(("lora_te_", "lora_te1_"), "text_encoder_"),
    "lora_te2_": "text_encoder_2_",
    "lora_te3_": "text_encoder_3_",
}
DENOISER = re.compile(r"^(transformer|unet|diffusion_model|model\.diffusion_model)\.")
_LYCORIS = re.compile(r"\.(hada_|lokr_|oft_|lora_mid|dora_scale)")
_DIFFERENCE = re.compile(r"(.+)\.diff(_b)?")
# diffusers' first format kept the factors in each attention's processor.
_PROCESSOR = re.compile(
    r"(.+?)(?:\.processor)?\.(to_(q|k|v|out)|add_\w_proj)_lora\.(down|up)\.weight"
)
_EMBEDDED = "lora_adapter_metadata"

_OWN_FOLDER = "Put each adapter in a folder of its own with its config."

Tensors = Mapping[str, torch.Tensor]


def _parse(key: str) -> re.Match[str] | None:
    if "_lora." in key and (old := _PROCESSOR.fullmatch(key)):
        layer = old[2].replace("to_out", "to_out.0")
        layer = f"{old[3]}_proj" if key.startswith("text_encoder") else layer
        key = f"{old[1]}.{layer}.lora_{old[4]}.weight"
    return _KEY.fullmatch(key)


def is_factor(key: str) -> bool:
    """Whether it is a part of a change that is added."""
    found = _parse(key)
    return found.lastgroup != "alpha" if found else _DIFFERENCE.fullmatch(key) is not None


def are_factors(keys: Collection[str]) -> bool:
    """A model that was saved with PEFT's wrappers still on has some too, among its own weights."""
    return 2 * sum(map(is_factor, keys)) > len(keys)


def read_peft(file: str, tensors: Tensors, config: PeftConfig) -> AdapterContents:
    groups, rest = _group(file, tensors)
    factors = []
    for path, roles in groups.items():
        module = _WRAPPERS.sub("", PEFT_PREFIX.sub("", path))
        field = config.leaves_out(module)
        if field and not (config.ties_adapters and VOCABULARY.search(module)):
            raise AdapterError(
                f"{file} has factors for {quote(module)}, which {field} in {config.file} leaves "
                f"out. The config belongs to another adapter. {_OWN_FOLDER}"
            )
        own = {role: tensors[key] for role, key in roles.items()}
        factors.append(_factors(file, module, own, config, path.count(".base_layer")))

    replacements: dict[str, Replacement] = {}
    rows, unused = [], []
    for key, values in rest.items():
        name = _WRAPPERS.sub("", PEFT_PREFIX.sub("", key))
        module, _, leaf = name.rpartition(".")
        if name.endswith(_TOKENS):
            rows.append(_token_rows(file, module, values, config))
        elif _TRAINING_STATE.search(key):
            continue
        elif ".original_module." in key and key.replace(".original_module.", ".") in rest:
            continue  # the frozen module that a trained copy stands in for
        elif _is_saved_on_purpose(key, module, leaf, config):
            found = Replacement(module, leaf, values, ".base_layer." in key)
            if not torch.equal(replacements.setdefault(name, found).values, values):
                raise AdapterError(f"{file} holds two different values for {quote(name)}.")
        else:
            unused.append(key)
    _refuse_unused(file, unused)
    if config.token_indices and not rows:
        raise AdapterError(
            f"{config.file} sets trainable_token_indices, but {file} holds no such rows. Save the "
            "adapter again."
        )
    return AdapterContents("peft", tuple(factors), tuple(replacements.values()), tuple(rows))


def has_own_strength(keys: Iterable[str], metadata: Mapping[str, str]) -> bool:
    is_in_header = _EMBEDDED in metadata or _header_alpha(metadata) is not None
    return is_in_header or any(key.endswith(".alpha") for key in keys)


def is_kohya(keys: Iterable[str]) -> bool:
    return all(key.startswith(tuple(_KOHYA_PARTS)) for key in keys)


def read_single_file(
    file: str, tensors: Tensors, metadata: Mapping[str, str], beside: PeftConfig | None = None
) -> AdapterContents:
    """kohya, musubi-tuner, diffusers and ComfyUI. `beside` is a config for what has no other."""
    groups, rest = _group(file, tensors)
    differences = {key: found for key in rest if (found := _DIFFERENCE.fullmatch(key))}
    _refuse_unused(file, [key for key in rest if key not in differences])
    configs, is_flat = _embedded_configs(file, metadata), is_kohya(tensors)
    has_alphas = any("alpha" in roles for roles in groups.values())
    alpha = None if configs or has_alphas else _header_alpha(metadata)

    def module_of(path: str) -> str:
        if not is_flat:
            return DENOISER.sub("", PEFT_PREFIX.sub("", path))
        prefix = next(filter(path.startswith, _KOHYA_PARTS))
        return _KOHYA_PARTS[prefix] + path.removeprefix(prefix)

    factors = []
    for path, roles in groups.items():
        config = configs.get(path.partition(".")[0], configs.get("", beside))
        if PEFT_PREFIX.match(path) and not (config or "alpha" in roles or alpha is not None):
            raise AdapterError(
                f"{file} is a PEFT adapter, whose strength is unknown without its "
                f"adapter_config.json, by exactly that name. {_OWN_FOLDER}"
            )
        pair = _factors(file, module_of(path), {r: tensors[k] for r, k in roles.items()}, config, 0)
        own = pair.alpha if alpha is None else alpha
        factors.append(replace(pair, alpha=own, keys=tuple(roles.values())))
    added = tuple(
        Difference(module_of(found[1]), "bias" if found[2] else "weight", tensors[key])
        for key, found in differences.items()
    )
    dialect = "kohya" if is_flat else "diffusers"
    return AdapterContents(dialect, tuple(factors), differences=added, tensors=tensors)


def _header_alpha(metadata: Mapping[str, str]) -> float | None:
    """Not kohya's ss_network_alpha: converters that fold alpha into the factors leave it in."""
    with suppress(ValueError):
        alpha = float(metadata.get("alpha", metadata.get("lora_alpha", "")))
        return alpha if math.isfinite(alpha) else None
    return None


def _embedded_configs(file: str, metadata: Mapping[str, str]) -> dict[str, PeftConfig]:
    """diffusers keeps a PEFT config for each part in the header: "unet.lora_alpha" and so on."""
    where = f"the lora_adapter_metadata of {file}"
    parts: dict[str, dict[str, object]] = defaultdict(dict)
    try:
        for key, value in json.loads(metadata.get(_EMBEDDED, "{}")).items():
            part, _, field = key.rpartition(".")
            parts[part][field] = value
    except (ValueError, AttributeError, RecursionError):
        raise AdapterError(f"{where} is not a JSON object. Save the adapter again.") from None
    # A module's name keeps the prefix of any part but the denoiser.
    return {
        part: replace(parse_config(fields, where), part=DENOISER.sub("", f"{part}.").lstrip("."))
        for part, fields in parts.items()
    }


def _group(file: str, tensors: Tensors) -> tuple[dict[str, dict[str, str]], Tensors]:
    """Each module's keys by their role, and the tensors that have no role."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    rest = {}
    for key in sorted(tensors):
        if not (found := _parse(key)):
            rest[key] = tensors[key]
        elif groups[found[1]].setdefault(str(found.lastgroup), key) != key:
            raise AdapterError(f"{file} holds {quote(key)} twice, in two spellings.")
    for path in [path for path, roles in groups.items() if list(roles) == ["alpha"]]:
        key = groups.pop(path)["alpha"]
        rest[key] = tensors[key]
    return dict(groups), rest


def _factors(
    file: str, module: str, roles: Tensors, config: PeftConfig | None, depth: int
) -> Factors:
    def broken(cause: str) -> AdapterError:
        return AdapterError(f"{quote(module)} in {file} {cause}. Save or fetch the adapter again.")

    is_embedding = "embedding_down" in roles or "embedding_up" in roles
    pair = ("embedding_down", "embedding_up") if is_embedding else ("down", "up")
    if roles.keys() - {"bias", "magnitude", "alpha"} != set(pair):
        raise broken("does not have one pair of factors (lora_A and lora_B, or down and up)")
    down, up = (roles[role] for role in pair)
    if min(down.dim(), up.dim()) < 2 or not up.numel() or up[0].numel() != len(down):
        raise broken(
            f"has factors of shapes {list(down.shape)} and {list(up.shape)}, which share no rank"
        )
    if "alpha" in roles and roles["alpha"].numel() != 1:
        raise broken("has an alpha that is not one number")
    for role, field in (("magnitude", "use_dora"), ("bias", "lora_bias")):
        if config is not None and getattr(config, field) != (role in roles):
            state = "has a" if role in roles else "has no"
            value = str(getattr(config, field)).lower()
            raise broken(f"{state} {role}, but {field} is {value} in {config.file}")
        if role in roles and roles[role].numel() != len(up):
            raise broken(f"has {len(up)} outputs, but a {role} of shape {list(roles[role].shape)}")
    alpha = float(roles["alpha"]) if "alpha" in roles else None
    bias, magnitude = (roles[r].flatten() if r in roles else None for r in ("bias", "magnitude"))
    factors = Factors(module, down, up, config, alpha, bias, magnitude, is_embedding, depth)
    # A stacked parameter's rank depends on its name and its experts, which only the model knows.
    if config is not None and not config.target_parameters:
        check_rank(file, factors, module, experts=1)
    return factors


def check_rank(file: str, factors: Factors, name: str, experts: int) -> None:
    config = factors.config
    if config is not None and config.rank_of(name) * experts != len(factors.down):
        raise AdapterError(
            f"{quote(name)} in {file} has rank {len(factors.down) / experts:g}, but {config.file} "
            f"gives it rank {config.rank_of(name)}. The config belongs to another adapter. "
            + _OWN_FOLDER
        )


def _token_rows(file: str, module: str, values: torch.Tensor, config: PeftConfig) -> TokenRows:
    lists = [rows for end, rows in config.token_indices.items() if module.endswith(end)]
    indices = lists[0] if lists else []
    if values.dim() != 2 or not len(values) == len(indices) == len(set(indices)):
        raise AdapterError(
            f"{quote(module)} in {file} has trained rows of shape {list(values.shape)}, but "
            f"trainable_token_indices in {config.file} names {len(set(indices))} distinct tokens."
        )
    return TokenRows(module, torch.tensor(indices, dtype=torch.int64, device=HOST), values)


def _is_saved_on_purpose(key: str, module: str, leaf: str, config: PeftConfig) -> bool:
    if "lora_" in key:
        return False
    if leaf in ("weight", "bias") and (".base_layer." in key or VOCABULARY.search(module)):
        return True
    if leaf.endswith("bias") and config.saves_biases:
        return True
    return any(f"{saved}." in f"{module}." for saved in config.modules_to_save)


def _refuse_unused(file: str, keys: list[str]) -> None:
    if not keys:
        return
    kind = "They belong to no LoRA feature that its config asks for."
    if any(map(_LYCORIS.search, keys)):
        kind = "They belong to a LyCORIS method, which is not supported."
    raise AdapterError(
        f"{file} holds tensors that nothing would use: {format_names(keys)}. {kind} Merge the "
        "adapter with the tool that trained it."
    )
