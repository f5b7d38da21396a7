"""PEFT's adapter_config.json: the fields that decide the maths, and those that we must refuse."""

import math
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from ..errors import AdapterError, quote
from ..target.names import unwrapped

_READ = {
    *("peft_type", "peft_version", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "bias"),
    *("use_rslora", "use_dora", "lora_bias", "fan_in_fan_out", "init_lora_weights", "task_type"),
    *("modules_to_save", "modules_to_tie", "target_parameters", "trainable_token_indices"),
    *("base_model_name_or_path", "target_modules", "ensure_weight_tying"),
    *("exclude_modules", "layers_to_transform"),
}
# These steer training, or choose modules, which the saved tensors show anyway.
_HARMLESS = {
    *("auto_mapping", "revision", "inference_mode", "lora_dropout", "runtime_config"),
    *("layers_pattern", "target_modules_to_tie", "merge_weights", "qalora_group_size"),
    *("megatron_config", "megatron_core", "velora_config", "monteclora_config"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
_REFUSED = {
    "layer_replication": "it adds layers to the model",
    "alora_invocation_tokens": "an aLoRA applies only after certain tokens",
    "arrow_config": "Arrow picks among adapters for each token",
    "use_qalora": "QA-LoRA pools its input for a quantised base",
    "kasa_config": "KaSA truncates the base weights",
    "use_bdlora": "BD-LoRA's factors are block-diagonal",
}
# A field such as use_x or x_config is taken for a method of PEFT's, unless x is one of these.
_OF_TRAINING = re.compile(
    "^(use_)?(train|gradient|activation_check|optim|sched|lr_|data|token|log|wandb|eval|generation"
    "|deepspeed|fsdp|accelerate|amp$|bf16|fp16|cache|flash|liger|unsloth|bnb|quantization|[48]bit"
    "|qlora|peft|base_model|model_)"
)
_INITS_THAT_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
# PEFT trains these for a task, and older versions do not list them in modules_to_save.
_TASK_HEADS = {
    "SEQ_CLS": ("classifier", "score"),
    "TOKEN_CLS": ("classifier", "score"),
    "QUESTION_ANS": ("qa_outputs",),
}

_TASK_CLASSES = {"TOKEN_CLS": "TokenClassification", "QUESTION_ANS": "QuestionAnswering"}

MLX = "is from MLX, whose adapters are not supported. Merge it with mlx_lm.fuse."

Modules = re.Pattern[str] | frozenset[str]  # a pattern for whole names, or the ends of names

_PLAIN_PATTERN = re.compile(r"\^?((?:[\w.]|\\\.)*)\$?")


def is_task_head(module: str) -> bool:
    return any(part in heads for heads in _TASK_HEADS.values() for part in module.split("."))


def _bare(module: str) -> str:
    return unwrapped(module).removeprefix("base_model.model.")  # PEFT wrapped it twice


class Patterns:
    """PEFT's rank_pattern or alpha_pattern: the first that matches the end of a name wins.

    Trainers list every module there, so a name is tried only against those that could match it.
    """

    def __init__(self, values: Mapping[str, float]) -> None:
        self._values = list(values.items())
        self._general: list[int] = []
        # Those made of words and dots, by their length and the places of their dots. As a dot
        # matches any character, such a pattern matches only text that is equal elsewhere.
        self._plain: dict[tuple[int, ...], dict[str, list[int]]] = {}
        for number, text in enumerate(values):
            if plain := _PLAIN_PATTERN.fullmatch(text):
                words = plain[1].replace("\\", "").split(".")
                same_shape = self._plain.setdefault(tuple(map(len, words)), {})
                same_shape.setdefault("".join(words), []).append(number)
            else:
                self._general.append(number)
        self._compiled: dict[str, re.Pattern[str]] = {}
        for number in self._general:  # so that a bad one is refused now
            self._pattern(self._values[number][0])

    def _pattern(self, text: str) -> re.Pattern[str]:
        if text not in self._compiled:
            self._compiled[text] = re.compile(rf"(.*\.)?({text})$")
        return self._compiled[text]

    def __bool__(self) -> bool:
        return bool(self._values)

    def get(self, name: str, otherwise: float) -> float:
        """torch may have wrapped a module before PEFT matched its name, or after."""
        if not self._values:
            return otherwise
        found = (self._find(spelling) for spelling in dict.fromkeys((name, _bare(name))))
        return next((value for value in found if value is not None), otherwise)

    def _find(self, name: str) -> float | None:
        numbers = list(self._general)
        for lengths, same_shape in self._plain.items():
            at, words = len(name) + 1 - sum(lengths) - len(lengths), ""
            if at == 0 or (at > 0 and name[at - 1] == "."):
                for length in lengths:
                    words, at = words + name[at : at + length], at + length + 1
                numbers += same_shape.get(words, ())
        for text, value in map(self._values.__getitem__, sorted(numbers)):
            if text == name or self._pattern(text).match(name):
                return value
        return None


@dataclass(frozen=True)
class PeftConfig:
    file: str
    rank: int
    alpha: float
    rank_pattern: Patterns
    alpha_pattern: Patterns
    use_rslora: bool
    use_dora: bool
    lora_bias: bool
    fan_in_fan_out: bool
    saves_biases: bool
    modules_to_save: tuple[str, ...]
    trained_copies: tuple[str, ...]  # those of them that the user named
    target_modules: Modules  # empty where only the model could tell
    exclude_modules: Modules
    layers: tuple[int, ...]  # empty for all
    ties_adapters: bool
    target_parameters: tuple[str, ...]
    token_indices: Mapping[str, list[int]]  # by the end of a module's name; "" fits any
    version: tuple[int, ...]  # PEFT's; empty if unknown
    base_model: str | None
    task: str
    part: str = ""  # the start of each module's name, which the patterns do not see

    @property
    def auto_class(self) -> str:
        """For a model with a task's head."""
        return f"AutoModelFor{_TASK_CLASSES.get(self.task, 'SequenceClassification')}"

    def leaves_out(self, module: str) -> str | None:
        """The field by which PEFT could not have put factors on this module, if there is one."""
        owners = (parameter.rpartition(".")[0] for parameter in self.target_parameters)
        if any(not owner or _is_among(module, frozenset([owner])) for owner in owners):
            return None
        # A MultiheadAttention is adapted together with its out_proj.
        names = {module, module.removesuffix(".out_proj")}
        names, targets = names | set(map(_bare, names)), self.target_modules
        if targets and not any(_is_among(name, targets) for name in names):
            return "target_modules"
        if all(_is_among(name, self.exclude_modules) for name in names):
            return "exclude_modules"
        # Which number is the layer's depends on PEFT's version, so any will do.
        numbers = {int(part) for part in module.split(".") if part.isdecimal()}
        by_layer = isinstance(targets, frozenset) and targets.isdisjoint(names)
        if self.layers and by_layer and numbers.isdisjoint(self.layers):
            return "layers_to_transform"
        return None

    def rank_of(self, name: str) -> int:
        return int(self.rank_pattern.get(name.removeprefix(self.part), self.rank))

    def scale_of(self, name: str) -> float:
        alpha, rank = (
            self.alpha_pattern.get(name.removeprefix(self.part), self.alpha),
            self.rank_of(name),
        )
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def _is_among(module: str, modules: Modules) -> bool:
    if isinstance(modules, re.Pattern):
        return modules.fullmatch(module) is not None
    parts = module.split(".")
    return any(".".join(parts[start:]) in modules for start in range(len(parts)))


def parse_config(fields: Mapping[str, Any], file: str) -> PeftConfig:
    _refuse_unsupported(fields, file)

    def get(key: str, valid: Callable[[Any], bool], expected: str, default: Any = None) -> Any:
        value = default if fields.get(key) is None else fields[key]
        if not valid(value):
            found = "is missing" if value is None else f"is {value!r:.80}"
            raise AdapterError(f"{key} in {file} {found}, but must be {expected}. Correct it.")
        return value

    def flag(key: str) -> bool:
        return bool(get(key, lambda value: value in (True, False), "true or false", False))

    def names(key: str) -> tuple[str, ...]:
        return tuple(get(key, _list_of(lambda name: isinstance(name, str)), "a list of names", []))

    def patterns(key: str, valid: Callable[[Any], bool], expected: str) -> Patterns:
        given = get(key, _dict_of(valid), f"a mapping from patterns to {expected}", {})
        try:
            return Patterns(given)
        except re.error as error:
            raise AdapterError(f"{key} in {file} has a bad pattern: {error}. Correct it.") from None

    def modules(key: str) -> Modules:
        if not isinstance(text := fields.get(key), str):
            return frozenset(names(key))
        try:
            return frozenset() if text.lower() == "all-linear" else re.compile(text)
        except re.error as error:
            raise AdapterError(f"{key} in {file} is a bad pattern: {error}. Correct it.") from None

    is_layers = _list_of(lambda layer: type(layer) is int)
    layers = get("layers_to_transform", lambda n: is_layers(n) or is_layers([n]), "numbers", [])
    is_indices = _list_of(lambda index: type(index) is int and 0 <= index < 1 << 62)
    indices = get(
        "trainable_token_indices",
        lambda value: is_indices(value) or _dict_of(is_indices)(value),
        "a list of token numbers, or a mapping to such lists",
        {},
    )
    bias = get("bias", ("none", "all", "lora_only").__contains__, "none, all or lora_only", "none")
    heads = _TASK_HEADS.get(str(fields.get("task_type")), ())
    base_model = fields.get("base_model_name_or_path")
    return PeftConfig(
        file=file,
        rank=int(get("r", _is_rank, "a whole number above 0")),
        alpha=get("lora_alpha", _is_number, "a finite number"),
        rank_pattern=patterns("rank_pattern", _is_rank, "whole numbers above 0"),
        alpha_pattern=patterns("alpha_pattern", _is_number, "finite numbers"),
        use_rslora=flag("use_rslora"),
        use_dora=flag("use_dora"),
        lora_bias=flag("lora_bias"),
        fan_in_fan_out=flag("fan_in_fan_out"),
        saves_biases=bias != "none",
        modules_to_save=names("modules_to_save") + names("modules_to_tie") + heads,
        trained_copies=tuple(name for name in names("modules_to_save") if name not in heads),
        target_modules=modules("target_modules"),
        exclude_modules=modules("exclude_modules"),
        layers=tuple(layers) if isinstance(layers, list) else (layers,),
        ties_adapters=bool(fields.get("ensure_weight_tying")),
        target_parameters=names("target_parameters"),
        token_indices={"": indices} if indices and isinstance(indices, list) else indices or {},
        version=tuple(map(int, re.findall(r"\d{1,9}", str(fields.get("peft_version")))[:2])),
        base_model=base_model if isinstance(base_model, str) and base_model else None,
        task=str(fields.get("task_type")),
    )


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e38


def _is_rank(value: Any) -> bool:
    return _is_number(value) and value >= 1 and value == int(value)


def _list_of(valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(valid, value))


def _dict_of(valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(valid, value.values()))


def _refuse_unsupported(fields: Mapping[str, Any], file: str) -> None:
    if "peft_type" not in fields and fields.keys() & {"lora_parameters", "lora_layers"}:
        raise AdapterError(f"{file} {MLX}")
    if (kind := fields.get("peft_type") or "LORA") != "LORA":
        raise AdapterError(
            f"peft_type in {file} is {kind!r:.80}, and only 'LORA' can be fused. Merge this "
            "adapter with PEFT."
        )
    init = fields.get("init_lora_weights")
    if isinstance(init, str) and init.lower().startswith(_INITS_THAT_CHANGE_THE_BASE):
        raise AdapterError(
            f"init_lora_weights in {file} is {quote(init)}, which changed the base weights before "
            "training, so the adapter does not fit the original model. Save it as a plain LoRA "
            "(PEFT's path_initial_model_for_weight_conversion), or merge it with PEFT."
        )
    if init not in (None, True, False) and str(init).lower() not in _INITS_THAT_KEEP_THE_BASE:
        raise AdapterError(
            f"init_lora_weights in {file} is {init!r:.80}, which is not known here and may have "
            "changed the base weights. If it did not, set it to true."
        )
    for key, value in fields.items():
        # An empty sub-config switches its feature on, with the defaults.
        if key in _REFUSED and (value or value == {}):
            raise AdapterError(
                f"{key} is set in {file}, and the adapter cannot be fused: {_REFUSED[key]}. Run "
                "it with PEFT."
            )
        if key in _READ or key in _HARMLESS or key.startswith("unsloth_"):
            continue
        if (value or value == {}) and _is_a_method(key):
            raise AdapterError(
                f"{quote(key)} is set in {file}. That field is not known here, and could change "
                "what the adapter computes. If it does not, remove it."
            )
        if value:
            warnings.warn(
                f"{quote(key)} in {file} is no field of PEFT's, and is ignored, as it is there.",
                stacklevel=2,
            )


def _is_a_method(key: str) -> bool:
    """Whether a field that is not known here may be a newer PEFT's, and not a trainer's note."""
    if (key.startswith("use_") or key.endswith("_config")) and not _OF_TRAINING.search(key):
        return True
    try:
        return key in import_module("peft").LoraConfig.__dataclass_fields__
    except ImportError:
        return False
