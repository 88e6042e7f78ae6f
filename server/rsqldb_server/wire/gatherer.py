"""Joins what arrives on all connections into batches, and stores them on one thread, with one flush for many."""

import asyncio
import queue
import threading
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from rsqldb_server.faults import log
from rsqldb_server.wire.rows import Row, messages_of
from rsqldb_storage.errors import Error, SettingError, UnknownTopicError
from rsqldb_storage.messages import Messages
from rsqldb_storage.store import Store

T = TypeVar("T")

_FULL_BYTES = 32 << 20
_ROW_BYTES = 256
"""About what Python takes to hold a row, beside its texts."""


class _Request:
    __slots__ = ("content", "done", "result", "shard", "topics")

    def __init__(self, topics: Collection[str], shard: int | None, content: Any, done: Callable[[Any], None]) -> None:
        self.topics, self.shard, self.content, self.done = topics, shard, content, done
        self.result: Any = None


class Gatherer:
    """Call it on the event loop. Each `done` is called there too, in the order of the requests, once what was asked is
    stored under its topic's flush policy. It gets the result, or else the exception.
    """

    def __init__(self, store: Store, loop: asyncio.AbstractEventLoop) -> None:
        self._store, self._loop = store, loop
        self._gathered: list[_Request] = []
        self._gathered_bytes = self._storing_bytes = 0
        self._is_busy = False
        self._awaiting_room: list[Callable[[], None]] = []
        self._rounds: queue.SimpleQueue[list[_Request] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="rsqldb gatherer", daemon=True)
        self._thread.start()

    def write(
        self, topic: str, shard: int | None, messages: list[Row] | Messages, done: Callable[[int | Exception], None]
    ) -> None:
        """Append at least one message to a topic that exists. The result is the first one's offset.

        Without `shard`, each key picks its own, and the result means nothing.
        """
        if isinstance(messages, list):
            for value, key, _, headers, _, _ in messages:
                self._gathered_bytes += len(value or b"") + len(key or b"") + len(headers or b"") + _ROW_BYTES
        else:
            self._gathered_bytes += messages.size_bytes + _ROW_BYTES
        self._add(_Request((topic,), shard, messages, done))

    def run(
        self,
        action: Callable[[], T],
        done: Callable[[T | Exception], None],
        topics: Collection[str] = (),
        size_bytes: int = 0,
    ) -> None:
        """Do anything else in its turn, such as a stamped write. It should write to `topics` with `flush=False`."""
        self._gathered_bytes += size_bytes + _ROW_BYTES
        self._add(_Request(topics, None, action, done))

    async def result_of(self, action: Callable[[], T], topics: Collection[str] = (), size_bytes: int = 0) -> T:
        """`run`, for a coroutine."""
        future: asyncio.Future[T] = self._loop.create_future()

        def done(result: T | Exception) -> None:
            if not future.done():
                future.set_exception(result) if isinstance(result, Exception) else future.set_result(result)

        self.run(action, done, topics, size_bytes)
        return await future

    @property
    def is_full(self) -> bool:
        return self._gathered_bytes + self._storing_bytes > _FULL_BYTES

    def when_room(self, resume: Callable[[], None]) -> None:
        self._awaiting_room.append(resume)

    async def close(self) -> None:
        while self._is_busy:
            await asyncio.sleep(0.001)
        self._rounds.put(None)
        self._thread.join()

    def _add(self, request: _Request) -> None:
        self._gathered.append(request)
        if not self._is_busy:
            self._is_busy = True
            self._loop.call_soon(self._hand_over)  # Once the other connections have had their turn.

    def _hand_over(self) -> None:
        requests, self._gathered = self._gathered, []
        self._storing_bytes, self._gathered_bytes = self._gathered_bytes, 0
        self._is_busy = bool(requests)
        if requests:
            self._rounds.put(requests)

    def _finish(self, requests: list[_Request]) -> None:
        for request in requests:
            try:
                request.done(request.result)
            except Exception:
                log.exception("an acknowledgement failed")
        self._hand_over()
        waiting, self._awaiting_room = self._awaiting_room, []
        for resume in waiting:
            self._loop.call_soon(resume)

    def _work(self) -> None:
        while requests := self._rounds.get():
            self._store_all(requests)
            self._flush(requests)
            self._loop.call_soon_threadsafe(self._finish, requests)

    def _store_all(self, requests: list[_Request]) -> None:
        """Writes are joined by topic and shard, but never across an action."""
        joined: dict[tuple[Collection[str], int | None], list[_Request]] = {}
        for request in requests:
            if callable(request.content):
                self._write_joined(joined)
                try:
                    request.result = request.content()
                except Exception as fault:
                    request.result = _noted(fault)
            else:
                joined.setdefault((request.topics, request.shard), []).append(request)
        self._write_joined(joined)

    def _write_joined(self, joined: dict[tuple[Collection[str], int | None], list[_Request]]) -> None:
        """The server's own topics go first, so that a note about a message is never behind the message."""
        writes = [(topic, shard, requests) for ((topic,), shard), requests in joined.items()]
        for write in sorted(writes, key=lambda write: not write[0].startswith("sys.")):
            self._write(*write)
        joined.clear()

    def _write(self, topic: str, shard: int | None, requests: list[_Request]) -> None:
        try:
            written = self._store.write(topic, _join(requests), shard=shard, flush=False)
        except Exception as fault:
            # One message that is too large must not fail its neighbours. Nothing was stored.
            is_divisible = isinstance(fault, SettingError) and len(requests) > 1
            _noted(fault)
            for request in requests:
                request.result = fault
                if is_divisible:
                    self._write(topic, shard, [request])
            return
        offset = written[shard].start if shard in written else 0
        for request in requests:
            request.result = offset
            offset += len(request.content)

    def _flush(self, requests: list[_Request]) -> None:
        store = self._store
        by_engine: dict[str, set[str]] = {}
        for name in {topic for request in requests for topic in request.topics}:
            try:
                # Asked first, as the error for a missing topic searches all the others for a near miss.
                if store.has_topic(name) and store.flushes_at_once(topic := store.topic(name)):
                    by_engine.setdefault(topic.engine, set()).add(name)
            except UnknownTopicError:
                continue  # It was dropped, with its messages.
            except Exception as fault:
                _fail(requests, {name}, fault)
        for names in by_engine.values():
            try:
                store.flush(names)
            except Exception as fault:
                _fail(requests, names, fault)


def _fail(requests: list[_Request], topics: set[str], fault: Exception) -> None:
    _noted(fault)
    for request in requests:
        if not topics.isdisjoint(request.topics):
            request.result = fault


def _join(requests: list[_Request]) -> Messages:
    parts: list[Any] = []
    for request in requests:
        if not isinstance(request.content, list):
            parts.append(request.content)
        elif parts and isinstance(parts[-1], list):
            parts[-1] += request.content
        else:
            parts.append([*request.content])
    batches = [messages_of(part) if isinstance(part, list) else part for part in parts]
    return batches[0] if len(batches) == 1 else Messages.concat(batches)


def _noted(fault: Exception) -> Exception:
    if not isinstance(fault, Error):
        log.error("storing failed", exc_info=fault)
    return fault
