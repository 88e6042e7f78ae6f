"""Encodes a program's rows as a topic's messages."""

import base64
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import date, time
from decimal import Decimal
from itertools import islice
from typing import Any
from uuid import UUID

import numpy as np
import polars as pl
import polars.selectors as cs

from rsqldb.catalog import topics
from rsqldb.catalog.catalog import Catalog
from rsqldb.catalog.primary_keys import keyed_table
from rsqldb.common.names import match_name
from rsqldb.connectors.common.format_options import format_options, physical_columns
from rsqldb.connectors.topic import mqtt_filter_of, tag_of
from rsqldb.sql.ir import table_options
from rsqldb.sql.ir.relations import Table
from rsqldb_engine.core.batch import INSTANT, TIMESTAMP
from rsqldb_engine.formats.keys import KeyWriter
from rsqldb_engine.formats.protocols import DecodeOptions, EncodeOptions, Field
from rsqldb_engine.formats.registry import decoder, encoder, format_name
from rsqldb_storage.errors import Error
from rsqldb_storage.messages import Messages, Values
from rsqldb_storage.protocol import TopicStore

_BATCH_ROWS = 100_000


@dataclass(frozen=True)
class Destination:
    """A topic to produce to and, if a table is declared over it, that table's format and key."""

    store: TopicStore
    topic: str
    table: Table | None = None
    zone: str = "UTC"
    key_table: Table | None = None
    """For a topic that is named directly: a table over it whose primary key gives the messages their keys."""

    @property
    def columns(self) -> Mapping[str, pl.DataType]:
        return {name: type_.dtype for name, type_ in physical_columns(self.table).items()} if self.table else {}

    @property
    def _options(self) -> Mapping[str, str]:
        return format_options(self.table) if self.table else {}

    def write(self, rows: Any, key: str | None, tag: str | None) -> int:
        self.store.create_topic(self.topic, exist_ok=True)
        count = 0
        for values in self.encoded(rows):
            self.store.write(self.topic, self.messages(values, key, tag))
            count += len(values)
        return count

    def messages(self, values: Values, key_field: str | None, tag: str | None) -> Messages:
        """By default, with the table's primary key and its tag."""
        tag = tag or (tag_of(self.table) if self.table else None)
        primary_key = self.table.primary_key if self.table and not self.table.changelog else ()
        names = (key_field,) if key_field else primary_key
        if self.table and mqtt_filter_of(self.table) and not key_field:  # The key is what the filter matches.
            names = tuple(column.name for column in self.table.columns if column.metadata == "topic")[:1]
            if not names:
                raise Error(
                    f"{self.table.name} reads a topic filter: to give it rows, add a column METADATA FROM 'topic'"
                )
        keys = self.keys(values, names) if names and len(values) else None
        if self.key_table and not names and len(values):
            keys = replace(self, table=self.key_table).keys(values, self.key_table.primary_key)
        return Messages(values, keys, Values.repeat(tag, len(values)) if tag else None)

    def keys(self, values: Values, names: tuple[str, ...]) -> Values:
        """The messages' keys, encoded as a job would encode them.

        A message whose key fields cannot be read gets none.
        """
        dtypes = {name: self.columns.get(name, pl.String()) for name in names}
        fields = tuple(Field(name, name, dtype) for name, dtype in dtypes.items())
        decoded = decoder(DecodeOptions(fields, tuple(self.columns or names), self._options, self.zone)).decode(values)
        known = ~decoded.frame.select(pl.all_horizontal(pl.all().is_null())).to_series().to_numpy()
        messages = np.arange(len(values)) if decoded.index is None else decoded.index.to_numpy()
        rows = np.full(len(values), decoded.frame.height)
        rows[messages[known]] = np.flatnonzero(known)
        return Values.concat([KeyWriter(dtypes).write(decoded.frame), Values.repeat(None, 1)]).take(rows)

    def encoded(self, rows: Any) -> Iterator[Values]:
        if (frame := _as_frame(rows)) is not None:
            yield from (self._encode(part) for part in frame.iter_slices(_BATCH_ROWS))
            return
        if isinstance(rows, Mapping | str | bytes) or not hasattr(rows, "__iter__"):
            raise Error(f"produce() takes a list of rows or a table, not one {type(rows).__name__}")
        items = iter(rows)
        while batch := list(islice(items, _BATCH_ROWS)):
            if "json" not in format_name(self._options) and all(isinstance(row, dict) for row in batch):
                yield self._encode(pl.DataFrame(batch, strict=False, infer_schema_length=None))
            else:
                yield Values.from_list(map(_message, batch))

    def _encode(self, frame: pl.DataFrame) -> Values:
        frame = frame.with_columns(
            cs.datetime(time_zone=None).cast(TIMESTAMP),
            cs.datetime(time_zone="*").dt.convert_time_zone("UTC").cast(INSTANT),
            cs.duration().cast(pl.Duration("us")),
            (cs.categorical() | cs.enum()).cast(pl.String),
        )
        if "json" not in format_name(self._options):  # Such formats know a column by its place.
            given = frame.to_dict()
            absent = pl.repeat(None, frame.height, dtype=pl.String, eager=True)
            frame = pl.DataFrame(
                [given.get(match_name(name, given) or "", absent).alias(name) for name in self.columns]
            )
        encoded = encoder(EncodeOptions(frame.schema, self._options, self.zone)).encode(frame)
        if encoded.errors is not None:
            row = encoded.errors.is_not_null().arg_true()[0]
            raise Error(f"the row {frame.row(row)} cannot be written: {encoded.errors[row]}")
        return encoded.messages.values


def destination(name: str, catalog: Catalog, store: TopicStore, zone: str = "UTC") -> Destination:
    """A table's topic, unless there is a topic of that very name."""
    found = catalog.find(name)
    topic = table_options.topic_of(found) if isinstance(found, Table) and found.view_key is None else None
    if isinstance(found, Table) and topic and (topic == name or not store.has_topic(name)):
        return Destination(store, topic, None if mqtt_filter_of(found) and topic == name else found, zone)
    if found and not store.has_topic(name):
        raise Error(f"{found.name} is not a topic's table, so nothing can be produced to it")
    topics.check_name(name)
    return Destination(store, name, None, zone, keyed_table(name, catalog.entries().values()))


def _as_frame(rows: Any) -> pl.DataFrame | None:
    if isinstance(rows, pl.DataFrame | pl.LazyFrame):
        return rows.lazy().collect()
    return pl.DataFrame(rows) if hasattr(rows, "__arrow_c_stream__") else None


def _message(row: object) -> bytes:
    if isinstance(row, bytes):
        return row
    if not isinstance(row, str) and not hasattr(row, "keys"):
        raise Error(f"a row is a dict, a str or bytes, not {type(row).__name__}: {row!r:.80}")
    try:
        return (row if isinstance(row, str) else _JSON.encode(dict(row))).encode()  # type: ignore[call-overload]
    except (TypeError, ValueError) as error:
        raise Error(f"the row {row!r:.80} cannot be written as JSON: {error}") from None


def _plain(value: object) -> object:
    match value:
        case date() | time():
            return value.isoformat()
        case Decimal() | UUID():
            return str(value)
        case bytes():
            return base64.b64encode(value).decode()
        case np.generic() | np.ndarray():
            return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


_JSON = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_plain)
