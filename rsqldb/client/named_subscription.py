"""Named subscriptions, which go on after a restart from what their client has acknowledged.

A job writes the query's changes into a table of the subscription's own, as Debezium's events. What the client has
acknowledged is the offset of a consumer group on that table's topic.
"""

import re
import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import polars as pl

from rsqldb.catalog.describing import quoted_name, type_text
from rsqldb.client.producer import Destination
from rsqldb.client.results import Change, Subscription
from rsqldb.client.sql_client import SqlClient
from rsqldb.common.errors import SqlError
from rsqldb.common.types import SqlType
from rsqldb.connectors.common.format_options import decode_options, full_scan
from rsqldb.results.stream import ResultStream
from rsqldb.session.script import Script
from rsqldb.sql.connector_factory import SinkSpec
from rsqldb_engine.formats.registry import decoder
from rsqldb_storage.errors import Error

GROUP = "subscriber"

_MESSAGES_AT_A_TIME = 1_000


def table_name(name: str) -> str:
    """Also the name of its topic and its job."""
    if not re.fullmatch(r"[a-z0-9_]{1,100}", name):
        raise SqlError("a subscription's name has at most 100 small letters, digits and underscores")
    return f"subscription_{name}"


def creating_script(name: str, select: Script, columns: Mapping[str, SqlType]) -> Script:
    """It creates the subscription's table and job, or goes on with them."""
    table = table_name(name)
    declared = ", ".join(f"{quoted_name(column)} {type_text(type_)}" for column, type_ in columns.items())
    create = f"CREATE TABLE {table} ({declared}) WITH ('format' = 'debezium-json')"
    return replace(select, text=f"{create}; INSERT INTO {table} {select.text}", follow="none")


class NamedSubscription(Subscription):
    """Gives the changes that have not been acknowledged, and then more as they come."""

    def __init__(self, client: SqlClient, name: str, select: Script, connection: object) -> None:
        shapes: list[SinkSpec] = []

        def take_shape(stream: ResultStream) -> None:
            shapes.append(stream.shape)
            stream.close()

        client.run(select, take_shape)
        client.run(creating_script(name, select, shapes[0].columns), lambda stream: None)
        self._reader = _EventReader(client.destination(table_name(name)))
        self._next_offset: int | None = None
        super().__init__(ResultStream(shapes[0], (), self._reader.close, endless=True), connection)
        self._slices = self._reader.frames()

    def __next__(self) -> Change:
        """A row ends with the offset that follows it."""
        change = super().__next__()
        self._next_offset = change.row[-1]
        return Change(change.op, self._row(change.row[:-1]))

    def ack(self) -> None:
        if self._next_offset is not None:
            self._reader.commit(self._next_offset)


class _EventReader:
    def __init__(self, source: Destination) -> None:
        assert source.table is not None
        self._store: Any = source.store
        self._topic = source.topic
        self._scan = replace(full_scan(source.table), zone=source.zone)
        self._closed = threading.Event()
        self._wake: Any = None

    def frames(self) -> Iterator[pl.DataFrame]:
        """Each row has its kind of change, its values, and the offset at which to go on once it is acknowledged."""
        store, topic, events = self._store, self._topic, decoder(decode_options(self._scan))
        store.create_topic(topic, exist_ok=True)
        offset = store.committed_offsets(topic, 0).get(GROUP, 0)
        with store.watch([topic]) as watch:
            self._wake = getattr(watch, "wake", None)  # A server ends its own long poll.
            while not self._closed.is_set():
                messages, offset = store.read(topic, 0, offset, max_messages=_MESSAGES_AT_A_TIME)
                if not len(messages):
                    watch.wait()
                    continue
                decoded = events.decode(messages.values)
                if decoded.errors is not None and decoded.errors.height:
                    raise Error(f"the topic {topic} holds a message that its subscription did not write")
                offsets = pl.Series("offset", messages.offsets)
                rows = decoded.frame.with_columns(offsets if decoded.index is None else offsets[decoded.index])
                deleted, at = pl.col(str(self._scan.deleted)), pl.col("offset")
                is_old, is_new = (at == at.shift(-1)).fill_null(False), (at == at.shift(1)).fill_null(False)
                update = pl.when(is_old).then(pl.lit("-U")).when(is_new).then(pl.lit("+U"))
                op = update.when(deleted).then(pl.lit("-D")).otherwise(pl.lit("+I"))
                yield rows.select(op.alias("op"), *self._scan.columns, at + (~is_old).cast(pl.Int64))

    def commit(self, offset: int) -> None:
        self._store.commit_offsets(GROUP, self._topic, {0: offset})

    def close(self) -> None:
        self._closed.set()
        if self._wake:
            self._wake()
