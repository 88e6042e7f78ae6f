"""The store's methods for our own client, `rsqldb.client.http.store`. They are no part of the public API."""

from collections.abc import Callable
from typing import Annotated, Any

import msgpack
from fastapi import APIRouter, Response
from pydantic import AfterValidator, Field, ValidationError, validate_call
from starlette.concurrency import run_in_threadpool

from rsqldb.catalog import view_topics
from rsqldb.catalog.catalog import Catalog
from rsqldb.catalog.primary_keys import keyed_table
from rsqldb.catalog.topics import check_name
from rsqldb.client.http import wire
from rsqldb.client.producer import destination
from rsqldb.common.serde import to_plain
from rsqldb_server.clients.middleware import Principal
from rsqldb_server.clients.streaming import HEARTBEAT_S
from rsqldb_server.errors import HttpError
from rsqldb_server.http.replies.topic_reply import changes_of
from rsqldb_server.http.routes.inputs import Payload, TheCaller, TheService
from rsqldb_server.http.routes.topics import check_group
from rsqldb_server.service import Service
from rsqldb_storage.messages import ProducerSequence

router = APIRouter(include_in_schema=False)


def _public(name: str) -> str:
    check_name(name)
    return name


Topic = Annotated[str, AfterValidator(_public)]
Readable = Annotated[str, AfterValidator(lambda name: name if name.startswith(view_topics.PREFIX) else _public(name))]
Count = Annotated[int, Field(ge=0, lt=2**63)]

_PAGE_BYTES = 8 << 20


class _Calls:
    def __init__(self, service: Service, caller: Principal) -> None:
        self._service = service
        self._caller = caller
        self._store = service.database.store

    def topic(self, topic: Readable) -> object:
        return wire.topic_to_plain(self._store.topic(topic))

    def topics(self) -> object:
        return [wire.topic_to_plain(topic) for topic in self._store.topics()]

    def bounds(self, topic: Readable, shard: Count) -> object:
        return self._store.bounds(topic, shard)

    def ends(self, topic: Readable) -> object:
        return [self._store.bounds(topic, at).next_offset for at in range(self._store.topic(topic).config.shards)]

    def offset_for_time(self, topic: Readable, shard: Count, time_ms: int) -> object:
        return self._store.offset_for_time(topic, shard, time_ms)

    def committed_offsets(self, topic: Readable, shard: Count) -> object:
        return self._store.committed_offsets(topic, shard)

    def read(
        self,
        topic: Readable,
        shard: Count,
        offset: Count,
        max_messages: Count = 1 << 20,
        max_bytes: Count = _PAGE_BYTES,
        end_offset: Count | None = None,
        tags: str | None = None,
    ) -> object:
        most_bytes = min(max_bytes, _PAGE_BYTES)
        page = self._store.read(
            topic, shard, offset, max_messages=max_messages, max_bytes=most_bytes, end_offset=end_offset, tags=tags
        )
        return wire.messages_to_plain(page.messages), int(page.next_offset)

    def read_by_key(self, topic: Topic, shard: Count, key: bytes, most: Count) -> object:
        limit = self._service.settings.max_result_rows
        messages = self._store.read_by_key(topic, shard, key, max_messages=min(most, limit + 1))
        if len(messages) > limit:
            raise HttpError(413, f"more than {limit:,} messages have this key (max_result_rows)")
        return wire.messages_to_plain(messages)

    def destination(self, target: str, session: str) -> object:
        own = self._service.sessions.find(self._caller, session).session
        found = destination(target, Catalog(own.database.catalog.records, own.temporary), self._store)
        return found.topic, to_plain(found.table), own.settings["table.local-time-zone"], to_plain(found.key_table)

    def view_topic(self, name: str) -> object:
        return view_topics.view_topic(name, self._service.database.catalog.records)

    def keyed_table(self, topic: Topic) -> object:
        return to_plain(keyed_table(topic, self._service.database.catalog.records.values()))

    def create_topic(self, topic: Topic, exist_ok: bool) -> object:
        return wire.topic_to_plain(self._store.create_topic(topic, exist_ok=exist_ok))

    def write(
        self,
        topic: Topic,
        messages: list[Any],
        shard: Count | None,
        flush: bool | None,
        stamp: ProducerSequence | None = None,
    ) -> object:
        if self._store.role.is_replicated:  # The flush that the client puts off might come to another leader.
            flush = flush or None
        written = self._store.write(topic, wire.messages_from_plain(messages), shard=shard, stamp=stamp, flush=flush)
        return {at: (offsets.start, offsets.stop) for at, offsets in written.items()}

    def delay(self, topic: Topic, messages: list[Any], due_ms: int, shard: Count | None) -> None:
        self._store.pending.delay(topic, wire.messages_from_plain(messages), due_ms, shard=shard)

    def prepare(self, topic: Topic, messages: list[Any], producer: Topic, shard: Count | None) -> object:
        return self._store.pending.prepare(topic, wire.messages_from_plain(messages), producer, shard=shard)

    def decide(self, transaction_id: str, commit: bool) -> None:
        (self._store.pending.commit if commit else self._store.pending.rollback)(transaction_id)

    def transactions(self) -> object:
        return [(*half[:2], wire.messages_to_plain(half.messages)) for half in self._store.pending.transactions()]

    def flush(self, topic: Topic) -> None:
        self._store.flush([topic])

    def commit_offsets(self, group: str, topic: Readable, offsets: list[tuple[Count, Count]]) -> None:
        check_group(self._service, topic, group)
        self._store.commit_offsets(group, topic, dict(offsets))

    def verify(self) -> object:
        return self._store.verify()


