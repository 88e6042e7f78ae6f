"""Changes as the events of Debezium, Canal or Maxwell."""

import re
from typing import NamedTuple

import polars as pl

from rsqldb_engine.core.batch import WEIGHT
from rsqldb_engine.formats.changes import AFTER, BEFORE, DELETE, OP, ROW, order_changes
from rsqldb_engine.formats.json.writer import lines
from rsqldb_engine.formats.protocols import Encoded, EncodeOptions
from rsqldb_engine.formats.text.spans import Spans, cut
from rsqldb_engine.formats.upserts import RowWriter, key_writer
from rsqldb_storage.messages import Messages


class EventLayout(NamedTuple):
    """The text of each kind of event, in which ROW stands for the row's JSON and OLD for that of the row before."""

    insert: str
    update: str
    delete: str


DEBEZIUM = EventLayout(
    '{"before":null,"after":ROW,"op":"c"}',
    '{"before":OLD,"after":ROW,"op":"u"}',
    '{"before":ROW,"after":null,"op":"d"}',
)
CANAL = EventLayout(
    '{"data":[ROW],"type":"INSERT"}', '{"data":[ROW],"old":[OLD],"type":"UPDATE"}', '{"data":[ROW],"type":"DELETE"}'
)
MAXWELL = EventLayout(
    '{"data":ROW,"type":"insert"}', '{"data":ROW,"old":OLD,"type":"update"}', '{"data":ROW,"type":"delete"}'
)


class ChangeEventEncoder:
    def __init__(self, layout: EventLayout, writer: RowWriter, writing: EncodeOptions) -> None:
        self._writer = writer
        self._key = writing.key
        self._key_writer = key_writer(writing)
        insert, update, delete = map(_filled, layout)
        op = pl.col(OP)
        self._event = pl.when(op == AFTER).then(update).when(op == DELETE).then(delete).otherwise(insert)

    def encode(self, frame: pl.DataFrame) -> Encoded:
        if WEIGHT not in frame.columns:
            frame = frame.with_columns(pl.repeat(1, frame.height).alias(WEIGHT))
        written = self._writer.write(frame)
        changes = order_changes(frame, self._key)
        changes = changes.with_columns(text=pl.Series(cut(written.data, Spans.of(written))).gather(changes[ROW]))
        events = changes.with_columns(text=self._event).filter(pl.col(OP) != BEFORE)
        keys = None if self._key_writer is None else self._key_writer.write(frame[events[ROW]])
        return Encoded(Messages(lines(events.select("text")), keys), events[ROW])


def _filled(template: str) -> pl.Expr:
    rows = {"ROW": pl.col("text"), "OLD": pl.col("text").shift(1)}
    return pl.concat_str(rows.get(part, pl.lit(part)) for part in re.split("(ROW|OLD)", template))
