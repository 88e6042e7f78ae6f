"""Group commit: joins the writes of all connections into batches, and stores each batch with one flush.

A thread of its own does whatever may block. Other writes stay on the event loop, as the switch to a thread and back,
and sharing the interpreter with it, cost more than they do.
"""

import asyncio
import queue
import threading
from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import chain, groupby
from typing import Any, TypeAlias, TypeVar

from rsqldb_server.errors import log
from rsqldb_server.protocols.common.packed_messages import PackedMessages, messages_of_lines
from rsqldb_server.protocols.common.rows import Row, messages_of
from rsqldb_storage.errors import Error, SettingError, UnknownTopicError
from rsqldb_storage.messages import Messages
from rsqldb_storage.protocol import DatabaseStore

T = TypeVar("T")
Content: TypeAlias = list[Row] | PackedMessages | Messages

_FULL_BYTES = 32 << 20
_ON_LOOP_BYTES = 4 << 20
"""A larger round would keep the connections waiting."""
_ROW_BYTES = 256
"""About what Python takes to hold a row, beside its texts."""
_MESSAGE_BYTES = 48
"""And what columns take for a message: its time, and where each text ends."""


class _Request:
    __slots__ = ("content", "done", "result", "shard", "topics")

    def __init__(self, topics: Collection[str], shard: int | None, content: Any, done: Callable[[Any], None]) -> None:
        self.topics, self.shard, self.content, self.done = topics, shard, content, done
        self.result: Any = None


_Write: TypeAlias = tuple[str, int | None, list[_Request]]  # The topic, the shard, and what is joined for it.


class GroupCommitter:
    """The queue of all connections' writes. Call it on the event loop.

    Each `done` callback runs there too, in the order of the requests, once its write is stored under its topic's flush
    policy. It gets the result, or else the exception. A round is one batch of requests.
    """

    def __init__(self, store: DatabaseStore, loop: asyncio.AbstractEventLoop) -> None:
        self._store, self._loop = store, loop
        self.after_round: list[Callable[[], None]] | None = None
        """A list only while a round's `done`s are being called. What is added to it is called after the last."""
        self._gathered: list[_Request] = []
        self._gathered_bytes = self._storing_bytes = 0
        self._is_busy = False
        self._awaiting_room: list[Callable[[], None]] = []
        self._rounds: queue.SimpleQueue[tuple[list[_Request], list[_Request]] | None] = queue.SimpleQueue()
        """Each with all its requests, and those of them that are still to be stored."""
        self._thread = threading.Thread(target=self._work, name="rsqldb group commit", daemon=True)
        self._thread.start()

    def write(self, topic: str, shard: int | None, messages: Content, done: Callable[[int | Exception], None]) -> None:
        """Append at least one message to a topic that exists. The result is the first one's offset.

        Without `shard`, each key picks its own, and the result means nothing.
        """
        if not isinstance(messages, list):
            self._gathered_bytes += messages.size_bytes + _MESSAGE_BYTES * len(messages) + _ROW_BYTES
        else:
            for value, key, _, headers, _, _ in messages:
                self._gathered_bytes += len(value or b"") + len(key or b"") + len(headers or b"") + _ROW_BYTES
        self._add(_Request((topic,), shard, messages, done))

    def run(
        self,
        action: Callable[[], T],
        done: Callable[[T | Exception], None],
        topics: Collection[str] = (),
        size_bytes: int = 0,
    ) -> None:
        """Runs any other action in order with the writes, such as a stamped write.

        It should write `topics` with `flush=False`.
        """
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
        if not requests:
            return
        if waiting := self._write_on_loop(requests):
            self._rounds.put((requests, waiting))
            return
        self._acknowledge(requests)
        self._is_busy = bool(self._gathered)
        if self._is_busy:
            self._loop.call_soon(self._hand_over)

    def _write_on_loop(self, requests: list[_Request]) -> list[_Request]:
        """Writes what needs no waiting.

        Returns the requests that are left: all from the first write that would wait.
        """
        if self._storing_bytes > _ON_LOOP_BYTES:
            return requests
        for request in requests:
            if callable(request.content):
                return requests
        writes = _joined(requests)
        for number, (topic, shard, joined) in enumerate(writes):
            write = partial(self._write, topic, shard, joined)
            if not self._store.without_waiting(topic, shard, 2 * self._storing_bytes, write):
                return [request for *_, left in writes[number:] for request in left] if number else requests
        return []

    def _finish(self, requests: list[_Request]) -> None:
        self._acknowledge(requests)
        self._hand_over()

    def _acknowledge(self, requests: list[_Request]) -> None:
        self._storing_bytes = 0
        endings: list[Callable[[], None]] = []
        self.after_round = endings
        for request in requests:
            try:
                request.done(request.result)
            except BaseException:
                log.exception("an acknowledgement failed")
        self.after_round = None
        for ending in endings:
            ending()
        waiting, self._awaiting_room = self._awaiting_room, []
        for resume in waiting:
            self._loop.call_soon(resume)

    def _work(self) -> None:
        while handed := self._rounds.get():
            requests, waiting = handed
            self._store_all(waiting)
            self._flush(waiting)
            self._loop.call_soon_threadsafe(self._finish, requests)

    def _store_all(self, requests: list[_Request]) -> None:
        """Writes are never joined across an action."""
        for is_action, stretch in groupby(requests, lambda request: callable(request.content)):
            if not is_action:
                for write in _joined(stretch):
                    self._write(*write)
                continue
            for request in stretch:
                try:
                    request.result = request.content()
                except BaseException as error:
                    request.result = _noted(error)

    def _write(self, topic: str, shard: int | None, requests: list[_Request]) -> None:
        try:
            messages = messages_in([request.content for request in requests])
            written = self._store.write(topic, messages, shard=shard, flush=False)
        except BaseException as raised:
            error = _noted(raised)
            # One message that is too large must not fail its neighbours. Nothing was stored.
            is_divisible = isinstance(error, SettingError) and len(requests) > 1
            for request in requests:
                request.result = error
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
            except BaseException as error:
                _fail(requests, {name}, error)
        for names in by_engine.values():
            try:
                store.flush(names)
            except BaseException as error:
                _fail(requests, names, error)


