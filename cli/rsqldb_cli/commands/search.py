"""`rsqldb topic find` and `rsqldb topic reset`: looking messages up, and moving a group's offsets."""

import os
from collections.abc import Iterable
from contextlib import closing
from typing import Any, NamedTuple

import polars as pl

from rsqldb.client.http.address import locate
from rsqldb.common.types import STRING, TIMESTAMP
from rsqldb.results.stream import ResultStream
from rsqldb.session.database import Database
from rsqldb.sql.connector_factory import SinkSpec
from rsqldb_cli import stores
from rsqldb_cli.options import OutputFormat, Target
from rsqldb_cli.output import terminal
from rsqldb_cli.output.printing import Printer
from rsqldb_engine.formats.text.spans import readable
from rsqldb_storage import lookup
from rsqldb_storage.errors import Error
from rsqldb_storage.messages import Values
from rsqldb_storage.protocol import TopicStore

_COLUMNS = {"id": STRING, "time": TIMESTAMP, "key": STRING, "tag": STRING, "headers": STRING, "value": STRING}
_NO_LIMIT = 2**62


class SearchQuery(NamedTuple):
    """What to search for."""

    message_id: str | None
    key: str | None
    since: str | None
    until: str | None


def find(where: Target, topic: str, wanted: SearchQuery, format: OutputFormat) -> None:
    with stores.open_store(where) as store:
        frames = map(_frame, _look_up(store, store.topic(topic).name, wanted))
        Printer(format, changelog=False).print(
            ResultStream(SinkSpec(None, _COLUMNS, False, None, "UTC"), frames, live=False)
        )


def reset_group(where: Target, topic: str, group: str, offset: str | None, time: str | None, shard: int | None) -> None:
    place: Any = int(offset) if offset and offset.isdecimal() else offset
    if address := locate(where.data, where.url):
        from rsqldb.client.http.transport import HttpTransport, segment

        with closing(HttpTransport(address)) as client:
            path, body = (
                f"/topics/{segment(topic)}/groups/{segment(group)}",
                {"offset": place, "time": time, "shard": shard},
            )
            offsets = {row["shard"]: row["offset"] for row in client.request("PUT", path, json=body).json()}
    else:
        with Database(where.data, where.config) as database:
            if group in database.jobs.records:
                raise Error(f"{group} is a job, whose offsets belong to its state; use `rsqldb jobs rewind`")
            stores.chosen_shards(database.store, topic, shard)
            time_ms = None if time is None else stores.milliseconds("--time", time)
            offsets = database.store.groups.reset(group, topic, offset=place, time_ms=time_ms, shard=shard)
    for number, at in offsets.items():
        terminal.say(f"group {group} continues at offset {at} of shard {number}")


def _look_up(store: TopicStore, topic: str, wanted: SearchQuery) -> Iterable[lookup.Found]:
    if wanted.message_id is not None:
        found = lookup.by_id(store, wanted.message_id)
        if found.topic.name != topic:
            raise Error(f"the message {wanted.message_id} is in the topic {found.topic.name}")
        return [found]
    if wanted.key is not None:
        return lookup.by_key(store, topic, os.fsencode(wanted.key), max_messages=_NO_LIMIT)
    start_ms = stores.milliseconds("--since", wanted.since) if wanted.since else -_NO_LIMIT
    return lookup.by_time(
        store, topic, start_ms, stores.milliseconds("--until", wanted.until) if wanted.until else _NO_LIMIT
    )


def _frame(found: lookup.Found) -> pl.DataFrame:
    messages = found.messages
    id_start = lookup.message_id(found.topic, found.shard, 0).removesuffix("0")
    texts = messages.keys, messages.tags, messages.headers, messages.values
    columns = [
        id_start + pl.Series(messages.offsets).cast(pl.String),
        (pl.Series(messages.times) * 1000).cast(TIMESTAMP.dtype),
        *(readable(text or Values.repeat(None, len(messages))) for text in texts),
    ]
    return pl.DataFrame(dict(zip(_COLUMNS, columns, strict=True)))
