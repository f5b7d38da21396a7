"""A transformers model with no weights, which tells where each stored tensor will go."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any, cast

import torch

from ...catalog import TensorInfo
from ...dtypes import CASTABLE
from ...target import Target
from ...target.transformers import Route, Rules, empty_model


@dataclass(frozen=True)
class Skeleton:
    """The model on the meta device, and what transformers will do with each stored tensor."""

    model: Target
    # By the name in the state dict that we hand over.
    routes: dict[str, Route]
    dtypes: dict[str, torch.dtype]
    prefix: str
    is_quantised: bool
    splits_tensors: bool  # one stored tensor may fill more than the one that it `becomes`

    @cached_property
    def becomes(self) -> dict[str, str]:
        """The model's tensor that each is, or is a part of."""
        return {key: route.name for key, route in self.routes.items()}

    @cached_property
    def as_is(self) -> set[str]:
        """Those that are neither restacked nor transposed on the way."""
        return {key for key, route in self.routes.items() if route.pattern is None}

    def reported(
        self, missing: Iterable[str] = (), unexpected: Iterable[str] = ()
    ) -> tuple[set[str], set[str]]:
        """Those of each that transformers does not pass over."""
        report = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
        cast(Any, self.model.model)._adjust_missing_and_unexpected_keys(report)
        return report.missing_keys, report.unexpected_keys

    def surely_missing(self) -> list[str]:
        if self.is_quantised or self.splits_tensors:
            return []
        if not (missing := self.model.tensors.keys() - self.becomes.values()):
            return []
        tied = self.model.ties.with_twins(self.becomes.values())
        return sorted(self.reported(missing.difference(tied))[0])


def sketch(kind: Any, config: Any, dtype: torch.dtype, stored: dict[str, TensorInfo]) -> Skeleton:
    model = Target(empty := empty_model(kind, config, dtype))
    routes = (rules := Rules(empty)).routes(stored, model.tensors)
    kept_wide = [pattern.replace("*", ".*") for pattern in empty._get_dtype_plan(dtype)]
    is_quantised = getattr(config, "quantization_config", None) is not None
    dtypes = {}
    for key, route in routes.items():
        declared = model.tensors[route.name].dtype
        if not is_quantised and CASTABLE.keys() >= {stored[key].dtype, declared}:
            is_wide = any(re.search(pattern, route.name) for pattern in kept_wide)
            dtypes[key] = torch.float32 if is_wide else declared
    prefix = empty.base_model_prefix
    return Skeleton(model, routes, dtypes, prefix, is_quantised, rules.splits_tensors)
