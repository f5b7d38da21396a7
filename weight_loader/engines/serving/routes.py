"""The routes that swap adapters and replace checkpoints. They lie under /v1, behind the API key."""

import asyncio
import json
import logging
import os
from collections.abc import Awaitable, Callable, Collection, Mapping
from functools import wraps
from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from ...errors import WeightLoaderError, format_names, quote
from ...live.gate import parse_timeout
from ...lora.files import parse_strength
from . import folders
from .admission import Admission, refusal
from .control import REFUSALS, Control, Engine
from .protocol import NewCheckpoint, NotSwappable

ROOT = "/v1/weight_loader"

Handler = Callable[[Request], Awaitable[JSONResponse]]


class _Malformed(WeightLoaderError):
    """The request itself is wrong."""


class _NotFound(WeightLoaderError):
    """A name is not in its folder's listing."""


_STATUSES = (
    (_NotFound, HTTPStatus.NOT_FOUND),
    (NotSwappable, HTTPStatus.CONFLICT),
    ((_Malformed, *REFUSALS), HTTPStatus.BAD_REQUEST),
    (TimeoutError, HTTPStatus.SERVICE_UNAVAILABLE),
    (Exception, HTTPStatus.INTERNAL_SERVER_ERROR),
)


class Endpoints:
    """`attach` adds the routes whose folder is set, and `start` gives them their engine."""

    def __init__(self) -> None:
        self._adapters = folders.adapters_folder() or ""
        self._checkpoints = folders.checkpoints_folder() or ""
        self._admission = Admission()
        self._control: Control | None = None

    @property
    def is_on(self) -> bool:
        return bool(self._adapters or self._checkpoints)

    def attach(self, app: FastAPI) -> None:
        """Call it before the app gets its check of the API key, which must lie further out."""
        routes: list[tuple[str, str, Handler]] = []
        if _is_set(folders.ADAPTERS_VARIABLE, self._adapters):
            routes += [("GET", "adapters", self._list_adapters), ("PUT", "active", self._swap)]
        if _is_set(folders.CHECKPOINTS_VARIABLE, self._checkpoints):
            routes += [("GET", "checkpoints", self._list_checkpoints)]
            routes += [("PUT", "checkpoint", self._update)]
        for method, path, handler in routes:
            app.add_api_route(f"{ROOT}/{path}", _with_statuses(handler), methods=[method])
        if routes:
            app.add_middleware(self._admission.middleware)

    async def start(self, engine: Engine, logger: logging.Logger) -> Control:
        self._control = Control(engine, self._admission, logger)
        await self._control.refresh()
        return self._control

    async def _list_adapters(self, request: Request) -> JSONResponse:
        """Lists the adapters in the folder, and the strength of each active one."""
        self._started()
        names = list(await asyncio.to_thread(folders.list_adapters, self._adapters))
        return JSONResponse({"adapters": names, "active": self._admission.state.adapters})

    async def _swap(self, request: Request) -> JSONResponse:
        """Takes {name: strength}: one adapter, a mix, or {} for the base."""
        strengths, timeout = _parse_strengths(await request.body()), _timeout(request)
        listed = await asyncio.to_thread(folders.list_adapters, self._adapters)
        _check_listed("adapter", strengths, listed)
        mix = [(name, listed[name], value) for name, value in strengths.items() if value]
        await self._started().swap(mix, timeout)
        return JSONResponse({"active": {name: value for name, _, value in mix}})

    async def _list_checkpoints(self, request: Request) -> JSONResponse:
        """Lists the checkpoints in the folder. null is active until the first update."""
        self._started()
        names = list(await asyncio.to_thread(folders.list_checkpoints, self._checkpoints))
        return JSONResponse({"checkpoints": names, "active": self._admission.state.checkpoint})

    async def _update(self, request: Request) -> JSONResponse:
        """Takes {"name": name}, a folder directly inside the folder of checkpoints."""
        name, timeout = _parse_name(await request.body()), _timeout(request)
        listed = await asyncio.to_thread(folders.list_checkpoints, self._checkpoints)
        _check_listed("checkpoint", [name], listed)
        await self._started().update(NewCheckpoint(name, listed[name]), timeout)
        return JSONResponse({"active": name})

    def _started(self) -> Control:
        if self._control is None:
            raise NotSwappable("This server has no engine.")
        return self._control


def _is_set(variable: str, folder: str) -> bool:
    if folder and not os.path.isdir(folder):
        raise WeightLoaderError(f"{variable} is {folder}, which is no folder.")
    return bool(folder)


def _with_statuses(handler: Handler) -> Handler:
    @wraps(handler)
    async def answer(request: Request) -> JSONResponse:
        try:
            return await handler(request)
        except (WeightLoaderError, OSError) as error:
            status = next(status for kinds, status in _STATUSES if isinstance(error, kinds))
            # A file's name need not be valid text.
            return refusal(status, str(error).encode(errors="backslashreplace").decode())

    return answer


def _check_listed(kind: str, names: Collection[str], listed: Mapping[str, str]) -> None:
    if unknown := [name for name in names if name not in listed]:
        known = format_names(listed) or "none"
        raise _NotFound(f"There is no {kind} named {quote(unknown[0])}. The folder has {known}.")


def _timeout(request: Request) -> float | None:
    given = request.query_params.get("timeout")
    try:
        return None if given is None else parse_timeout(float(given))
    except ValueError:
        raise _Malformed(f"timeout must be 0 seconds or more, not {quote(given)}.") from None


def _parse_strengths(body: bytes) -> dict[str, float]:
    try:
        given = json.loads(body)
        if not isinstance(given, dict):
            raise TypeError(f"this is a {type(given).__name__}")
        if flag := next((name for name, value in given.items() if isinstance(value, bool)), None):
            raise TypeError(f"the strength of {quote(flag)} must be a number, not bool")
        return {name: parse_strength(name, value) for name, value in given.items()}
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise _Malformed(f"Send a JSON {{name: strength}}: {error}.") from None


def _parse_name(body: bytes) -> str:
    try:
        match json.loads(body):
            case {"name": str(name), **others} if not others:
                return name
    except (ValueError, RecursionError) as error:
        raise _Malformed(f'Send a JSON {{"name": name}}: {error}.') from None
    raise _Malformed('Send a JSON {"name": name}, with a string and no other key.')
