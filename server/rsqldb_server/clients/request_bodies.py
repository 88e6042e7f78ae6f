"""Receives a request's body: within its size limit, unpacked, and only once there is memory for it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from tempfile import SpooledTemporaryFile
from typing import IO

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.types import Receive

from rsqldb_engine.core.memory import BUDGET
from rsqldb_server.config import ServerSettings
from rsqldb_server.errors import HttpError, RetriableHttpError

_SMALL_BYTES = 256 << 10
"""A larger body waits in a temporary file while it arrives, and then for its turn."""
_BUDGET_SHARE = 16
"""Large bodies together get this fraction of the memory limit, as handling one takes several times its size."""
_CODECS = {"gzip": "gzip", "x-gzip": "gzip", "deflate": "gzip", "zstd": "zstd", "br": "brotli"}
"""Arrow's codec for each content coding. Its gzip also reads zlib's format, which HTTP calls deflate."""


class RequestBodies:
    """The bodies that one listener is handling."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._held_bytes = 0
        self._released = asyncio.Event()

    @asynccontextmanager
    async def received(self, headers: Headers, receive: Receive) -> AsyncIterator[bytes]:
        """The body counts against the budget until the context ends."""
        coding = _coding_of(headers)
        self._check_size(int(headers.get("content-length", 0)))
        with ExitStack() as held:
            with ExitStack() as files:
                try:
                    file: IO[bytes] = files.enter_context(SpooledTemporaryFile(_SMALL_BYTES))
                    await self._receive(receive, file)
                    if coding:
                        packed, file = file, files.enter_context(SpooledTemporaryFile(_SMALL_BYTES))
                        await run_in_threadpool(self._unpack, packed, coding, file)
                    size_bytes = file.tell()
                    file.seek(0)
                except OSError as error:
                    raise RetriableHttpError(f"the body cannot be kept in a temporary file: {error}") from None
                if size_bytes > _SMALL_BYTES:
                    await self._acquire(size_bytes)
                    held.callback(self._release, size_bytes)
                body = file.read()
            yield body

    async def _receive(self, receive: Receive, file: IO[bytes]) -> None:
        more = True
        while more:
            try:
                async with asyncio.timeout(self._settings.stall_timeout_s):
                    message = await receive()
            except TimeoutError:
                raise HttpError(408, "the rest of the body did not come") from None
            if message["type"] == "http.disconnect":
                raise HttpError(400, "the body broke off")
            self._check_size(file.tell() + len(message["body"]))
            file.write(message["body"])
            more = message.get("more_body", False)

    def _unpack(self, packed: IO[bytes], coding: str, file: IO[bytes]) -> None:
        import pyarrow as pa

        packed.seek(0)
        with pa.CompressedInputStream(pa.PythonFile(packed, mode="r"), _CODECS[coding]) as stream:
            while True:
                try:
                    piece = stream.read(_SMALL_BYTES)
                except (pa.ArrowException, OSError) as error:
                    raise HttpError(400, f"the body is not {coding}, as Content-Encoding says: {error}") from None
                if not piece:
                    return
                self._check_size(file.tell() + len(piece), " once it is unpacked")
                file.write(piece)

    def _check_size(self, size_bytes: int, when: str = "") -> None:
        if size_bytes > (limit_bytes := self._settings.max_body_bytes):
            raise HttpError(
                413, f"a body may have at most {limit_bytes:,} bytes{when} (max_body_bytes); send it in parts"
            )

    async def _acquire(self, size_bytes: int) -> None:
        while self._held_bytes >= BUDGET.limit_bytes // _BUDGET_SHARE:  # Whatever its size, so that none starves.
            self._released.clear()
            await self._released.wait()
        self._held_bytes += size_bytes

    def _release(self, size_bytes: int) -> None:
        self._held_bytes -= size_bytes
        self._released.set()


def _coding_of(headers: Headers) -> str | None:
    coding = ", ".join(headers.getlist("content-encoding")).strip().lower()
    if coding in ("", "identity"):
        return None
    if coding not in _CODECS:
        raise HttpError(415, f"Content-Encoding may be gzip, deflate, zstd or br, not {coding[:100]!r}")
    return coding
