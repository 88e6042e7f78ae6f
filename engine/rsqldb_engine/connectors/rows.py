"""A source of constant rows."""

from collections.abc import Mapping, Sequence

import polars as pl

from rsqldb_engine.connectors.protocols import DecodedBatch, RawBatch, Shard, Source


class RowsSource(Source):
    unit = "rows"

    def __init__(self, frame: pl.DataFrame, name: str = "VALUES") -> None:
        self.name = name
        self._frame = frame

    def start_offsets(self) -> Mapping[Shard, int]:
        return {0: 0}

    def end_offsets(self) -> Mapping[Shard, int]:
        return {0: self._frame.height}

    def read(self, shard: Shard, start: int, until: int, max_rows: int, max_bytes: int) -> RawBatch | None:
        count = min(until - start, max_rows)
        return RawBatch(shard, start + count, count, 0, start) if count > 0 else None

    def decode(self, pieces: Sequence[RawBatch]) -> DecodedBatch:
        start = pieces[0].payload

        def describe(index: pl.Series) -> pl.DataFrame:
            unknown = pl.lit(None, pl.String)
            return pl.select(shard=unknown, offset=index + start + 1, message=unknown)

        return DecodedBatch(self._frame.slice(start, pieces[-1].end - start), describe)

    def backlog(self, shard: Shard, start: int, until: int) -> int:
        return until - start
