"""Change events under a primary key that need the stored rows: truncations, and updates that leave a value out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import gather, project, stable_order
from rsqldb_engine.core.batch import WRITE_SEQUENCE
from rsqldb_engine.core.step import Step
from rsqldb_engine.operators.common.frames import last_rows, starts_of_runs, where
from rsqldb_engine.operators.common.groups import GroupIndex
from rsqldb_engine.operators.distribution import Distribution
from rsqldb_engine.operators.operator import Operator
from rsqldb_engine.operators.upsert import Upsert
from rsqldb_engine.state.hashing import hash_rows
from rsqldb_engine.state.indexed_state import IndexedState
from rsqldb_engine.state.scope import StateScope


@dataclass(frozen=True)
class EventCompleter:
    """Rewrites a batch of events as plain upserts and deletes. `latest` holds each key's row before the batch."""

    key: Sequence[str]
    deleted: str
    """A Boolean column that is true for a delete, and NULL for a truncation."""
    unavailable: Mapping[str, pl.Expr]
    """For each column that an update may leave out, the test for the placeholder that it then holds."""
    labels: Mapping[str, str]

    def complete(self, events: pl.DataFrame, latest: IndexedState, step: Step) -> pl.DataFrame:
        if WRITE_SEQUENCE in events.columns:
            events = events.sort(WRITE_SEQUENCE, maintain_order=True)
        if events.get_column(self.deleted).has_nulls():
            events = self._expand_truncations(events, latest)
        return self._fill(events, latest, step) if self.unavailable else events

    def _expand_truncations(self, events: pl.DataFrame, latest: IndexedState) -> pl.DataFrame:
        """A truncation becomes a delete for each key that may have a row at that point."""
        parts, start = [], 0
        stored = [project(rows, self.key) for rows in latest.scan()]
        for at in events.get_column(self.deleted).is_null().arg_true():
            earlier = events.slice(start, at - start)
            keys = pl.concat([*stored, project(earlier, self.key)])
            keys = gather(keys, hash_rows(keys, self.key).argsort(kind="stable"))  # A scan's order is not repeatable.
            deletes = gather(events, np.full(keys.height, at)).with_columns(*keys, pl.lit(True).alias(self.deleted))
            parts += [earlier, deletes]
            stored, start = [], at + 1
        return pl.concat([*parts, events.slice(start)], rechunk=True)

    def _fill(self, events: pl.DataFrame, latest: IndexedState, step: Step) -> pl.DataFrame:
        """A placeholder takes the value of its key's row before. An update that finds no such row is rejected."""
        tests = [(test & ~pl.col(self.deleted)).alias(name) for name, test in self.unavailable.items()]
        lacking = events.select(tests)
        is_partial = lacking.select(pl.any_horizontal(pl.all())).to_series().to_numpy()
        if not is_partial.any():
            return events
        groups = GroupIndex.by(events, self.key)
        asking = np.unique(groups.ids[is_partial])
        stored = latest.find(gather(events, groups.first[asking]))
        # The stored rows go first, so that each key's history is one run.
        ids = np.concatenate((asking[stored.probe], groups.ids))
        order = stable_order(ids)
        is_first, places = starts_of_runs(ids[order]), np.arange(len(ids))
        before = np.zeros(len(stored), np.bool_)
        is_delete = np.concatenate((before, events.get_column(self.deleted).to_numpy()))[order]
        is_whole = ~np.concatenate((before, is_partial))[order]
        anchors = np.maximum.accumulate(places * (is_whole | is_first))
        orphans = np.empty(len(ids), np.bool_)
        orphans[order] = ~is_whole & (is_delete | ~is_whole)[anchors]
        orphans = orphans[len(stored) :]
        reason = "Debezium did not send a long value that the update left unchanged, and the table has no row before it"
        step.reject(where(events, orphans), reason, self.labels)
        for column in lacking:
            sources = np.empty(len(ids), np.int64)
            has_value = ~np.concatenate((before, column.to_numpy()))[order]
            sources[order] = order[np.maximum.accumulate(places * has_value)]
            values = pl.concat([stored.rows.get_column(column.name), events.get_column(column.name)])
            events = events.with_columns(values.gather(sources[len(stored) :]))
        return where(events, ~orphans)


@dataclass(kw_only=True, eq=False)
class EventUpsert(Upsert):
    """An `Upsert` of change events, which it completes from its own rows."""

    completer: EventCompleter

    def required_distribution(self) -> Distribution:
        return replace(super().required_distribution(), broadcast_nulls=self.deleted)

    def process_batch(self, batches: Sequence[pl.DataFrame | None], step: Step) -> pl.DataFrame | None:
        (events,) = batches
        assert events is not None
        messages = self.completer.complete(events, self._latest, step)
        return super().process_batch([messages], step) if messages.height else None


@dataclass(kw_only=True, eq=False)
class CompleteEvents(Operator):
    """Completes change events and passes every one on, for a temporal join, which needs each version.

    It keeps each key, with the latest values of the columns that an update may leave out.
    """

    schema: Mapping[str, pl.DataType]
    completer: EventCompleter

    def open(self, state: StateScope) -> None:
        self._stored = {name: self.schema[name] for name in (*self.completer.key, *self.completer.unavailable)}
        self._latest = state.collection("latest", self.completer.key, schema=self._stored)

    def required_distribution(self) -> Distribution:
        return Distribution(keys=[self.completer.key], in_order=[0], broadcast_nulls=self.completer.deleted)

    def process_batch(self, batches: Sequence[pl.DataFrame | None], step: Step) -> pl.DataFrame | None:
        (events,) = batches
        assert events is not None
        events = self.completer.complete(events, self._latest, step)
        if not events.height:
            return None
        last = gather(events, last_rows(GroupIndex.by(events, self.completer.key)))
        self._latest.delete(self._latest.find(last))
        self._latest.insert(where(last, ~last.get_column(self.completer.deleted).to_numpy()))
        return events
