"""The routes for producing, reading and searching messages."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from starlette.concurrency import run_in_threadpool

from rsqldb.catalog.catalog import Catalog
from rsqldb.catalog.topics import check_name
from rsqldb.client import producer
from rsqldb.common import option_types
from rsqldb_server.auth import Right
from rsqldb_server.clients import events
from rsqldb_server.clients.streaming import StreamingReply
from rsqldb_server.errors import HttpError
from rsqldb_server.http import models, searching
from rsqldb_server.http.replies.topic_reply import FORMATS, TopicReply, parse_offsets
from rsqldb_server.http.requests import bodies
from rsqldb_server.http.routes.inputs import LARGEST_NUMBER, Payload, Shard, TheService, body_of, replies_as
from rsqldb_server.service import Service
from rsqldb_storage.messages import Values

router = APIRouter(tags=["messages"])

REPLIES = replies_as(events.JSON_LINES, events.SERVER_SENT_EVENTS, events.ARROW)
Time = Annotated[str | None, Query(description="A date and time, or epoch milliseconds.")]
Tags = Annotated[str | None, Query(description="Such as `a || b`.")]


@dataclass(frozen=True)
class MessageFilter:
    format: Literal["values", "jsonl", "sse", "arrow"] = "values"
    follow: bool = False
    offset: Annotated[str | None, Query(description="`42` or `latest` in all shards, or `0:42,1:7` by shard.")] = None
    since: Time = None
    shard: Shard = None
    tag: Tags = None
    limit: Annotated[int | None, Query(ge=0, le=LARGEST_NUMBER)] = None
    last_event_id: Annotated[str | None, Header()] = None


TheChoice = Annotated[MessageFilter, Depends()]


@router.post(
    "/topics/{topic:name}/messages", openapi_extra=body_of(events.JSON_LINES, events.ARROW, example='{"k": "a"}\n')
)
async def produce(
    request: Request,
    service: TheService,
    topic: str,
    payload: Payload,
    key: Annotated[str | None, Query(description="The key of every message.")] = None,
    key_field: Annotated[str | None, Query(description="The field that gives each its key.")] = None,
    tag: str | None = None,
    shard: Shard = None,
) -> models.Produced:
    """Append each line, or each row of an Arrow stream, to a topic or a table's topic, creating it if need be."""
    if key is not None and key_field is not None:
        raise HttpError(400, "give `key` or `key_field`, not both")
    database, media_type = service.database, request.headers.get("content-type", "").lower()

    def write() -> models.Produced:
        target = producer.destination(topic, Catalog(database.catalog.records, {}), database.store)
        request.scope["caller"].require(Right.WRITE, target.topic)  # A table may name another topic.
        messages = target.messages(bodies.values_of(payload, media_type, target, service.settings), key_field, tag)
        if key is not None:
            messages = replace(messages, keys=Values.repeat(key, len(messages)))
        database.store.create_topic(target.topic, exist_ok=True)
        written = database.store.write(target.topic, messages, shard=shard) if len(messages) else {}
        offsets = [models.Written(shard=at, first_offset=o.start, next_offset=o.stop) for at, o in written.items()]
        return models.Produced(topic=target.topic, messages=len(messages), offsets=offsets)

    return await run_in_threadpool(write)


@router.get("/topics/{topic:name}/messages", response_class=Response, responses=REPLIES)
async def read_messages(service: TheService, topic: str, choice: TheChoice) -> Response:
    """`values` is each value on a line; the other formats tell shard, offset, time, key, tag and headers too."""
    check_name(topic)
    if not choice.follow:
        service.database.store.topic(topic)
    return await reply_with(service, topic, choice)


async def reply_with(service: Service, topic: str, choice: MessageFilter) -> Response:
    reader = await run_in_threadpool(_reader, service, topic, choice)
    chunks = reader.chunks(FORMATS[choice.format], choice.follow)
    return StreamingReply(chunks, FORMATS[choice.format].media_type, service.settings.stall_timeout_s)


@router.get("/topics/{topic:name}/search")
def search(
    service: TheService,
    topic: str,
    message_id: Annotated[str | None, Query(alias="id")] = None,
    key: str | None = None,
    tag: Tags = None,
    since: Time = None,
    until: Time = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 100,
) -> list[models.Message]:
    """The latest messages that meet all the conditions, newest first."""
    check_name(topic)
    wanted = searching.SearchQuery(message_id, key, tag, _ms("since", since), _ms("until", until), limit)
    return searching.search(service.database.store, topic, wanted, service.settings.max_result_bytes)


def _reader(service: Service, topic: str, choice: MessageFilter) -> TopicReply:
    if choice.offset is not None and choice.since is not None:
        raise HttpError(400, "give `offset` or `since`, not both")
    offsets = parse_offsets(choice.last_event_id or choice.offset)
    return TopicReply(service, topic, offsets, _ms("since", choice.since), choice.shard, choice.tag, choice.limit)


def _ms(parameter: str, time: str | None) -> int | None:
    return None if time is None else option_types.read(parameter, time, option_types.instant_us) // 1000
