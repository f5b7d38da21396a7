"""SGLang's tokenizer manager, where requests come in, as the shared routes and drain need it."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any

from fastapi import FastAPI
from sglang.srt.managers.io_struct import RpcReqInput
from sglang.srt.runtime_context import get_parallel, get_serving
from sglang.srt.utils.auth import AUTH_LEVELS, AuthLevel

from ...errors import WeightLoaderError
from ..serving.admission import Admission
from ..serving.control import Control
from ..serving.protocol import Answer, NotSwappable, results
from ..serving.routes import ROOT, Endpoints
from ..serving.settings import METHOD, NAME
from .hooks import around

_CONTROL = "_weight_loader_control"  # of the manager
_OWN_WRITES = ("update_weights_from_disk", "update_weights_from_ipc", "begin_weight_update")
# A scheduler works on for a step or two after a request's last token, or its abort.
_FLUSH_SECONDS = 60.0
_POLL_SECONDS = 0.005

_logger = logging.getLogger(f"sglang.{NAME}")


def add_routes(app: FastAPI, manager: Any) -> None:
    if app.middleware_stack is not None or get_serving().tokenizer_worker_num > 1:
        return  # the loader refuses several workers, and a running app has its routes
    routes = Endpoints()
    routes.attach(app)
    app.user_middleware.append(app.user_middleware.pop(0))  # inside SGLang's check of the key
    if get_serving().admin_api_key and not get_serving().api_key:  # or no key would be asked for
        paths = [getattr(route, "path", "") for route in app.routes]
        AUTH_LEVELS.update({p: AuthLevel.ADMIN_OPTIONAL for p in paths if p.startswith(ROOT)})

    @asynccontextmanager
    async def lifespan(original: Callable[..., Any], app: FastAPI) -> AsyncIterator[Any]:
        engine = _Engine(manager)
        engine.follow(await routes.start(engine, _logger))
        async with original(app) as state:
            yield state

    around(app.router, "lifespan_context", lifespan)


async def control_of(manager: Any) -> Control:
    """That of the routes, if there are any."""
    if not hasattr(manager, _CONTROL):
        engine = _Engine(manager)
        engine.follow(Control(engine, Admission(), _logger))
    control: Control = getattr(manager, _CONTROL)
    await control.refresh()
    return control


class _Engine:
    """SGLang's own lock would wait without bound for a client that has stopped reading."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._names = [manager.served_model_name]
        self.model_names: Collection[str] = self._names
        self._is_open = asyncio.Event()
        self._is_open.set()
        self._failure: str | None = None

    def follow(self, control: Control) -> None:
        setattr(self._manager, _CONTROL, control)
        around(self._manager, "generate_request", self._generate)
        for method in _OWN_WRITES:
            around(self._manager, method, partial(self._own_write, control))

    async def _generate(self, generate: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        while not self._is_open.is_set():
            await self._is_open.wait()
        if self._failure is not None:
            raise WeightLoaderError(self._failure)
        async with aclosing(generate(*args, **kwargs)) as replies:
            async for reply in replies:
                yield reply

    async def _own_write(self, control: Control, write: Any, obj: Any, request: Any = None) -> Any:
        """So that replies name the right checkpoint after SGLang itself has loaded another."""
        manager = self._manager
        if getattr(obj, "abort_all_requests", False):
            manager.abort_request(abort_all=True)

        async def write_when_idle() -> Any:
            # SGLang flushes after it has written, and gives up if a scheduler has a step left.
            if getattr(obj, "flush_cache", False) and not manager.is_pause:
                await self._wait_for_schedulers()
            return await write(obj, request)

        outcome = await control.follow(write_when_idle, is_paused=manager.is_pause)
        if manager.served_model_name not in self._names:
            self._names.insert(0, manager.served_model_name)
        return outcome

    async def _wait_for_schedulers(self) -> None:
        """Without a flush where they can be asked, so that a refused write leaves the cache."""
        if get_parallel().pp_size > 1:
            await self._manager.flush_cache(timeout_s=_FLUSH_SECONDS)
        deadline = time.monotonic() + _FLUSH_SECONDS
        while not all(results(await self.call("is_idle"))) and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)

    async def call(self, *arguments: object) -> list[Answer]:
        self._manager.auto_create_handle_loop()
        request = RpcReqInput(method=METHOD, parameters={"arguments": json.dumps(arguments)})
        if get_parallel().pp_size > 1:  # where SGLang can answer only while nothing is generated
            return [_unhooked(arguments[0], "Swaps and updates need one stage: --pp-size 1.")]
        replies = await self._manager.rpc_communicator(request)  # one from each replica
        if not all(reply.success for reply in replies):
            return [_unhooked(arguments[0], f"The model must be loaded with --load-format {NAME}.")]
        return [answer for reply in replies for answer in json.loads(reply.message)]

    async def check(self, may_be_paused: bool) -> None:
        if get_serving().tokenizer_worker_num > 1:
            raise NotSwappable("Swaps and updates need --tokenizer-worker-num 1.")
        if self._manager.is_pause:
            raise NotSwappable("Generation is paused. Continue it, then try again.")

    def close(self) -> None:
        self._is_open.clear()

    def is_idle(self) -> bool:
        return not self._manager.rid_to_state

    def open(self, failure: str | None) -> None:
        self._failure = failure
        self._is_open.set()

    async def pause(self) -> None:
        if not (reply := await self._manager.flush_cache(timeout_s=_FLUSH_SECONDS)).success:
            raise WeightLoaderError(
                f"SGLang could not clear its radix cache. {reply.message} Nothing was changed."
            )

    async def resume(self) -> None:
        """The schedulers never stopped: they had nothing to do."""


def _unhooked(step: object, why: str) -> Answer:
    """In place of the schedulers' answers, where they cannot be asked."""
    known: dict[object, object] = {"state": (None, {}), "is_mixed": False, "is_idle": True}
    if step in known:
        return {"result": known[step]}
    return {"error": NotSwappable.__name__, "message": why}
