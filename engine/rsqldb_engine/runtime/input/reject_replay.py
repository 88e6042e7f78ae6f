"""Replays a job's rejected messages.

A job keeps one more position: in the rejects topic. A step that moves it reads the job's rejects there, fetches their
messages from the sources, and withdraws those rejects with its own output. So each is replayed once, through any crash,
and what is rejected again lies ahead of the position.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import polars as pl

from rsqldb_engine.connectors.protocols import DecodedBatch, Position, RawBatch, Shard, Source
from rsqldb_engine.connectors.rows import RowsSource
from rsqldb_engine.connectors.topic.topics import TopicSource
from rsqldb_engine.core.arrays import project
from rsqldb_engine.core.batch import INDEX
from rsqldb_engine.core.errors import DataLossError, JobError
from rsqldb_engine.core.step import REASON, Step
from rsqldb_engine.runtime.input.source_reader import SourceReader
from rsqldb_engine.runtime.input.watermarks import marked
from rsqldb_engine.runtime.options import JobOptions
from rsqldb_engine.runtime.rejects import ledger
from rsqldb_engine.runtime.rejects.reject_records import MAX_MESSAGE_CHARS, readers_of
from rsqldb_engine.runtime.rejects.rejects import FIELDS, POSITION, RejectsTopic, read_rejects
from rsqldb_engine.runtime.step_record import RejectReplay

_OFFSET, _LATEST = "_offset", "_latest"
_FETCHED_ROWS, _FETCHED_BYTES = 100_000, 16 << 20


@dataclass(frozen=True)
class ReplayedRejects:
    redo: RejectReplay
    rows: Sequence[DecodedBatch | None]
    withdrawals: pl.DataFrame


@dataclass(frozen=True)
class _Found:
    """Some messages of a shard. Rows and errors name theirs by `_OFFSET`."""

    messages: pl.DataFrame
    rows: pl.DataFrame
    errors: pl.DataFrame | None


class RejectReplayer:
    def __init__(
        self,
        job: str,
        rejects: RejectsTopic,
        readers: Sequence[SourceReader],
        options: JobOptions,
        position: int | None,
    ) -> None:
        self.position = position
        """None before the job's first step."""
        self._job = job
        self._rejects = rejects
        self._feeds = readers
        self._options = options
        self._deleted_below: int | None = None
        self._readers = readers_of([reader.source.name for reader in readers])
        self._is_before_start = self._before_start() if position is None else None
        if position is not None and any(reader.offsets.mute for reader in readers):
            self._leave_out_of_rebuild(position)

    @property
    def waiting(self) -> bool:
        return self.position is not None and self.position < self._options.replay_until

    def begin(self) -> RejectReplay | None:
        """Earlier rejects under the job's name are superseded, as they are of input that it has yet to read."""
        if self.position is not None:
            return None
        if not all(isinstance(reader.source, RowsSource) for reader in self._feeds):  # Each INSERT ... VALUES is a job.
            ledger.supersede(self._rejects, self._job, unless=self._is_before_start)
        self.position = self._rejects.next_offset
        return RejectReplay(self.position, self.position)

    def take(self, step: Step) -> ReplayedRejects:
        assert self.position is not None
        records, end = next(self._records(self.position, self._options.replay_until, self._options.max_rows))
        return self._redo(self.position, end, records, step)

    def take_again(self, redo: RejectReplay, step: Step) -> ReplayedRejects | None:
        self.position = redo.end
        if not redo.messages:
            return None
        records = pl.concat(records for records, _ in self._records(redo.start, redo.end, _FETCHED_ROWS))
        redone = self._redo(redo.start, redo.end, records, step)
        if redone.redo != redo and not self._options.skip_expired:
            raise DataLossError("some of the rejected messages that the job was replaying are gone", None)
        return redone

    def _before_start(self) -> pl.Expr:
        """The rejects of a topic's messages from before the point to which the job was rewound."""
        earlier = [
            (pl.col("source") == reader.source.name) & (pl.col("shard") == str(shard)) & (pl.col("offset") < at[1])
            for reader in self._feeds
            if isinstance(reader.source, TopicSource)
            for shard, at in (reader.offsets.mute or reader.offsets).positions.items()
        ]
        return pl.any_horizontal(False, *earlier)

    def _records(self, start: int, end: int, max_rows: int) -> Iterator[tuple[pl.DataFrame, int]]:
        if self._deleted_below is None:
            self._deleted_below = ledger.deleted_below(
                self._rejects, self._job, start, max(end, self._options.replay_until)
            )
        for records, reached in read_rejects(self._rejects, start, end, max_rows):
            is_own = (pl.col("job") == self._job) & pl.col("reader").is_not_null() & ~pl.col("withdrawn")
            yield records.filter(is_own, pl.col(POSITION) >= self._deleted_below).select(*FIELDS), reached

    def _of_source(self, records: pl.DataFrame, rank: int) -> pl.DataFrame:
        return records.filter(source=self._feeds[rank].source.name, reader=self._readers[rank])

    def _leave_out_of_rebuild(self, position: int) -> None:
        """Rebuilding state skips the messages in `sys.rejects`, even if they could now be read.

        They would count twice.
        """
        pages = self._records(position, self._rejects.next_offset, _FETCHED_ROWS)
        parts = [records.select("source", "reader", "shard", "offset") for records, _ in pages]
        for rank, reader in enumerate(self._feeds if parts else ()):
            if (places := self._of_source(pl.concat(parts), rank)).height:
                reader.sift_rebuilt = partial(_without, places.select("shard", "offset").unique())

    def _redo(self, start: int, end: int, records: pl.DataFrame, step: Step) -> ReplayedRejects:
        rows: list[DecodedBatch | None] = []
        counts, taken = [], [records.clear()]
        for rank, reader in enumerate(self._feeds):
            own, found = self._of_source(records, rank), {}
            for shard, at in reader.offsets.shards.items():
                wanted = own.filter(shard=str(shard))
                if wanted.height and (fetched := _fetch(reader, shard, wanted, at.position)):
                    found[shard] = fetched
                    taken.append(wanted.filter(pl.col("offset").is_in(fetched.messages["offset"].implode())))
            pieces = [RawBatch(shard, None, each.messages.height, 0, None) for shard, each in found.items()]
            counts.append(sum(piece.count for piece in pieces))
            decoded = _as_rows(list(found.values())) if found else None
            rows.append(
                decoded
                and marked(reader.node, rank, decoded, pieces, reader.offsets, reader.offsets.watermark_us, step)
            )
        self.position = end
        return ReplayedRejects(
            RejectReplay(start, end, tuple(counts)), rows, pl.concat(taken).with_columns(withdrawn=True)
        )


