"""Python objects as sources."""

import threading
import zlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from rsqldb_engine.api.errors import PipelineError
from rsqldb_engine.api.graph import column
from rsqldb_engine.api.udf.calling import Called, call_batch, convert, reason_for
from rsqldb_engine.api.udf.types import Fields
from rsqldb_engine.connectors.protocols import DecodedBatch, RawBatch, Shard, Source
from rsqldb_engine.core.batch import INDEX
from rsqldb_engine.core.errors import DataLossError, JobError
from rsqldb_engine.core.step import REASON
from rsqldb_engine.runtime.task_context import system_clock

Records = Sequence[Any] | pl.DataFrame
Emit = Callable[[Any], None]

MAX_WAITING = 50_000
"""Records that a callback has given and the job has not taken. At this many, the callback waits."""
_POLL_US = 10_000


class ListSource(Source):
    """A source over a list.

    A position is a count and the previous record's checksum, which tells a grown list from another.
    """

    name = "a list"
    unit = "rows"

    def __init__(self, records: Records, fields: Fields) -> None:
        self._records = records
        self._fields = fields

    def start_offsets(self) -> Mapping[Shard, tuple[int, int]]:
        return {0: self._position(0)}

    def end_offsets(self) -> Mapping[Shard, tuple[int, int]]:
        return {0: self._position(len(self._records))}

    def read(
        self, shard: Shard, start: tuple[int, int], until: tuple[int, int], max_rows: int, max_bytes: int
    ) -> RawBatch | None:
        if start[0] > len(self._records) or self._position(start[0]) != start:
            text = f"the list does not start with the {start[0]} records that the pipeline has read of it before"
            raise DataLossError(f"{text}; give the pipeline a new name, or produce the records to a topic", until)
        count = min(until[0] - start[0], max_rows)
        return RawBatch(shard, self._position(start[0] + count), count, 0, start[0]) if count > 0 else None

    def decode(self, pieces: Sequence[RawBatch]) -> DecodedBatch:
        start = pieces[0].payload
        return _rows(self._records[start : pieces[-1].end[0]], start, self._fields)

    def backlog(self, shard: Shard, start: tuple[int, int], until: tuple[int, int]) -> int:
        return until[0] - start[0]

    def _position(self, count: int) -> tuple[int, int]:
        if not count:
            return 0, 0
        records = self._records
        last = records.row(count - 1) if isinstance(records, pl.DataFrame) else records[count - 1]
        return count, zlib.crc32(ascii(last).encode())


class CallbackSource(Source):
    """A source that runs `feed` on a thread of its own, and ends when that returns. Nothing can be read twice."""

    name = "a callback"
    unit = "rows"

    def __init__(self, feed: Callable[[Emit], object], fields: Fields) -> None:
        self._fields = fields
        self._waiting: deque[Any] = deque()
        self._taken = 0
        self._room = threading.Condition()
        self._closed = self._ended = False
        self._fault: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=[feed], name="pipeline input", daemon=True)

    def start_offsets(self) -> Mapping[Shard, int]:
        self._thread.start()
        return {0: 0}

    def end_offsets(self) -> Mapping[Shard, int]:
        if self._fault is not None and not self._waiting:
            raise JobError(f"the source of the records raised {reason_for(self._fault)}") from self._fault
        return {0: self._taken + len(self._waiting)}

    def wake_at_us(self) -> int | None:
        return None if self._ended else system_clock() + _POLL_US

    def read(self, shard: Shard, start: int, until: int, max_rows: int, max_bytes: int) -> RawBatch | None:
        records = [self._waiting.popleft() for _ in range(min(until - start, max_rows))]
        self._taken += len(records)
        with self._room:
            self._room.notify_all()
        return RawBatch(shard, self._taken, len(records), 0, records) if records else None

    def decode(self, pieces: Sequence[RawBatch]) -> DecodedBatch:
        records = [record for piece in pieces for record in piece.payload]
        return _rows(records, pieces[-1].end - len(records), self._fields)

    def backlog(self, shard: Shard, start: int, until: int) -> int:
        return until - start

    def close(self) -> None:
        with self._room:
            self._closed = True
            self._room.notify_all()

    def _emit(self, record: Any) -> None:
        if len(self._waiting) >= MAX_WAITING:
            with self._room:
                self._room.wait_for(lambda: self._closed or len(self._waiting) < MAX_WAITING)
        if self._closed or self._ended:
            raise PipelineError("the pipeline takes no more records: it has stopped, or its callback has returned")
        self._waiting.append(record.copy() if type(record) is dict else record)  # Callers like to reuse their dict.

    def _run(self, feed: Callable[[Emit], object]) -> None:
        try:
            feed(self._emit)
            self._ended = True
        except BaseException as error:
            self._fault = error


def _rows(records: Records, start: int, fields: Fields) -> DecodedBatch:
    dtype = pl.Struct(fields)
    if isinstance(records, pl.DataFrame):
        called = call_batch(lambda frame: frame, records, dtype)
    else:
        called = convert(records, dtype)
    if called.values.null_count() > len(called.errors):
        missing = called.values.is_null().arg_true()
        called = Called(called.values, dict.fromkeys(missing, "None is not a record") | called.errors)
    frame = called.values.struct.unnest().rename(column)

    def describe(index: pl.Series) -> pl.DataFrame:
        chosen = records[index].rows(named=True) if isinstance(records, pl.DataFrame) else [records[n] for n in index]
        messages = pl.Series(list(map(ascii, chosen)), dtype=pl.String)
        return pl.DataFrame({"offset": index + start, "message": messages}).with_columns(shard=pl.lit(None, pl.String))

    if not called.errors:
        return DecodedBatch(frame, describe)
    errors = pl.DataFrame({INDEX: np.flatnonzero(called.failed), REASON: called.reasons})
    return DecodedBatch(
        frame.filter(pl.Series(~called.failed)), describe, pl.Series(np.flatnonzero(~called.failed)), errors
    )