_READING = (
    "topic",
    "topics",
    "view_topic",
    "bounds",
    "ends",
    "offset_for_time",
    "committed_offsets",
    "read",
    "read_by_key",
)
_WRITING = ("destination", "keyed_table", "create_topic", "write", "delay", "flush", "commit_offsets", "verify")
_TRANSACTING = ("prepare", "decide", "transactions")
_CHECKED: dict[str, Callable[..., object]] = {
    name: validate_call(getattr(_Calls, name)) for name in _READING + _WRITING + _TRANSACTING
}


@router.post("/store/wait")
async def wait(service: TheService, caller: TheCaller, payload: Payload) -> Response:
    """Gives the ends of a topic's shards, once they differ from those that were sent or after a while."""
    arguments = _unpacked(payload)
    known, topic = arguments.get("ends"), str(arguments.get("topic"))
    with changes_of(service, topic) as event:
        if await run_in_threadpool(_call, service, caller, "ends", {"topic": topic}) == known:
            await event.wait(HEARTBEAT_S)
    if service.scripts.stopping:
        raise HttpError(503, "the server is stopping")
    return _packed(await run_in_threadpool(_call, service, caller, "ends", {"topic": topic}))


@router.post("/store/{method}")
def call(service: TheService, caller: TheCaller, method: str, payload: Payload) -> Response:
    if method not in _CHECKED:
        raise HttpError(400, f"the store has no method {method}; are the client and the server of one version?")
    if method not in _READING:
        caller.require_write()
    return _packed(_call(service, caller, method, _unpacked(payload)))


def _call(service: Service, caller: Principal, method: str, arguments: dict[str, Any]) -> object:
    try:
        return _CHECKED[method](_Calls(service, caller), **arguments)
    except ValidationError as errors:
        error = errors.errors()[0]
        raise HttpError(400, f"{error['loc'][0]}: {error['msg']}") from None


def _unpacked(payload: bytes) -> dict[str, Any]:
    try:
        return {str(name): value for name, value in msgpack.unpackb(payload).items() if name != "self"}
    except (ValueError, AttributeError):
        raise HttpError(400, "the body is not a msgpack map") from None


def _packed(value: object) -> Response:
    return Response(msgpack.packb(value, default=int), media_type=wire.MEDIA_TYPE)
