"""The topic that rejects go to, as JSON, and how to read it back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import polars as pl

from rsqldb_engine.connectors.protocols import DecodedBatch, ProducerId, RawBatch, Shard, Sink, Source
from rsqldb_engine.connectors.topic.topics import Appender, TopicPosition, TopicSource
from rsqldb_engine.formats.protocols import DecodeOptions, Field
from rsqldb_engine.formats.registry import decoder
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
}
"""A withdrawal repeats the reject that it takes back. `reader` says which of the job's sources of that name read the
message, if nothing else came of it, so that it can be redone."""

_LATEST_RECORDS = 20_000
_PAGE_BYTES = 16 << 20


@dataclass(frozen=True)
class RejectsTopic:
    """The dead-letter topic. It is created at the first reject, and any number of jobs may share it."""

    store: JobStore
    topic: str

    @property
    def next_offset(self) -> int:
        return self.store.bounds(self.topic, 0).next_offset if self.store.has_topic(self.topic) else 0


class RejectsSink(Sink):
    def __init__(self, rejects: RejectsTopic) -> None:
        self._rejects = rejects
        self._appender = Appender(rejects.store, rejects.topic, TopicConfig(max_message_bytes=MAX_MESSAGE_BYTES))

    def open(self, writer: ProducerId | None) -> None:
        self._appender.writer = writer

    def write(self, encoded: pl.DataFrame, sequence: int) -> None:
        self._appender.create()
        self._appender.append(Messages(Values.from_lines(encoded.write_ndjson().encode())), sequence, shard=0)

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
    """The records between two offsets, page by page, each with the offset that it reaches."""
    records = decoder(DecodeOptions(tuple(Field(name, name, dtype) for name, dtype in FIELDS.items()), tuple(FIELDS)))
    while start < end:
        page = rejects.store.read(rejects.topic, 0, start, max_messages=max_rows, max_bytes=_PAGE_BYTES, end_offset=end)
        start = min(page.next_offset, end) if len(page.messages) else end
        yield records.decode(page.messages.values).frame, start


def latest_rejects(rejects: RejectsTopic, job: str) -> pl.DataFrame:
    """A job's records among the topic's latest, withdrawals included."""
    end = rejects.next_offset
    pages = read_rejects(rejects, max(end - _LATEST_RECORDS, 0), end, _LATEST_RECORDS)
    shortened = (records.filter(job=job).with_columns(pl.col("message").str.head(1000)) for records, _ in pages)
    return pl.concat([pl.DataFrame(schema=FIELDS), *shortened])


def rejects_source(topics: Sequence[RejectsTopic], columns: Mapping[str, str], deleted: str | None) -> Source:
    """The rejects of all the topics. `columns` maps the engine's names to fields; `deleted` marks withdrawals."""
    wanted = {**columns, deleted: "withdrawn"} if deleted else columns
    fields = tuple(Field(name, column, FIELDS[name]) for column, name in wanted.items())
    records = decoder(DecodeOptions(fields, tuple(FIELDS), {"format": "json"}))
    return _RejectsSource([TopicSource(rejects.store, rejects.topic, records) for rejects in topics])


class _RejectsSource(Source):
    """Each topic is one shard."""

    name = "sys.rejects"
    bounded = False

    def __init__(self, topics: Sequence[TopicSource]) -> None:
        self._topics = topics

    def start_offsets(self) -> Mapping[Shard, TopicPosition]:
        return {place: at for place, topic in enumerate(self._topics) for at in topic.start_offsets().values()}

    def end_offsets(self) -> Mapping[Shard, TopicPosition]:
        return {place: at for place, topic in enumerate(self._topics) for at in topic.end_offsets().values()}

    def read(
        self, shard: Shard, start: TopicPosition, until: TopicPosition, max_rows: int, max_bytes: int
    ) -> RawBatch | None:
        piece = self._topics[int(shard)].read(0, start, until, max_rows, max_bytes)
        return piece and replace(piece, shard=shard)

    def decode(self, pieces: Sequence[RawBatch]) -> DecodedBatch:
        return self._topics[0].decode(pieces)

    def backlog(self, shard: Shard, start: TopicPosition, until: TopicPosition) -> int:
        return self._topics[int(shard)].backlog(0, start, until)

    def watch(self, wake: Callable[[], None]) -> Callable[[], None]:
        endings = [topic.watch(wake) for topic in self._topics]

        def end() -> None:
            for ending in endings:
                ending()

        return end

    def flush(self) -> None:
        for topic in self._topics:
            topic.flush()
