"""Streaming HTTP replies, which go on for as long as their client stays and reads."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rsqldb_server.errors import log
from rsqldb_storage.errors import Error

HEARTBEAT_S = 15.0
_PIECE_BYTES = 256 << 10


async def until_gone(receive: Receive) -> None:
    """Returns once the client has left."""
    while (await receive())["type"] != "http.disconnect":
        pass


class ThreadSafeEvent:
    """An event that any thread can set, and one asyncio task waits for."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._rung = asyncio.Event()

    def ring(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._rung.set)

    async def wait(self, timeout_s: float) -> bool:
        try:
            async with asyncio.timeout(timeout_s):
                await self._rung.wait()
        except TimeoutError:
            return False
        self._rung.clear()
        return True


class StreamingReply(Response):
    """A reply that is sent in chunks. An error breaks the connection, so that no client takes a part for the whole."""

    def __init__(
        self,
        chunks: AsyncGenerator[bytes, None],
        media_type: str,
        stall_timeout_s: float,
        on_end: Callable[[], None] = lambda: None,
        status: int = 200,
    ) -> None:
        self.status_code, self.media_type, self.background = status, media_type, None
        self.init_headers({"x-accel-buffering": "no"})  # Or nginx would hold rows back.
        self._chunks = chunks
        self._stall_timeout_s = stall_timeout_s
        self._on_end = on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending, gone = asyncio.create_task(self._send_all(send)), asyncio.create_task(until_gone(receive))
        try:
            await asyncio.wait([sending, gone], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        except TimeoutError:
            log.warning("a client read nothing for %g s, so its reply was cut off", self._stall_timeout_s)
        except Error as error:
            log.warning("a reply was cut off: %s", error)
        finally:
            sending.cancel()
            gone.cancel()
            self._on_end()

    async def _send_all(self, send: Send) -> None:
        async with aclosing(self._chunks):
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            async for chunk in self._chunks:
                for start in range(0, len(chunk), _PIECE_BYTES):
                    piece = chunk[start : start + _PIECE_BYTES]
                    async with asyncio.timeout(self._stall_timeout_s):
                        await send({"type": "http.response.body", "body": piece, "more_body": True})
            await send({"type": "http.response.body", "body": b""})
