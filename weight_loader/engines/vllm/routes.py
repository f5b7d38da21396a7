"""The `vllm.endpoint_plugins` entry point: the shared routes, and vLLM's engine as they need it."""

import asyncio
import logging
from collections.abc import Collection
from functools import wraps
from typing import Any

from fastapi import FastAPI

from ...errors import WeightLoaderError
from ..serving import routes
from ..serving.control import Control
from ..serving.protocol import Answer, NotSwappable
from ..serving.settings import METHOD, NAME

_OWN_WRITES = ("reload_weights", "start_weight_update")  # of vLLM's workers


class Routes:
    name = NAME
    required_tasks = None

    def __init__(self) -> None:
        self._routes = routes.Endpoints()

    def attach_router(self, app: FastAPI) -> None:
        self._routes.attach(app)

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        if self._routes.is_on and engine_client is not None:
            engine = _VllmEngine(engine_client, state.openai_serving_models, args)
            control = await self._routes.start(engine, logging.getLogger(f"vllm.{NAME}"))
            _follow_own_writes(engine_client, control)


class _VllmEngine:
    """vLLM's own pause waits only for the running requests. One that was preempted, or one sample
    of several, would stay in its queue and finish under the next weights. So this waits for all.
    """

    def __init__(self, client: Any, models: Any, args: Any) -> None:
        self._client = client
        bases = [path.name for path in models.base_model_paths]
        self.model_names: Collection[str] = [*bases, *models.lora_requests]
        self._is_only_server = (getattr(args, "api_server_count", None) or 1) == 1
        self._is_open = asyncio.Event()
        self._is_open.set()
        self._failure: str | None = None
        self._entering = 0
        add_request = client.add_request

        @wraps(add_request)
        async def add_when_open(*args: Any, **kwargs: Any) -> Any:
            while not self._is_open.is_set():
                await self._is_open.wait()
            if self._failure is not None:
                raise WeightLoaderError(self._failure)
            self._entering += 1
            try:
                return await add_request(*args, **kwargs)
            finally:
                self._entering -= 1

        client.add_request = add_when_open

    async def call(self, *arguments: object) -> list[Answer]:
        return list(await self._client.collective_rpc(METHOD, args=arguments))

    async def check(self, may_be_paused: bool) -> None:
        if not self._is_only_server:
            raise NotSwappable("Swaps and updates need one API server: --api-server-count 1.")
        if not may_be_paused and await self._client.is_paused():
            raise NotSwappable("The engine is paused or asleep. Resume it, then try again.")

    def close(self) -> None:
        self._is_open.clear()

    def is_idle(self) -> bool:
        return not (self._entering or self._client.output_processor.has_unfinished_requests())

    def open(self, failure: str | None) -> None:
        self._failure = failure
        self._is_open.set()

    async def pause(self) -> None:
        await self._client.pause_generation(mode="wait", clear_cache=True)

    async def resume(self) -> None:
        await self._client.resume_generation()


def _follow_own_writes(client: Any, control: Control) -> None:
    """So that no reply comes from two checkpoints, or names the wrong one, when vLLM loads one."""
    call = client.collective_rpc

    @wraps(call)
    async def call_and_follow(method: object, *args: Any, **kwargs: Any) -> Any:
        if method not in _OWN_WRITES:
            return await call(method, *args, **kwargs)
        # A caller that has paused, or that sends weights over many calls, sees to its requests.
        is_callers = method != "reload_weights" or await client.is_paused()

        async def write() -> Any:
            try:
                answers = await call(method, *args, **kwargs)
            except Exception as error:  # the ranks must be asked what it has left
                return error
            if not is_callers:
                await client.reset_prefix_cache(reset_connector=True)
            return answers

        if isinstance(outcome := await control.follow(write, is_callers), Exception):
            raise outcome
        return outcome

    client.collective_rpc = call_and_follow
