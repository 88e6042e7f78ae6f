"""The operator that turns a changelog of inserts and deletes of whole rows into an updating stream."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import Indices, Mask, gather, project, stable_order
from rsqldb_engine.core.batch import WRITE_SEQUENCE
from rsqldb_engine.core.step import Step
from rsqldb_engine.operators.common.emitted_rows import SERIAL, EmittedRows, SequenceGenerator
from rsqldb_engine.operators.common.frames import (
    count_in,
    one_batch,
    places_in,
    places_within,
    starts_of_runs,
    uncancelled,
    weighted,
    where,
    with_column,
)
from rsqldb_engine.operators.common.groups import GroupIndex
from rsqldb_engine.operators.distribution import Distribution
from rsqldb_engine.operators.operator import Operator
from rsqldb_engine.state.scope import StateScope


@dataclass(kw_only=True, eq=False)
class Changelog(Operator):
    """Turns append-only rows, each marked as deleted or not, into an updating stream.

    A delete takes the oldest equal row, and is rejected if there is none at that point. The operator keeps every row
    until it is deleted.
    """

    schema: Mapping[str, pl.DataType]
    deleted: str
    """A Boolean column, outside the schema, which is true for a delete and NULL for a truncation."""
    arrival: str | None
    """A new column that numbers the messages as they came."""
    labels: Mapping[str, str]
    carried: Collection[str] = ()
    """Columns in which a delete need not equal its row, such as the time of the event."""

    @property
    def _compared(self) -> list[str]:
        return [name for name in self.schema if name not in self.carried]

    def open(self, state: StateScope) -> None:
        self._emitted = EmittedRows(state, self._compared)
        self._sequence = SequenceGenerator(state)

    def required_distribution(self) -> Distribution:
        return Distribution(
            keys=[self._compared], in_order=[0], keeps_order=False, arrival=self.arrival, broadcast_nulls=self.deleted
        )

    def process_batch(self, batches: Sequence[pl.DataFrame | None], step: Step) -> pl.DataFrame | None:
        (messages,) = batches
        assert messages is not None
        if WRITE_SEQUENCE in messages.columns:
            messages = messages.sort(WRITE_SEQUENCE, maintain_order=True)
        if not messages.get_column(self.deleted).has_nulls():
            return self._apply(messages, step)
        parts, start = [], 0
        for at in messages.get_column(self.deleted).is_null().arg_true():
            parts += [self._apply(messages.slice(start, at - start), step), self._truncate()]
            start = at + 1
        changes = one_batch([*parts, self._apply(messages.slice(start), step)])
        return None if changes is None else one_batch([where(changes, uncancelled(changes))])

    def _truncate(self) -> pl.DataFrame | None:
        if (rows := one_batch(self._emitted.entries.scan())) is None:
            return None
        self._emitted.entries.keep_only(lambda block: np.zeros(block.height, np.bool_))
        return self._removals(rows.sort(SERIAL))

    def _apply(self, messages: pl.DataFrame, step: Step) -> pl.DataFrame | None:
        if not messages.height:
            return None
        rows = project(messages, list(self.schema))
        serials = self._sequence.take(rows.height)
        deletes = messages.get_column(self.deleted).to_numpy()
        removed, adds = self._delete(messages, deletes, step) if deletes.any() else (None, ~deletes)
        added = where(rows, adds)
        self._emitted.add(added, serials[adds])
        if self.arrival is not None:
            added = with_column(added, self.arrival, serials[adds])
        return one_batch([removed, weighted(added, 1)])

    def _delete(self, messages: pl.DataFrame, deletes: Mask, step: Step) -> tuple[pl.DataFrame | None, Mask]:
        """Apply the deletes. Return the removals of earlier steps' rows, and which of this batch's rows are left."""
        groups = GroupIndex.by(messages, self._compared)
        wanted = count_in(groups, deletes)
        (asking,) = wanted.nonzero()
        stored = self._emitted.entries.find(gather(messages, groups.first[asking]), first=wanted[asking])
        owners = asking[stored.probe]
        held = np.bincount(owners, minlength=groups.count)
        unfounded = _overdrawn(groups, deletes, held)
        step.reject(where(messages, unfounded), "the message deletes a row that is not there", self.labels)
        wanted -= count_in(groups, unfounded)
        # Without arrival numbers equal rows are alike, and it is less work downstream if the batch's own go first.
        are_alike = self.arrival is None and not self.carried
        cancelled = np.minimum(wanted, count_in(groups, ~deletes)) if are_alike else np.maximum(wanted - held, 0)
        stored = stored.filter(places_within(owners) < (wanted - cancelled)[owners])
        self._emitted.entries.delete(stored)
        adds = ~deletes & (places_in(groups, ~deletes) >= cancelled[groups.ids])
        return self._removals(stored.rows) if len(stored) else None, adds

    def _removals(self, stored: pl.DataFrame) -> pl.DataFrame:
        removed = project(stored, list(self.schema))
        if self.arrival is not None:
            removed = removed.hstack([stored.get_column(SERIAL).alias(self.arrival)])
        return weighted(removed, -1)


def _overdrawn(groups: GroupIndex, deletes: Mask, held: Indices) -> Mask:
    """The deletes that find their row's balance at zero: those that take its running sum to a new low below zero."""
    order = stable_order(groups.ids)
    ids, moves = groups.ids[order], np.where(deletes[order], -1, 1)
    sums = moves.cumsum()
    balances = held[ids] + sums - (sums - moves)[starts_of_runs(ids)][ids]
    # Each group is shifted below all that precede it, so that one running minimum serves them all.
    shifts = ids * (len(ids) + 1)
    lows = np.minimum.accumulate(np.minimum(balances, 0) - shifts)
    overdrawn = np.empty(len(ids), np.bool_)
    overdrawn[order] = starts_of_runs(lows) & (balances < 0)
    return overdrawn
