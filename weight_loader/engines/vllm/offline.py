"""Swaps for `vllm.LLM`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from ...errors import WeightLoaderError
from ...sources import Source
from . import protocol
from .settings import parse_mix


def activate(llm: Any, adapters: Source | Mapping[Any, float] | None) -> None:
    """Fuses one adapter, or a mapping of adapters to strengths, into a `vllm.LLM`, in place.

    None restores the base. The LLM must have been made with load_format="weight_loader".
    """
    mix, engine = parse_mix(adapters), llm.llm_engine
    if engine.has_unfinished_requests():
        raise WeightLoaderError("The LLM has unfinished requests. Let them finish, then swap.")
    if engine.is_sleeping():
        raise WeightLoaderError("The LLM is asleep. Call wake_up(), then swap.")

    @contextmanager
    def emptied() -> Iterator[None]:
        if not engine.reset_prefix_cache(reset_connector=True):
            raise WeightLoaderError("vLLM could not clear its prefix cache. Nothing was swapped.")
        engine.reset_encoder_cache()
        yield

    protocol.swap(partial(_call, llm), emptied, mix)


def active(llm: Any) -> dict[str, float]:
    """The strength of each adapter that is fused into a `vllm.LLM`; empty for the base."""
    return protocol.active(partial(_call, llm))


def _call(llm: Any, *arguments: object) -> list[protocol.Answer]:
    return list(llm.collective_rpc(protocol.METHOD, args=arguments))
