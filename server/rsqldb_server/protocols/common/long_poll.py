"""Long polling: waits on the event loop for topics to change, whoever writes them."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import Self

from rsqldb_storage.protocol import DatabaseStore


class LongPoll:
    """A wait for new messages.

    Open it, read, `wait` if there was nothing, and read again: no change is missed. The topics need not exist.
    """

    def __init__(self, store: DatabaseStore, topics: Iterable[str]) -> None:
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._is_signalled = False
        self._watch = store.watch(topics, self.wake)

    async def wait(self, timeout_s: float | None = None) -> bool:
        """Sleep unless, or until, there has been a change since the last wait. False on time-out."""
        try:
            async with asyncio.timeout(timeout_s):
                await self._changed.wait()
        except TimeoutError:
            return False
        self._changed.clear()
        self._is_signalled = False
        return True

    def wake(self) -> None:
        """Ends the wait. Any thread may call it."""
        if not self._is_signalled:
            self._is_signalled = True
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._changed.set)

    def close(self) -> None:
        self._watch.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
