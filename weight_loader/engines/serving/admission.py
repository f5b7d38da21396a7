"""Holds new requests at the server's door, and tells each reply which weights it comes from."""

import asyncio
import json
import re
import time
from collections.abc import Awaitable, Callable, Collection, MutableMapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from http import HTTPStatus
from typing import Any

from fastapi.responses import JSONResponse

from ...errors import format_names, quote
from .folders import adapters_folder, list_adapters
from .protocol import State

HEADER = b"x-weight-loader"

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

# The routes that run the model. Those that pause, abort or cancel must get through a drain.
_INFERENCE = re.compile(
    r"/(v\d/(?!weight_loader/)(?!.*/cancel$).*|inference/.*"
    r"|(vertex_|api/)?generate|api/chat|encode|pooling|score|rerank|classify|invocations)"
)
# A client that has stopped reading must not hold up a change. Its tokens are made already, or
# else the engine's own drain waits for them.
_STALLED_SECONDS = 1.0


@dataclass(eq=False)
class _Request:
    sending_since: float | None = None


class Admission:
    """A request is inside from before it reaches the engine until its reply has ended."""

    def __init__(self) -> None:
        self.state = State(None, {})  # it changes only while the door is closed
        self.failure: str | None = None  # why no request can be served
        self.model_names: Collection[str] = ()  # the engine's own; the first is the base's
        self._is_open = asyncio.Event()
        self._is_open.set()
        self._inside: set[_Request] = set()

    def close(self) -> None:
        self._is_open.clear()

    def open(self) -> None:
        self._is_open.set()

    def is_idle(self) -> bool:
        long_ago = time.monotonic() - _STALLED_SECONDS
        return all(r.sending_since is not None and r.sending_since < long_ago for r in self._inside)

    def middleware(self, app: App) -> App:
        async def admit(scope: Message, receive: Receive, send: Send) -> None:
            path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
            if scope.get("method") in ("POST", "PUT") and _INFERENCE.fullmatch(path):
                await self._serve(app, scope, receive, send)
            else:
                await app(scope, receive, send)

        return admit

    async def _serve(self, app: App, scope: Message, receive: Receive, send: Send) -> None:
        if (body := await _read(receive)) is None:  # first, so that a slow upload waits outside
            return
        fields = _fields(body) if adapters_folder() else {}
        adapter = await self._adapter_named(fields.get("model"))
        while not self._is_open.is_set():
            await self._is_open.wait()
        if self.failure is not None:
            app = refusal(HTTPStatus.SERVICE_UNAVAILABLE, self.failure)
        elif adapter is not None and list(self.state.adapters) != [adapter]:
            app = refusal(
                HTTPStatus.CONFLICT,
                f"The adapter {quote(adapter)} is served only while it alone is active. Active "
                f"now: {format_names(self.state.adapters) or 'none'}.",
            )
        elif adapter is not None:  # the engine knows only the base's name
            body = json.dumps(fields | {"model": next(iter(self.model_names))}).encode()
            headers = [pair for pair in scope["headers"] if pair[0] != b"content-length"]
            scope["headers"] = [*headers, (b"content-length", b"%d" % len(body))]
        unread: list[Message] = [{"type": "http.request", "body": body}]
        request = _Request()

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        async def send_with_header(message: Message) -> None:
            if message["type"] == "http.response.start":
                header = HEADER, json.dumps(asdict(self.state)).encode()
                message["headers"] = [*message.get("headers", ()), header]
            request.sending_since = time.monotonic()
            await send(message)
            request.sending_since = None

        self._inside.add(request)
        try:
            await app(scope, receive_again, send_with_header)
        finally:
            self._inside.remove(request)

    async def _adapter_named(self, model: object) -> str | None:
        folder = adapters_folder()
        if (
            not (folder and self.model_names and isinstance(model, str))
            or model in self.model_names
        ):
            return None
        with suppress(OSError):
            if model in self.state.adapters or model in await asyncio.to_thread(
                list_adapters, folder
            ):
                return model
        return None


async def _read(receive: Receive) -> bytes | None:
    """None if the client has gone."""
    chunks = []
    while (message := await receive())["type"] == "http.request":
        chunks.append(message.get("body", b""))
        if not message.get("more_body"):
            return b"".join(chunks)
    return None


def _fields(body: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):  # the engine says what is wrong with it
        return {}
    return fields if isinstance(fields, dict) else {}


def refusal(status: HTTPStatus, message: str) -> JSONResponse:
    """In the shape of the OpenAI API's errors."""
    kind = status.phrase.replace(" ", "").removesuffix("Error") + "Error"
    error = {"message": message, "type": kind, "param": None, "code": status.value}
    return JSONResponse({"error": error}, status.value)
