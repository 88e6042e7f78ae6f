"""The topic that rejects go to, as JSON, and how to read it back."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import polars as pl

from rsqldb_engine.connectors.protocols import ProducerId, Sink
from rsqldb_engine.connectors.topic.topics import Appender
from rsqldb_engine.core.batch import INSTANT
from rsqldb_engine.formats.protocols import DecodeOptions, Decoder, Field
from rsqldb_engine.formats.registry import decoder
from rsqldb_storage.errors import ExpiredError
from rsqldb_storage.messages import Messages, Values
from rsqldb_storage.protocol import JobStore
from rsqldb_storage.settings import MAX_MESSAGE_BYTES, TopicConfig

FIELDS: Mapping[str, pl.DataType] = {
    "job": pl.String(),
    "reason": pl.String(),
    "source": pl.String(),
    "shard": pl.String(),
    "offset": pl.Int64(),
    "message": pl.String(),
    "withdrawn": pl.Boolean(),
    "reader": pl.Int64(),
    "closed_as": pl.String(),
}
"""A withdrawal repeats the reject that it takes back. `reader` says which of the job's sources of that name read the
message, if nothing else came of it, so that it can be redone. `closed_as` is set in the withdrawals that no step of the
job wrote; see `ledger`."""
POSITION, TIME = "position", "time"
"""A record's offset in the rejects topic, and when it was written there."""
TOPIC_CONFIG = TopicConfig(max_message_bytes=MAX_MESSAGE_BYTES)

_PAGE_BYTES = 16 << 20


@dataclass(frozen=True)
class RejectsTopic:
    """The dead-letter topic. It is created at the first reject, and any number of jobs may share it."""

    store: JobStore
    topic: str

    @property
    def no_records(self) -> pl.DataFrame:
        return pl.DataFrame(schema={**FIELDS, POSITION: pl.Int64, TIME: INSTANT})

    @property
    def first_offset(self) -> int:
        return self.store.bounds(self.topic, 0).first_offset if self.store.has_topic(self.topic) else 0

    @property
    def next_offset(self) -> int:
        return self.store.bounds(self.topic, 0).next_offset if self.store.has_topic(self.topic) else 0


class RejectsSink(Sink):
    def __init__(self, rejects: RejectsTopic) -> None:
        self._rejects = rejects
        self._appender = Appender(rejects.store, rejects.topic, TOPIC_CONFIG)

    def open(self, writer: ProducerId | None) -> None:
        self._appender.writer = writer

    def write(self, encoded: pl.DataFrame, sequence: int) -> None:
        self._appender.create()
        self._appender.append(
            Messages(Values.from_lines(encoded.select(*FIELDS).write_ndjson().encode())), sequence, shard=0
        )

    def for_refusals(self, sink_rank: int) -> "RejectsSink":
        """A second sink, with sequence numbers of its own, for the rows that one of the job's sinks refuses."""
        other, writer = RejectsSink(self._rejects), self._appender.writer
        other.open(writer and replace(writer, name=f"{writer.name}-refused-{sink_rank}"))
        return other

    def durability_domain(self) -> object:
        return self._appender.durability_domain()

    def flush(self) -> None:
        self._appender.flush()


def read_rejects(rejects: RejectsTopic, start: int, end: int, max_rows: int) -> Iterator[tuple[pl.DataFrame, int]]:
    """The records between two offsets that have not expired, page by page, each with the offset that it reaches."""
    while start < end:
        try:
            page = rejects.store.read(
                rejects.topic, 0, start, max_messages=max_rows, max_bytes=_PAGE_BYTES, end_offset=end
            )
        except ExpiredError:
            start = min(rejects.first_offset, end)
            yield rejects.no_records, start
            continue
        start = min(page.next_offset, end) if len(page.messages) else end
        yield records_in(page.messages) if len(page.messages) else rejects.no_records, start


def records_in(messages: Messages) -> pl.DataFrame:
    """With each one's `POSITION` and `TIME`."""
    times = (pl.Series(TIME, messages.times, pl.Int64) * 1000).cast(INSTANT)
    records = record_decoder(tuple(FIELDS)).decode(messages.values).frame
    return records.with_columns(pl.Series(POSITION, messages.offsets, pl.Int64), times)


def record_decoder(names: Sequence[str]) -> Decoder:
    fields = tuple(Field(name, name, FIELDS[name]) for name in names)
    return decoder(DecodeOptions(fields, tuple(FIELDS), {"format": "json"}))
