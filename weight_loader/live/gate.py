"""Lets requests for the active adapters run together, and a swap run alone, in order of arrival."""

import asyncio
import inspect
import sys
import threading
from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import pairwise
from types import CodeType, FrameType

from ..errors import AdapterError


class ReentryError(AdapterError, RuntimeError):
    """A block asked for something that would have to wait for that same block."""


def _would_wait_forever() -> ReentryError:
    return ReentryError(
        "This code is inside use(), so it cannot change the adapters or the base: the swap would "
        "wait for it forever. Leave use() first; on an event loop, enter it with async with."
    )


def parse_timeout(timeout: object) -> float | None:
    if timeout is None:
        return None
    if isinstance(timeout, bool) or not isinstance(timeout, int | float):
        raise TypeError(f"timeout must be a number of seconds, not {type(timeout).__name__}")
    if not timeout >= 0:
        raise ValueError(f"timeout must be 0 seconds or more, not {timeout}")
    return min(timeout, threading.TIMEOUT_MAX)


def timed_out(timeout: float | None) -> TimeoutError:
    return TimeoutError(
        f"Running requests did not end within {timeout:g} s, so nothing was changed. Try again, "
        "or allow more time."
    )


@dataclass(eq=False)
class _Ticket:
    """One block's place at the gate. Any thread may end the block."""

    wants: Hashable | None  # None: to be alone, whatever the state
    alone: bool = False
    admitted: Future[None] = field(default_factory=Future)
    loop: object = field(default_factory=asyncio._get_running_loop)
    # For a block in a generator. No frame is held, so that dropping the generator ends the block.
    generators: list[int] = field(default_factory=list)  # the ids of its frame and of outer ones
    consumer: tuple[CodeType, int] | None = None  # the code and the line that advanced it
    has_left: bool = False

    def note(self, stack: list[FrameType]) -> None:
        for frame, caller in pairwise(stack):
            # A generator under `contextmanager` lasts as long as its caller's block.
            if (
                frame.f_code.co_flags & inspect.CO_GENERATOR
                and caller.f_code.co_name != "__enter__"
            ):
                self.generators.append(id(frame))
                self.consumer = caller.f_code, caller.f_lineno

    def encloses(self, stack: list[FrameType]) -> bool:
        """Whether the block cannot end before the code that is running now returns."""
        if self.generators and any(id(frame) in self.generators for frame in stack):
            return True
        if self not in _entered_here.get():
            return False
        if self.consumer is None or threading.current_thread() is threading.main_thread():
            return True
        # A loop over the generator is further on in its body. A pool is back at the same line.
        code, line = self.consumer
        return any(frame.f_code is code and frame.f_lineno != line for frame in stack)


_entered_here: ContextVar[tuple[_Ticket, ...]] = ContextVar("tickets", default=())


def _stack() -> list[FrameType]:
    frames = [sys._getframe(2)]  # not a frame that will hold the list, which would make a cycle
    while frames[-1].f_back is not None:
        frames.append(frames[-1].f_back)
    return frames


class Gate:
    """`state` says what the model holds now, or None if that is unknown.

    It may change only while a block is alone inside.
    """

    def __init__(self, state: Callable[[], Hashable | None]) -> None:
        self._state = state
        self._lock = threading.RLock()
        self._waiting: list[_Ticket] = []
        self._inside: list[_Ticket] = []

    @contextmanager
    def shared(
        self, wants: Hashable, switch: Callable[[], None], timeout: float | None = None
    ) -> Iterator[None]:
        """Enters beside others that want the same. If need be, first calls `switch` alone."""
        with self._entered(_Ticket(wants), timeout) as ticket:
            if ticket.alone:
                switch()
                self._share(ticket)
            yield

    @asynccontextmanager
    async def shared_async(
        self, wants: Hashable, switch: Callable[[], None]
    ) -> AsyncIterator[None]:
        """As `shared`, while the event loop runs on."""
        ticket, switching = _Ticket(wants), None
        try:
            self._queue(ticket, blocks=False)
            await asyncio.shield(asyncio.wrap_future(ticket.admitted))
            if ticket.alone:
                # Not the loop's own pool, whose threads may all be waiting here.
                switching = (pool := ThreadPoolExecutor(1)).submit(switch)
                pool.shutdown(wait=False)
                await asyncio.wrap_future(switching)
                self._share(ticket)
            yield
        finally:
            if switching is None:
                self._leave(ticket)
            else:  # a cancelled request's swap still runs to its end
                switching.add_done_callback(lambda _: self._leave(ticket))

    @contextmanager
    def alone(self, timeout: float | None = None) -> Iterator[None]:
        with self._entered(_Ticket(None), timeout):
            yield

    def refuse_if_alone(self) -> None:
        with self._lock:
            if any(ticket.alone for ticket in self._enclosing(_stack(), blocks=True)):
                raise ReentryError("The swapper cannot be used inside updating(). Leave it first.")

    def refuse_if_inside(self) -> None:
        self.refuse_if_alone()
        with self._lock:
            if self._enclosing(_stack(), blocks=True):
                raise _would_wait_forever()

    def after_fork(self) -> None:
        """Only the thread that forked lives on in the child."""
        self._lock, self._waiting = threading.RLock(), []
        self._inside = self._enclosing(_stack(), blocks=False)

    @contextmanager
    def _entered(self, ticket: _Ticket, timeout: float | None) -> Iterator[_Ticket]:
        try:
            self._queue(ticket, blocks=True)
            if not wait([ticket.admitted], timeout).done:
                raise timed_out(timeout)
            yield ticket
        finally:
            self._leave(ticket)

    def _enclosing(self, stack: list[FrameType], blocks: bool) -> list[_Ticket]:
        """The blocks that cannot end while the caller waits. `blocks`: it stops its event loop."""
        loop = asyncio._get_running_loop() if blocks else None
        stopped = [t for t in self._inside + self._waiting if loop and t.loop is loop]
        return stopped + [ticket for ticket in self._inside if ticket.encloses(stack)]

    def _queue(self, ticket: _Ticket, blocks: bool) -> None:
        ticket.note(stack := _stack())
        with self._lock:
            if not self._enclosing(stack, blocks):
                self._waiting.append(ticket)
                self._admit()
            elif self._is_served(ticket) and not any(other.alone for other in self._inside):
                self._inside.append(ticket)
                ticket.admitted.set_result(None)
            else:
                self.refuse_if_alone()
                raise _would_wait_forever()
        _entered_here.set((*(held for held in _entered_here.get() if not held.has_left), ticket))

    def _share(self, ticket: _Ticket) -> None:
        with self._lock:
            ticket.alone = False
            # Those already waiting for it share the swap; later ones queue behind the rest.
            for other in [other for other in self._waiting if other.wants == ticket.wants]:
                self._let_in(other)

    def _leave(self, ticket: _Ticket) -> None:
        with self._lock:
            ticket.has_left = True
            for tickets in (self._waiting, self._inside):
                if ticket in tickets:
                    tickets.remove(ticket)
            self._admit()

    def _is_served(self, ticket: _Ticket) -> bool:
        return ticket.wants is not None and ticket.wants == self._state()

    def _admit(self) -> None:
        while self._waiting and not (self._inside and self._inside[0].alone):
            first = self._waiting[0]
            if not self._is_served(first):
                if self._inside:
                    return
                first.alone = True
            self._let_in(first)

    def _let_in(self, ticket: _Ticket) -> None:
        self._inside.append(ticket)
        self._waiting.remove(ticket)
        ticket.admitted.set_result(None)
