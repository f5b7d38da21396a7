"""Swaps and updates for `sglang.Engine`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ...formats import Layer
from ...sources import Source
from ..serving.settings import new_checkpoint, parse_mix

if TYPE_CHECKING:
    from ..serving.control import Control


def activate(engine: Any, adapters: Source | Mapping[Any, float] | None) -> None:
    """Fuses one adapter, or a mapping of adapters to strengths, into an `sglang.Engine`, in place.

    None restores the base. The engine must have been made with load_format="weight_loader".
    """
    mix = parse_mix(adapters)
    engine.loop.run_until_complete(_control(engine).swap(mix, None))


def active(engine: Any) -> dict[str, float]:
    """The strength of each adapter that is fused into an `sglang.Engine`; empty for the base."""
    return dict(_control(engine).state.adapters)


def update(engine: Any, source: Layer) -> None:
    """Replaces the weights of an `sglang.Engine`, on all ranks or on none. Active adapters stay.

    `source` is a path, a hub id, a URL or a dict of tensors.
    """
    with new_checkpoint(source) as new:
        engine.loop.run_until_complete(_control(engine).update(new, None))


def _control(engine: Any) -> "Control":
    from .front import control_of  # this package can be imported without SGLang

    control: Control = engine.loop.run_until_complete(control_of(engine.tokenizer_manager))
    return control
