"""The sources of `sys.rejects` and `sys.reject_history`. Each rejects topic is one of their shards."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import polars as pl

from rsqldb_engine.connectors.protocols import DecodedBatch, RawBatch, Shard, Source
from rsqldb_engine.connectors.topic.metadata import Metadata
from rsqldb_engine.connectors.topic.topics import TopicPosition, TopicSource
from rsqldb_engine.core.arrays import frame_of
from rsqldb_engine.core.batch import INDEX, INSTANT
from rsqldb_engine.runtime.rejects.ledger import CLOSED_AT, STATUS, Ledger, closed_rejects, entries_of, is_deleted
from rsqldb_engine.runtime.rejects.rejects import POSITION, TIME, RejectsTopic, record_decoder, records_in


class _RejectsSource(Source):
    def __init__(self, topics: Sequence[RejectsTopic], columns: Mapping[str, str]) -> None:
        """`columns` maps the engine's names to fields."""
        timed = {TIME: Metadata("time", INSTANT)}  # A broker's messages come with their times only on request.
        self._topics = [TopicSource(each.store, each.topic, record_decoder(()), metadata=timed) for each in topics]
        self._ledgers = [Ledger(rejects) for rejects in topics]
        self._columns = columns

    @abstractmethod
    def _rows(self, place: int, records: pl.DataFrame) -> pl.DataFrame:
        """Those of a topic's records that give a row, with their status."""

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
        parts, before = [], 0
        for piece in (piece for piece in pieces if piece.count):
            records = records_in(piece.payload).with_columns(pl.int_range(before, before + piece.count).alias(INDEX))
            parts.append(self._rows(int(piece.shard), records))
            before += piece.count
        rows = pl.concat(parts, rechunk=True)
        frame = frame_of([rows[name].alias(column) for column, name in self._columns.items()], rows.height)
        return DecodedBatch(frame, lambda index: self._topics[0].decode(pieces).describe(index), rows[INDEX])

    def backlog(self, shard: Shard, start: TopicPosition, until: TopicPosition) -> int:
        return self._topics[int(shard)].backlog(0, start, until)

    def flush(self) -> None:
        for topic in self._topics:
            topic.flush()


class OpenRejectsSource(_RejectsSource):
    """A changelog of the open rejects, in which the field `withdrawn` marks a delete."""

    name = "sys.rejects"
    bounded = False

    def _rows(self, place: int, records: pl.DataFrame) -> pl.DataFrame:
        """A delete must repeat its reject's time, which the withdrawal does not have."""
        records, withdrawn = records.with_columns(pl.lit("open").alias(STATUS)), pl.col("withdrawn")
        if not records["withdrawn"].any():
            return records
        keys = entries_of(records.filter(withdrawn))["key"].implode()
        entries = self._ledgers[place].entries(records[POSITION][-1] + 1).filter(pl.col("key").is_in(keys))
        times = closed_rejects(entries).select(pl.col(CLOSED_AT).alias(POSITION), opened=TIME)
        records = records.join(times, on=POSITION, how="left", maintain_order="left")
        records = records.filter(~withdrawn | pl.col("opened").is_not_null())
        return records.with_columns(pl.coalesce("opened", TIME).alias(TIME)).drop("opened")

    def watch(self, wake: Callable[[], None]) -> Callable[[], None]:
        endings = [topic.watch(wake) for topic in self._topics]

        def end() -> None:
            for ending in endings:
                ending()

        return end


class RejectHistorySource(_RejectsSource):
    """All rejects that are not deleted, with the status that they had when it was first read."""

    name = "sys.reject_history"
    bounded = True

    def __init__(self, topics: Sequence[RejectsTopic], columns: Mapping[str, str]) -> None:
        super().__init__(topics, columns)
        self._ends: Mapping[Shard, TopicPosition] | None = None
        self._closed: dict[int, pl.DataFrame] = {}

    def end_offsets(self) -> Mapping[Shard, TopicPosition]:
        if self._ends is None:
            self._ends = super().end_offsets()
        return self._ends

    def _rows(self, place: int, records: pl.DataFrame) -> pl.DataFrame:
        ledger = self._ledgers[place]
        if place not in self._closed:
            self._closed[place] = closed_rejects(ledger.entries(self.end_offsets()[place][1])).select(POSITION, STATUS)
        records = records.filter(~pl.col("withdrawn"), ~is_deleted(ledger.deleted_below))
        records = records.join(self._closed[place], on=POSITION, how="left", maintain_order="left")
        return records.with_columns(pl.col(STATUS).fill_null("open")).filter(pl.col(STATUS) != "deleted")
