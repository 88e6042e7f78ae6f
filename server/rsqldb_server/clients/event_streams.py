"""Buffers a script's events between its thread and a client that may be slow, vanish or reconnect."""

import asyncio
import secrets
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Mapping
from itertools import islice
from typing import Any

from rsqldb_server.clients.events import EventEncoder
from rsqldb_server.clients.middleware import Principal
from rsqldb_server.clients.streaming import HEARTBEAT_S, StreamingReply, ThreadSafeEvent
from rsqldb_server.config import ServerSettings
from rsqldb_server.errors import HttpError

_INTERACTIVE_REPLY_S = 0.5
_UNSENT_BYTES = 1 << 20
_REPLAY_BYTES = 16 << 20
"""More than the buffers between the server and a client can swallow."""


class EventStream:
    """The buffer of one script's events, which are numbered from 1."""

    def __init__(self, user: str | None, encoder: EventEncoder, resumable: bool, interactive: bool = False) -> None:
        self.name = secrets.token_hex(16)
        self.user = user
        self.encoder = encoder
        self.resumable = resumable
        self.interactive = interactive
        """Each reply ends soon, with a `progress` event, as a browser has only six connections for all its tabs."""
        self.progress: Callable[[], Mapping[str, Any]] = dict
        self.readers = 0
        """How many readers have connected so far. Only the last is served."""
        self.closed = False
        self.on_close: Callable[[], None] = lambda: None
        self._changed = threading.Condition()
        self._sent: deque[bytes] = deque()
        self._unsent: deque[bytes] = deque()
        self._sent_bytes = self._unsent_bytes = self._count = 0
        self._ended = False
        self._wake: Callable[[], None] = lambda: None
        self._end_query: Callable[[], None] = lambda: None

    def put(self, event: Mapping[str, Any], *, last: bool = False) -> None:
        with self._changed:
            if not self._ended:
                self._count += 1
                self._unsent.append(spelt := self.encoder.event(event, self._count))
                self._unsent_bytes += len(spelt)
                self._ended = last
                self._wake()

    def wait_for_room(self) -> bool:
        """Holds a query back while the client is behind. False once nobody will read."""
        with self._changed:
            self._changed.wait_for(lambda: self.closed or self._unsent_bytes < _UNSENT_BYTES)
            return not self.closed

    def ends_with(self, end_query: Callable[[], None]) -> None:
        self._end_query = end_query

    def close(self, last: Mapping[str, Any]) -> None:
        """Never waits."""
        self.put(last, last=True)
        self.on_close()
        with self._changed:
            self.closed = True
            self._changed.notify_all()
        threading.Thread(target=self._end_query, daemon=True).start()

    def read(self, after: int) -> AsyncGenerator[bytes, None]:
        with self._changed:
            sent = self._count - len(self._unsent)
            if not sent - len(self._sent) <= after <= sent:
                raise HttpError(410, f"this stream can go on after events {sent - len(self._sent)} to {sent} only")
            self.readers += 1
            self._wake()
            return self._chunks(self.readers, b"".join(islice(self._sent, len(self._sent) - (sent - after), None)))

    async def _chunks(self, reader: int, missed: bytes) -> AsyncGenerator[bytes, None]:
        event = ThreadSafeEvent()
        self._wake = event.ring
        yield missed
        deadline_s = time.monotonic() + _INTERACTIVE_REPLY_S
        while self.readers == reader:
            ended, left_s = self._ended, deadline_s - time.monotonic()
            if self.interactive and left_s <= 0 and not ended:
                self.put({"event": "progress", **self.progress()})
                yield self._take()
                return
            if chunk := self._take():
                yield chunk
            elif ended:
                return
            elif not await event.wait(left_s if self.interactive else HEARTBEAT_S) and not self.interactive:
                yield self.encoder.heartbeat

    def _take(self) -> bytes:
        with self._changed:
            chunk = b"".join(self._unsent)
            self._sent.extend(self._unsent)
            self._unsent.clear()
            self._sent_bytes, self._unsent_bytes = self._sent_bytes + len(chunk), 0
            while self._sent_bytes > (_REPLAY_BYTES if self.resumable else 0):
                self._sent_bytes -= len(self._sent.popleft())
            self._changed.notify_all()
            return chunk


class EventStreams:
    """The server's open event streams, by name."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._open: dict[str, EventStream] = {}

    def find(self, caller: Principal, name: str) -> EventStream:
        stream = self._open.get(name)
        if stream is None or stream.user != caller.user:
            raise HttpError(404, "there is no such stream: it has ended, or its client was away too long")
        return stream

    def check_room(self) -> None:
        """Refuses a new stream at the limit. Streams that have ended and wait for their client count too."""
        if sum(stream.resumable for stream in self._open.copy().values()) >= self._settings.max_queries:
            raise HttpError(429, f"{self._settings.max_queries} resumable streams are open (max_queries)")

    def reply(self, stream: EventStream, after: int = 0) -> StreamingReply:
        chunks, reader = stream.read(after), stream.readers
        self._open[stream.name] = stream

        def close_unless_resumed() -> None:
            if stream.readers == reader:
                self.close(stream)

        def on_end() -> None:
            timeout_s = self._settings.resume_timeout_s if stream.resumable and not stream.closed else 0
            asyncio.get_running_loop().call_later(timeout_s, close_unless_resumed)

        return StreamingReply(chunks, stream.encoder.media_type, self._settings.stall_timeout_s, on_end)

    def close(self, stream: EventStream) -> None:
        if self._open.pop(stream.name, None):
            stream.close({"event": "done"})

    def close_all(self) -> None:
        for stream in self._open.copy().values():
            stream.close({"event": "error", "error": {"kind": "unavailable", "message": "the server is stopping"}})
