"""HTTP connections that time out while their headers arrive, and give way when they are idle."""

import asyncio
import time
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from rsqldb_server.config import ServerSettings

_SPARE_CONNECTIONS = 64
"""Beyond `max_connections`, so that a health check or a refusal gets through while all the others are busy."""


class HttpConnection(H11Protocol):
    """uvicorn's h11 protocol, which bounds the size of headers but neither their time nor idle connections."""

    def __init__(self, settings: ServerSettings, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._settings = settings
        self._header_timer: asyncio.TimerHandle | None = None
        self.idle_since_s = time.monotonic()

    @property
    def is_idle(self) -> bool:
        """Whether no request is being answered. The rest of a refused body may still be arriving."""
        return self.cycle is None or self.cycle.response_complete

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._time_headers()
        if len(self.connections) > self._settings.max_connections + _SPARE_CONNECTIONS:
            self._close_longest_idle()

    def data_received(self, data: bytes) -> None:
        cycle = self.cycle
        super().data_received(data)
        if self.cycle is not cycle:
            self._stop_timer()
        elif self.is_idle:
            self._time_headers()

    def on_response_complete(self) -> None:
        self.idle_since_s = time.monotonic()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def _time_headers(self) -> None:
        """The time runs from the first byte, so that a trickle does not extend it."""
        if self._header_timer is None:
            self._header_timer = self.loop.call_later(self._settings.header_timeout_s, self._time_out)

    def _stop_timer(self) -> None:
        if self._header_timer is not None:
            self._header_timer.cancel()
            self._header_timer = None

    def _time_out(self) -> None:
        self._header_timer = None
        if self.is_idle:
            self.transport.close()

    def _close_longest_idle(self) -> None:
        """There is always one, as this new connection is idle."""
        idle = (each for each in self.connections if isinstance(each, HttpConnection) and each.is_idle)
        longest = min(idle, key=lambda each: each.idle_since_s)
        self.connections.discard(longest)
        longest.transport.abort()
