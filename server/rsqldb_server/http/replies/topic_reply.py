"""Streams a topic's messages as an HTTP reply, which can follow the topic and be resumed by offset."""

import re
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import polars as pl
from starlette.concurrency import run_in_threadpool

from rsqldb_engine.formats.text.spans import readable
from rsqldb_server.clients import events
from rsqldb_server.clients.streaming import HEARTBEAT_S, ThreadSafeEvent
from rsqldb_server.errors import HttpError
from rsqldb_server.service import Service
from rsqldb_storage import lookup
from rsqldb_storage.errors import ExpiredError
from rsqldb_storage.format.matching import parse_tags
from rsqldb_storage.local import routing
from rsqldb_storage.messages import Messages, Values

Offsets = Mapping[int | None, int]
"""Offsets by shard. The key None covers the shards that are not named."""

_PAGE_BYTES = 1 << 20
_LATEST = -1
_TEXTS = ("key", "tag", "headers", "value")


def parse_offsets(text: str | None) -> Offsets:
    if text is None or text == "earliest":
        return {}
    if text == "latest" or re.fullmatch(r"[0-9]{1,18}", text):
        return {None: _LATEST if text == "latest" else int(text)}
    if not re.fullmatch(r"([0-9]{1,9}:[0-9]{1,18},)+", f"{text},"):
        raise HttpError(400, "an offset is a number, earliest, latest, or a list by shard such as 0:42,1:7")
    return {int(shard): int(offset) for shard, offset in re.findall(r"(\d+):(\d+)", text)}


def _text_columns(messages: Messages) -> dict[str, Values]:
    columns = messages.keys, messages.tags, messages.headers, messages.values
    return {name: column or Values.repeat(None, len(messages)) for name, column in zip(_TEXTS, columns, strict=True)}


def frame_of(found: lookup.Found) -> pl.DataFrame:
    """The fields of `models.Message`."""
    offsets = pl.Series(found.messages.offsets, dtype=pl.Int64)
    return pl.DataFrame(
        {
            "id": lookup.message_id(found.topic, found.shard, 0).removesuffix("0") + offsets.cast(pl.String),
            "shard": offsets * 0 + found.shard,
            "offset": offsets,
            "time_ms": pl.Series(found.messages.times, dtype=pl.Int64),
            **{name: readable(column) for name, column in _text_columns(found.messages).items()},
        }
    )


def _json_lines(found: lookup.Found, offsets: Mapping[int, int]) -> bytes:
    return f"{frame_of(found).to_struct().struct.json_encode().str.join(chr(10)).item()}\n".encode()


def _sent_events(found: lookup.Found, offsets: Mapping[int, int]) -> bytes:
    """The messages as server-sent events. An event's id is the next offset of every shard."""
    others = "".join(f"{shard}:{offset}," for shard, offset in offsets.items() if shard != found.shard)
    start, data = pl.lit(f"id: {others}{found.shard}:"), pl.struct(pl.all()).struct.json_encode()
    event = pl.concat_str(start, pl.col("offset") + 1, pl.lit("\ndata: "), data, pl.lit("\n\n"))
    return str(frame_of(found).select(event.str.join("")).item()).encode()


def _arrow_start() -> bytes:
    import pyarrow as pa

    numbers = [(name, pa.int64()) for name in ("shard", "offset", "time_ms")]
    return bytes(pa.schema([*numbers, *((name, pa.large_binary()) for name in _TEXTS)]).serialize())


def _arrow_batch(found: lookup.Found, offsets: Mapping[int, int]) -> bytes:
    import pyarrow as pa

    messages = found.messages
    assert messages.offsets is not None
    numbers = {"shard": messages.offsets * 0 + found.shard, "offset": messages.offsets, "time_ms": messages.times}
    texts = {name: column.to_arrow() for name, column in _text_columns(messages).items()}
    return bytes(pa.record_batch(numbers | texts).serialize())


@dataclass(frozen=True)
class Format:
    """How one format encodes messages."""

    media_type: str
    spell: Callable[[lookup.Found, Mapping[int, int]], bytes]
    start: Callable[[], bytes] = bytes
    end: bytes = b""
    heartbeat: bytes = b""


