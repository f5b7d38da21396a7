"""A transformers model with no weights, which tells where each stored tensor will go."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import import_module
from types import SimpleNamespace
from typing import Any, cast

import torch

from ...catalog import TensorInfo
from ...dtypes import CASTABLE
from ...target import Target

_NUMBERED = re.compile(r"(.*\.)(\d+)(\..*)")  # around its last number


@dataclass(frozen=True)
class Skeleton:
    """The model on the meta device, and what transformers will do with each stored tensor."""

    model: Target
    # By the name in the state dict that we hand over.
    becomes: dict[str, str]  # the model's tensor that it is, or is a part of
    as_is: set[str]  # it is neither restacked nor transposed on the way
    dtypes: dict[str, torch.dtype]
    patterns: dict[str, str]  # for the others, the rule by which transformers converts it
    fills: dict[str, list[str]]  # and all the model's tensors that take some of it
    prefix: str
    is_quantised: bool
    splits_tensors: bool  # one stored tensor may fill more than the one that it `becomes`

    def reported(
        self, missing: Iterable[str] = (), unexpected: Iterable[str] = ()
    ) -> tuple[set[str], set[str]]:
        """Those of each that transformers does not pass over."""
        report = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
        cast(Any, self.model.model)._adjust_missing_and_unexpected_keys(report)
        return report.missing_keys, report.unexpected_keys

    def gap_in_a_stack(self, keys: Iterable[str]) -> str | None:
        """A missing expert. transformers stacks them in order, without looking at their numbers."""
        stacks = defaultdict(list)
        for key in filter(self.patterns.__contains__, keys):
            if "*" in self.patterns[key] and (parts := _NUMBERED.fullmatch(key)):
                stacks[self.becomes[key], self.patterns[key], parts[3]].append(parts)
        for members in stacks.values():
            if absent := set(range(len(members))) - {int(parts[2]) for parts in members}:
                return f"{members[0][1]}{min(absent)}{members[0][3]}"
        return None

    def surely_missing(self) -> list[str]:
        if self.is_quantised or self.splits_tensors:
            return []
        if not (missing := self.model.tensors.keys() - self.becomes.values()):
            return []
        tied = self.model.ties.with_twins(self.becomes.values())
        return sorted(self.reported(missing.difference(tied))[0])


def sketch(kind: Any, config: Any, dtype: torch.dtype, stored: dict[str, TensorInfo]) -> Skeleton:
    loading = import_module("transformers.core_model_loading")
    with torch.device("meta"), import_module("transformers.initialization").no_init_weights():
        empty = kind._from_config(copy.deepcopy(config), dtype=dtype)
    empty.tie_weights()
    model = Target(empty)
    steps = import_module("transformers.conversion_mapping").get_model_conversion_mapping(empty)
    renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
    converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
    kept_wide = [pattern.replace("*", ".*") for pattern in empty._get_dtype_plan(dtype)]
    is_quantised = getattr(config, "quantization_config", None) is not None
    splits = any(len(step.target_patterns) > 1 for step in converters)

    skeleton = Skeleton(model, {}, set(), {}, {}, {}, empty.base_model_prefix, is_quantised, splits)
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
        else:
            skeleton.patterns[key] = str(converter)
            ends: list[str] = next(
                (s.target_patterns for s in converters if converter in s.source_patterns), []
            )
            skeleton.fills[key] = [name, *(name.replace(ends[0], end) for end in ends[1:])]
        declared = model.tensors[name].dtype
        if not is_quantised and CASTABLE.keys() >= {info.dtype, declared}:
            is_wide = any(re.search(pattern, name) for pattern in kept_wide)
            skeleton.dtypes[key] = torch.float32 if is_wide else declared
    return skeleton
