"""Holds new requests at the server's door, and waits for those inside to finish.

vLLM's own pause waits only for the running requests. One that was preempted, or one sample of
several, would stay in its queue and finish under the next adapter.
"""

import asyncio
from functools import wraps
from typing import Any

_POLL_SECONDS = 0.005


class Admission:
    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._is_open = asyncio.Event()
        self._is_open.set()
        self._entering = 0
        add_request = engine.add_request

        @wraps(add_request)
        async def add_when_open(*args: Any, **kwargs: Any) -> Any:
            await self._is_open.wait()
            self._entering += 1
            try:
                return await add_request(*args, **kwargs)
            finally:
                self._entering -= 1

        engine.add_request = add_when_open

    async def close(self) -> None:
        self._is_open.clear()
        # It sleeps first, since requests that the last opening woke may not have run yet.
        await asyncio.sleep(0)
        while self._entering or self._engine.output_processor.has_unfinished_requests():
            await asyncio.sleep(_POLL_SECONDS)

    async def open(self) -> None:
        self._is_open.set()
