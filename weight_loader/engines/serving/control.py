"""Takes a server through swaps and updates, one at a time: stage, drain, write, go on."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol, TypeVar, cast

from ...errors import AdapterError, CheckpointError, MismatchError, WeightLoaderError
from ...live.gate import timed_out
from . import metrics, protocol
from .admission import Admission
from .protocol import MIXED, Answer, Diverged, Mix, NewCheckpoint, NotSwappable, State

REFUSALS = (AdapterError, CheckpointError, MismatchError)  # the fault lies in what was offered
_POLL_SECONDS = 0.005

T = TypeVar("T")


class Engine(Protocol):
    """What a server's engine offers. All of it is called on the server's event loop."""

    model_names: Collection[str]  # those that a request may give; the first is the base's

    async def call(self, *arguments: object) -> list[Answer]:
        """Takes one step of the protocol on every rank."""

    async def check(self, may_be_paused: bool) -> None:
        """Raises NotSwappable if the weights cannot change now."""

    def close(self) -> None:
        """Holds the requests that reach it by other ways than the routes of inference."""

    def is_idle(self) -> bool: ...

    def open(self, failure: str | None) -> None:
        """Lets those requests in again, or fails them with this cause."""

    async def pause(self) -> None:
        """Also clears every cache of what the weights computed."""

    async def resume(self) -> None: ...


class Control:
    def __init__(self, engine: Engine, admission: Admission, logger: logging.Logger) -> None:
        self._engine, self._admission, self._logger = engine, admission, logger
        self._loop = asyncio.get_running_loop()
        # One thread: changes take turns, and one that has begun outlives its client.
        self._turns = ThreadPoolExecutor(1, "weight_loader-change")
        self._has_diverged = False
        admission.model_names = engine.model_names
        metrics.start()

    @property
    def state(self) -> State:
        return self._admission.state

    async def refresh(self) -> None:
        """Asks the ranks what they hold."""
        state = protocol.state_in(await self._engine.call("state"))
        metrics.show(self._admission.state, state)
        self._admission.state = state

    async def swap(self, mix: Mix, timeout: float | None) -> None:
        steps = partial(protocol.swap, mix=mix)
        await asyncio.wrap_future(self._turns.submit(self._change, "swap", steps, timeout))

    async def update(self, new: NewCheckpoint, timeout: float | None) -> None:
        steps = partial(protocol.update, new=new)
        await asyncio.wrap_future(self._turns.submit(self._change, "update", steps, timeout))

    async def follow(self, write: Callable[[], Awaitable[T]], is_paused: bool) -> T:
        """Runs a write that the engine makes itself, so that later replies name its result."""

        async def write_and_look() -> T:
            outcome = await write()
            await self.refresh()
            is_mixed = any(protocol.results(await self._engine.call("is_mixed")))
            if is_mixed != bool(self._admission.failure):
                self._has_diverged, self._admission.failure = is_mixed, MIXED if is_mixed else None
                await self._go_on(is_paused=False)
            return outcome

        async def between_requests() -> T:
            try:
                await self._drain(None)
                return await write_and_look()
            finally:
                await self._go_on(is_paused=False)

        if is_paused:  # requests cannot end now, nor can a change that waits for them
            return await write_and_look()
        turn = self._turns.submit(lambda: self._wait(between_requests()))
        return cast(T, await asyncio.wrap_future(turn))

    def _change(self, kind: str, steps: Callable[..., int], timeout: float | None) -> None:
        try:
            if kind == "swap" and self._admission.failure:
                raise NotSwappable(self._admission.failure)
            if kind == "update" and self._has_diverged and not self._admission.failure:
                raise NotSwappable("A swap has left the ranks with different adapters. Swap first.")
            self._wait(self._engine.check(may_be_paused=self._has_diverged))
            read = steps(self._call, partial(self._paused, kind, timeout, time.perf_counter()))
        except Exception as error:
            metrics.CHANGES.labels(kind, _outcome(error)).inc()
            raise
        metrics.CHANGES.labels(kind, "succeeded").inc()
        metrics.READ.labels(kind).inc(read)
        state = self._admission.state
        self._logger.info(
            "Active adapters: %s, on %r", state.adapters or "none", state.checkpoint or "the start"
        )

    @contextmanager
    def _paused(self, kind: str, timeout: float | None, began: float) -> Iterator[None]:
        metrics.STAGED.labels(kind).observe((started := time.perf_counter()) - began)
        is_paused = False
        try:
            self._wait(self._drain(timeout))
            is_paused = True
            self._wait(self._engine.pause())
            yield
            self._wait(self.refresh())
            self._has_diverged, self._admission.failure = False, None
        except Diverged as error:
            self._has_diverged = True
            if kind == "update":
                self._admission.failure = str(error)
            self._logger.exception("No request is served until another %s succeeds.", kind)
            raise
        finally:
            self._wait(self._go_on(is_paused))
            metrics.PAUSED.labels(kind).observe(seconds := time.perf_counter() - started)
            self._logger.info("The %s held requests for %.3f s", kind, seconds)

    async def _drain(self, timeout: float | None) -> None:
        started = time.monotonic()
        # In this order, since a request that is inside the first may have yet to enter the second.
        for door in (self._admission, self._engine):
            door.close()
            await asyncio.sleep(0)
            while not door.is_idle():
                if timeout is not None and time.monotonic() - started >= timeout:
                    raise timed_out(timeout)
                await asyncio.sleep(_POLL_SECONDS)

    async def _go_on(self, is_paused: bool) -> None:
        failure = self._admission.failure
        try:
            if is_paused and not self._has_diverged:
                await self._engine.resume()
        finally:
            if failure or not self._has_diverged:  # after a swap that diverged, requests wait
                self._engine.open(failure)
                self._admission.open()

    def _call(self, *arguments: object) -> list[Answer]:
        return list(self._wait(self._engine.call(*arguments)))

    def _wait(self, work: Coroutine[Any, Any, Any]) -> Any:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        # A server that shuts down in mid-change never finishes it, and would wait for this thread.
        while not wait([future], 1).done:
            if not self._loop.is_running():
                raise WeightLoaderError("The server is shutting down.")
        return future.result()


def _outcome(error: Exception) -> str:
    if isinstance(error, Diverged):
        return "diverged"
    if isinstance(error, TimeoutError):
        return "timed_out"
    return "refused" if isinstance(error, REFUSALS) else "failed"
