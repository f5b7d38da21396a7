"""The `vllm.endpoint_plugins` entry point: two routes under /v1, where the API key guards them."""

import asyncio
import json
import logging
import os
import time
from collections.abc import Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from ...errors import AdapterError, MismatchError, WeightLoaderError, format_names, quote
from ...lora.files import parse_strength
from . import protocol
from .admission import Admission
from .folder import list_adapters
from .protocol import Diverged, NotSwappable
from .settings import ADAPTERS_VARIABLE, NAME, Mix, adapters_folder

_logger = logging.getLogger(f"vllm.{NAME}")


class Routes:
    name = NAME
    required_tasks = None

    def __init__(self) -> None:
        self._folder = adapters_folder() or ""
        self._engine: Any = None
        # One thread: swaps take turns, and one that has begun outlives its client.
        self._turns = ThreadPoolExecutor(1, f"{NAME}-swap")
        self._has_diverged = False

    def attach_router(self, app: FastAPI) -> None:
        if not self._folder:
            return
        if not os.path.isdir(self._folder):
            raise WeightLoaderError(f"{ADAPTERS_VARIABLE} is {self._folder}, which is no folder.")
        app.add_api_route(f"/v1/{NAME}/adapters", self.adapters, methods=["GET"])
        app.add_api_route(f"/v1/{NAME}/active", self.set_active, methods=["PUT"])

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        if self._folder and engine_client is not None:
            self._engine, self._loop = engine_client, asyncio.get_running_loop()
            self._admission = Admission(engine_client)
            self._is_only_server = (getattr(args, "api_server_count", None) or 1) == 1

    async def adapters(self) -> JSONResponse:
        """Lists the adapters in the folder, and the strength of each active one."""
        try:
            names = list(await asyncio.to_thread(list_adapters, self._folder))
            active = await asyncio.to_thread(protocol.active, self._call)
        except (WeightLoaderError, OSError) as error:
            return _failure(error)
        return JSONResponse({"adapters": names, "active": active})

    async def set_active(self, request: Request) -> JSONResponse:
        """Takes {name: strength}: one adapter, a mix, or {} for the base."""
        try:
            strengths = _parse_body(await request.body())
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            return _refusal(HTTPStatus.BAD_REQUEST, f"Send a JSON {{name: strength}}: {error}.")
        try:
            listed = await asyncio.to_thread(list_adapters, self._folder)
            if unknown := [name for name in strengths if name not in listed]:
                known = format_names(listed) or "none"
                cause = f"There is no adapter named {quote(unknown[0])}. The folder has {known}."
                return _refusal(HTTPStatus.NOT_FOUND, cause)
            mix = [(name, listed[name], value) for name, value in strengths.items() if value]
            await asyncio.wrap_future(self._turns.submit(self._swap, mix))
        except (WeightLoaderError, OSError) as error:
            return _failure(error)
        return JSONResponse({"active": {name: value for name, _, value in mix}})

    def _swap(self, mix: Mix) -> None:
        if self._engine is None or not self._is_only_server:
            raise NotSwappable("Swaps need one API server with an engine: --api-server-count 1.")
        if not self._has_diverged and self._wait(self._engine.is_paused()):
            raise NotSwappable("The engine is paused or asleep. Resume it, then swap.")
        protocol.swap(self._call, self._paused, mix)
        _logger.info("Active adapters: %s", {name: value for name, _, value in mix} or "none")

    @contextmanager
    def _paused(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            self._wait(self._admission.close())
            self._wait(self._engine.pause_generation(mode="wait", clear_cache=True))
            yield
            self._has_diverged = False
        except Diverged:
            self._has_diverged = True
            _logger.exception("Requests are held until a swap succeeds.")
            raise
        finally:
            if not self._has_diverged:
                try:
                    self._wait(self._engine.resume_generation())
                finally:
                    self._wait(self._admission.open())
                _logger.info("A swap held requests for %.3f s", time.perf_counter() - started)

    def _call(self, *arguments: object) -> list[protocol.Answer]:
        if self._engine is None:
            raise NotSwappable("This server has no engine.")
        return list(self._wait(self._engine.collective_rpc(protocol.METHOD, args=arguments)))

    def _wait(self, work: Coroutine[Any, Any, Any]) -> Any:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        # A server that shuts down in mid-swap never finishes it, and would wait for this thread.
        while not wait([future], 1).done:
            if not self._loop.is_running():
                raise WeightLoaderError("The server is shutting down.")
        return future.result()


def _parse_body(body: bytes) -> dict[str, float]:
    given = json.loads(body)
    if not isinstance(given, dict):
        raise TypeError(f"this is a {type(given).__name__}")
    if flag := next((name for name, value in given.items() if isinstance(value, bool)), None):
        raise TypeError(f"the strength of {quote(flag)} must be a number, not bool")
    return {name: parse_strength(name, value) for name, value in given.items()}


def _failure(error: Exception) -> JSONResponse:
    if isinstance(error, NotSwappable):
        return _refusal(HTTPStatus.CONFLICT, str(error))
    if isinstance(error, AdapterError | MismatchError):
        return _refusal(HTTPStatus.BAD_REQUEST, str(error))
    return _refusal(HTTPStatus.INTERNAL_SERVER_ERROR, str(error))


def _refusal(status: HTTPStatus, message: str) -> JSONResponse:
    """In the shape of vLLM's own errors."""
    kind = status.phrase.replace(" ", "").removesuffix("Error") + "Error"
    error = {"message": message, "type": kind, "param": None, "code": status.value}
    return JSONResponse({"error": error}, status.value)
