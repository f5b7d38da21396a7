"""Lets requests for the active adapters run together, and a swap run alone, in order of arrival."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..errors import AdapterError


class ReentryError(AdapterError, RuntimeError):
    """A thread asked for something that would have to wait for that same thread."""


@dataclass(eq=False)
class _Ticket:
    wants: Hashable | None  # None: to be alone, whatever the state
    thread: int = field(default_factory=threading.get_ident)
    alone: bool = False


class Gate:
    """`state` says what the model holds now, or None if that is unknown.

    It may change only while a thread is alone inside.
    """

    def __init__(self, state: Callable[[], Hashable | None]) -> None:
        self._state = state
        self._changed = threading.Condition()
        self._waiting: list[_Ticket] = []
        self._inside: list[_Ticket] = []

    @contextmanager
    def shared(self, wants: Hashable, switch: Callable[[], None]) -> Iterator[None]:
        """Enters beside others that want the same. If need be, first calls `switch` alone."""
        with self._entered(_Ticket(wants)) as ticket:
            if ticket.alone:
                switch()
                with self._changed:
                    ticket.alone = False
                    # Those already waiting for it share the swap; later ones queue behind the rest.
                    for other in [other for other in self._waiting if other.wants == wants]:
                        self._let_in(other)
            yield

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._entered(_Ticket(None)):
            yield

    def refuse_if_alone(self) -> None:
        with self._changed:
            if any(t.alone and t.thread == threading.get_ident() for t in self._inside):
                raise ReentryError("The swapper cannot be used inside updating(). Leave it first.")

    @contextmanager
    def _entered(self, ticket: _Ticket) -> Iterator[_Ticket]:
        try:
            with self._changed:
                self._enter(ticket)
            yield ticket
        finally:
            with self._changed:
                for tickets in (self._waiting, self._inside):
                    if ticket in tickets:
                        tickets.remove(ticket)
                self._admit()

    def _enter(self, ticket: _Ticket) -> None:
        if any(other.thread == ticket.thread for other in self._inside):
            self.refuse_if_alone()
            if not self._is_served(ticket):
                raise ReentryError(
                    "This thread is inside use(), so it cannot change the adapters or the base: "
                    "the swap would wait for it forever. Leave use() first."
                )
            self._inside.append(ticket)
            return
        self._waiting.append(ticket)
        self._admit()
        self._changed.wait_for(lambda: ticket in self._inside)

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
        self._changed.notify_all()
