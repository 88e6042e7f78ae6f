"""The operator that turns upserts by primary key into an updating stream. Flink calls it ChangelogNormalize."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import gather, project
from rsqldb_engine.core.step import Step
from rsqldb_engine.operators.common.emitted_rows import SequenceGenerator
from rsqldb_engine.operators.common.frames import last_rows, one_batch, same_rows, weighted, where, with_column
from rsqldb_engine.operators.common.groups import GroupIndex
from rsqldb_engine.operators.common.write_order import WriteOrder
from rsqldb_engine.operators.distribution import Distribution
from rsqldb_engine.operators.operator import Operator
from rsqldb_engine.state.scope import StateScope


@dataclass(kw_only=True, eq=False)
class Upsert(Operator):
    """Turns append-only messages into an updating stream of the latest row for each key. NULL is a key too.

    The latest is the one written last, whichever shard it is read from first. It keeps that row,
    until a message deletes the key or the time to live ends.
    """

    schema: Mapping[str, pl.DataType]
    key: Sequence[str]
    deleted: str
    """A Boolean column, outside the schema, which is true for a delete."""
    arrival: str | None
    """A new column that numbers the messages as they came."""
    ttl_us: int | None

    def open(self, state: StateScope) -> None:
        stored = {**self.schema, **({} if self.arrival is None else {self.arrival: pl.Int64()})}
        self._latest = state.collection("latest", self.key, schema=stored, ttl_us=self.ttl_us)
        self._sequence = SequenceGenerator(state)
        self._write_order = WriteOrder(state, self.schema, self.key, self.ttl_us)

    def required_distribution(self) -> Distribution:
        return Distribution(keys=[self.key], in_order=[0], keeps_order=False, arrival=self.arrival)

    def process_batch(self, batches: Sequence[pl.DataFrame | None], step: Step) -> pl.DataFrame | None:
        (messages,) = batches
        assert messages is not None
        messages = self._write_order.newer(messages, self.deleted)
        return self._apply(messages, step) if messages.height else None

    def _apply(self, messages: pl.DataFrame, step: Step) -> pl.DataFrame | None:
        last = np.zeros(messages.height, np.bool_)
        last[last_rows(GroupIndex.by(messages, self.key))] = True
        rows = project(messages, list(self.schema))
        if self.arrival is not None:
            rows = with_column(rows, self.arrival, self._sequence.take(rows.height))
        rows = where(rows, last)
        present = ~messages.get_column(self.deleted).fill_null(False).to_numpy()[last]
        old = self._latest.find(rows)
        unchanged = np.zeros(rows.height, np.bool_)
        if len(old) and self.arrival is None:
            unchanged[old.probe] = present[old.probe] & same_rows(old.rows, gather(rows, old.probe), self.schema)
        removed, added = old.filter(~unchanged[old.probe]), where(rows, present & ~unchanged)
        if self.ttl_us is None:
            self._latest.delete(removed)
            self._latest.insert(added)
        else:  # A message that changes nothing still renews its row.
            self._latest.delete(old)
            self._latest.insert(where(rows, present))
        return one_batch([weighted(removed.rows, -1), weighted(added, 1)])