def _without(places: pl.DataFrame, rows: DecodedBatch) -> DecodedBatch:
    def is_kept(index: pl.Series) -> pl.Series:
        known = rows.describe(index).select("shard", "offset")
        found = known.join(places.with_columns(rejected=True), on=known.columns, how="left", maintain_order="left")
        return found["rejected"].is_null()

    kept = is_kept(index := _index_of(rows))
    errors = None if rows.errors is None else rows.errors.filter(is_kept(rows.errors[INDEX]))
    frame = rows.frame.filter(kept) if rows.frame.width else pl.DataFrame(height=int(kept.sum()))
    return replace(rows, frame=frame, index=index.filter(kept), errors=errors)


def _index_of(rows: DecodedBatch) -> pl.Series:
    return pl.int_range(rows.frame.height, eager=True) if rows.index is None else rows.index


def _fetch(reader: SourceReader, shard: Shard, wanted: pl.DataFrame, until: Position) -> _Found | None:
    """Those of the wanted messages that are still there. An upsert that a later one has replaced gives no row."""
    key, offsets = list(reader.node.key), wanted["offset"].sort()
    texts = wanted.select("offset", rejected="message").unique("offset")
    messages, errors, chosen = [], [], None
    for piece in _pieces(reader.source, shard, offsets[0], until):
        rows = reader.source.decode([piece])
        described = rows.describe(pl.int_range(piece.count, eager=True))
        is_same = pl.col("message").is_null() | (pl.col("message").str.head(MAX_MESSAGE_CHARS) == pl.col("rejected"))
        messages.append(described.join(texts, on="offset", maintain_order="left").filter(is_same).drop("rejected"))
        is_wanted = pl.col(_OFFSET).is_in(messages[-1]["offset"].implode())
        placed = pl.DataFrame([*rows.frame, described["offset"].gather(_index_of(rows)).alias(_OFFSET)])
        chosen = placed.filter(is_wanted) if chosen is None else pl.concat([chosen, placed.filter(is_wanted)])
        if rows.errors is not None:
            at = described["offset"].gather(rows.errors[INDEX]).alias(_OFFSET)
            errors.append(pl.DataFrame([at, rows.errors[REASON]]).filter(is_wanted))
        if key:
            chosen = _unreplaced(chosen, placed, key)
        elif described["offset"][-1] >= offsets[-1]:
            break
    if chosen is None or not any(part.height for part in messages):
        return None
    return _Found(pl.concat(messages), chosen, pl.concat(errors) if errors else None)


def _unreplaced(chosen: pl.DataFrame, later: pl.DataFrame, key: list[str]) -> pl.DataFrame:
    latest = later.group_by(key).agg(pl.col(_OFFSET).max().alias(_LATEST))
    joined = chosen.join(latest, on=key, how="left", nulls_equal=True, maintain_order="left")
    return joined.filter(pl.col(_LATEST).fill_null(-1) <= pl.col(_OFFSET)).drop(_LATEST)


def _pieces(source: Source, shard: Shard, offset: int, until: Position) -> Iterator[RawBatch]:
    try:
        position = source.locate(shard, offset=offset)
    except JobError:  # A file finds a line only from its beginning.
        position = source.earliest_offset(shard)
    with suppress(DataLossError):
        while position != until and (piece := source.read(shard, position, until, _FETCHED_ROWS, _FETCHED_BYTES)):
            position = piece.end
            if piece.count:
                yield piece


def _as_rows(shards: Sequence[_Found]) -> DecodedBatch:
    frames, errors, before = [], [], 0
    for found in shards:
        offsets = found.messages["offset"]
        frames.append(_numbered(found.rows, offsets, before))
        if found.errors is not None:
            errors.append(_numbered(found.errors, offsets, before).select(INDEX, REASON))
        before += len(offsets)
    rows, messages = pl.concat(frames, rechunk=True), pl.concat(found.messages for found in shards)
    frame = project(rows, [name for name in rows.columns if name != INDEX])
    return DecodedBatch(frame, lambda index: messages[index], rows[INDEX], pl.concat(errors) if errors else None)


def _numbered(frame: pl.DataFrame, offsets: pl.Series, before: int) -> pl.DataFrame:
    index = offsets.search_sorted(frame[_OFFSET]).cast(pl.Int64) + before
    return frame.with_columns(index.alias(INDEX)).drop(_OFFSET)