def _fail(requests: list[_Request], topics: set[str], raised: BaseException) -> None:
    error = _noted(raised)
    for request in requests:
        if not topics.isdisjoint(request.topics):
            request.result = error


def _joined(requests: Iterable[_Request]) -> list[_Write]:
    """The writes joined by topic and shard.

    Internal topics go first, so that a note about a message is never behind it.
    """
    joined: dict[tuple[Collection[str], int | None], list[_Request]] = {}
    for request in requests:
        joined.setdefault((request.topics, request.shard), []).append(request)
    own: list[_Write] = []
    others: list[_Write] = []
    for ((topic,), shard), alike in joined.items():
        (own if topic.startswith("sys.") else others).append((topic, shard, alike))
    return own + others


def messages_in(contents: list[Content]) -> Messages:
    """Neighbours of one kind are converted together."""
    if len(contents) == 1 and isinstance(contents[0], list):
        return messages_of(contents[0])
    batches: list[Messages] = []
    for kind, alike in groupby(contents, lambda part: part.shape if isinstance(part, PackedMessages) else type(part)):
        parts: list[Any] = list(alike)
        if kind is Messages:
            batches += parts
        else:
            batches.append(messages_of([*chain.from_iterable(parts)]) if kind is list else messages_of_lines(parts))
    return batches[0] if len(batches) == 1 else Messages.concat(batches)


def _noted(fault: BaseException) -> Exception:
    """A panic in a Rust library is no Exception. It must fail its request, and not end the thread."""
    if not isinstance(fault, Error):
        log.error("storing failed", exc_info=fault)
    return fault if isinstance(fault, Exception) else RuntimeError(f"storing broke down: {fault}")
