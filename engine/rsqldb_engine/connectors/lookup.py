"""A table that a join asks for the rows of some keys, in place of reading all of it."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence

import polars as pl

from rsqldb_engine.connectors.protocols import DecodedBatch, Position, RawBatch, Shard, Source
from rsqldb_engine.core.step import Step


class LookupSource(Source):
    """As a source it has no shards. The job still attaches, closes and releases it like any other."""

    @abstractmethod
    def look_up(self, keys: pl.DataFrame, step: Step) -> pl.DataFrame:
        """All the rows that have one of these distinct keys, and perhaps others. With no key columns, all rows.

        A step that is replayed asks the same questions in the same order, and must get the same answers.
        """

    def start_offsets(self) -> Mapping[Shard, Position]:
        return {}

    def end_offsets(self) -> Mapping[Shard, Position]:
        return {}

    def read(self, shard: Shard, start: Position, until: Position, max_rows: int, max_bytes: int) -> RawBatch | None:
        return None

    def decode(self, pieces: Sequence[RawBatch]) -> DecodedBatch:
        raise AssertionError("a lookup table gives no messages")

    def backlog(self, shard: Shard, start: Position, until: Position) -> int:
        return 0