FORMATS = {
    "values": Format(events.JSON_LINES, lambda found, offsets: found.messages.values.data.tobytes()),
    "jsonl": Format(events.JSON_LINES, _json_lines),
    "sse": Format(events.SERVER_SENT_EVENTS, _sent_events, heartbeat=b":\n\n"),
    "arrow": Format(events.ARROW, _arrow_batch, _arrow_start, end=b"\xff\xff\xff\xff\0\0\0\0"),
}


@contextmanager
def changes_of(service: Service, topic: str) -> Iterator[ThreadSafeEvent]:
    """An event that is set when the topic changes, and when the server stops."""
    event = ThreadSafeEvent()
    service.at_stop.add(event.ring)
    try:
        with service.database.store.watch([topic], event.ring):
            yield event
    finally:
        service.at_stop.discard(event.ring)


class TopicReply:
    """Reads a topic for one client, a page at a time, so a slow client costs no more.

    The constructor checks the request.
    """

    def __init__(
        self,
        service: Service,
        topic: str,
        offsets: Offsets,
        since_ms: int | None,
        shard: int | None,
        tags: str | None,
        limit: int | None,
    ) -> None:
        self._service, self._store = service, service.database.store
        self._name, self._shard, self._tags, self._left = topic, shard, tags, limit
        parse_tags(tags)
        if shard is not None and self._store.has_topic(topic):
            routing.check_shard(self._store.topic(topic), shard)
        self._offsets = {at: self._start(at, offsets.get(at, offsets.get(None)), since_ms) for at in self._shards()}
        self._ends = {at: self._store.bounds(topic, at).next_offset for at in self._offsets}
        self._id = self._store.topic(topic).id if self._offsets else None

    async def chunks(self, format: Format, follow: bool) -> AsyncGenerator[bytes, None]:
        yield format.start()
        with changes_of(self._service, self._name) as event:
            while self._left != 0:
                if self._service.scripts.stopping:
                    raise HttpError(503, "the server is stopping")
                chunk, is_behind = await run_in_threadpool(self._next, format, follow)
                yield chunk
                if not (is_behind or follow):
                    break
                if not is_behind and self._left != 0 and not await event.wait(HEARTBEAT_S):
                    yield format.heartbeat
        yield format.end

    def _shards(self) -> range:
        """A topic that is yet to be written has none."""
        count = self._store.topic(self._name).config.shards if self._store.has_topic(self._name) else 0
        return range(count) if self._shard is None else range(self._shard, min(self._shard + 1, count))

    def _start(self, shard: int, offset: int | None, since_ms: int | None) -> int:
        first_offset, next_offset = self._store.bounds(self._name, shard)
        if offset is None:
            return first_offset if since_ms is None else self._store.offset_for_time(self._name, shard, since_ms)
        if offset != _LATEST and offset < first_offset:
            raise HttpError(410, str(ExpiredError(self._name, shard, offset, first_offset)))
        return next_offset if offset == _LATEST else offset

    def _next(self, format: Format, follow: bool) -> tuple[bytes, bool]:
        """A page of the shard that has waited longest, and whether more is there."""
        if follow:
            self._look()
        behind = [shard for shard, end in self._ends.items() if self._offsets[shard] < end]
        if not behind:
            return b"", False
        shard, end = behind[0], self._ends[behind[0]]
        messages, self._offsets[shard] = self._store.read(
            self._name,
            shard,
            self._offsets[shard],
            max_messages=self._left or _PAGE_BYTES,
            max_bytes=_PAGE_BYTES,
            end_offset=end,
            tags=self._tags,
        )
        if follow:
            self._ends[shard] = self._ends.pop(shard)
        if self._left is not None:
            self._left -= len(messages)
        found = lookup.Found(self._store.topic(self._name), shard, messages)
        chunk = format.spell(found, self._offsets) if len(messages) else b""
        return chunk, len(behind) > 1 or self._offsets[shard] < end

    def _look(self) -> None:
        if self._id is not None and self._store.topic(self._name).id != self._id:
            raise HttpError(410, f"the topic {self._name} was dropped")
        for shard in self._shards():
            first_offset, self._ends[shard] = self._store.bounds(self._name, shard)
            self._offsets.setdefault(shard, first_offset)
            self._id = self._id or self._store.topic(self._name).id
