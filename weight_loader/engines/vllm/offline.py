"""Swaps and updates for `vllm.LLM`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

from ...errors import WeightLoaderError
from ...formats import Layer
from ...sources import Source
from ..serving import protocol
from ..serving.protocol import Diverged
from ..serving.settings import METHOD, new_checkpoint, parse_mix


def activate(llm: Any, adapters: Source | Mapping[Any, float] | None) -> None:
    """Fuses one adapter, or a mapping of adapters to strengths, into a `vllm.LLM`, in place.

    None restores the base. The LLM must have been made with load_format="weight_loader".
    """
    mix, engine = parse_mix(adapters), _idle(llm)
    if isinstance(engine.add_request, _Failing):
        engine.add_request()
    protocol.swap(partial(_call, llm), partial(_emptied, engine), mix)


def active(llm: Any) -> dict[str, float]:
    """The strength of each adapter that is fused into a `vllm.LLM`; empty for the base."""
    return dict(protocol.state_in(_call(llm, "state")).adapters)


def update(llm: Any, source: Layer) -> None:
    """Replaces the weights of a `vllm.LLM`, on all ranks or on none. Active adapters stay.

    `source` is a path, a hub id, a URL or a dict of tensors.
    """
    engine = _idle(llm)
    try:
        with new_checkpoint(source) as new:
            protocol.update(partial(_call, llm), partial(_emptied, engine), new)
    except Diverged as error:
        engine.add_request = _Failing(str(error))
        raise
    if isinstance(engine.add_request, _Failing):
        del engine.add_request


class _Failing:
    """Stands in for the engine's `add_request` while its weights are a mixture."""

    def __init__(self, cause: str) -> None:
        self._cause = cause

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise Diverged(self._cause)


def _idle(llm: Any) -> Any:
    engine = llm.llm_engine
    if engine.has_unfinished_requests():
        raise WeightLoaderError("The LLM has unfinished requests. Let them finish first.")
    if engine.is_sleeping():
        raise WeightLoaderError("The LLM is asleep. Call wake_up() first.")
    return engine


@contextmanager
def _emptied(engine: Any) -> Iterator[None]:
    if not engine.reset_prefix_cache(reset_connector=True):
        raise WeightLoaderError("vLLM could not clear its prefix cache. Nothing was changed.")
    engine.reset_encoder_cache()
    yield


def _call(llm: Any, *arguments: object) -> list[protocol.Answer]:
    return list(llm.collective_rpc(METHOD, args=arguments))
