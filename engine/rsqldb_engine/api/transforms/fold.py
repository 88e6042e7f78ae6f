"""The operator that folds each group's records into an accumulator, with the user's function."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from rsqldb_engine.api.transforms.apply import accepted, reject
from rsqldb_engine.api.udf.calling import FAULTS, bisect, convert, reason_for
from rsqldb_engine.api.udf.functions import UserFunction, records_of, shown
from rsqldb_engine.api.udf.packing import packer, unpack
from rsqldb_engine.core.arrays import gather, project, stable_order
from rsqldb_engine.core.ordering import SortKey
from rsqldb_engine.core.step import Step
from rsqldb_engine.core.time import Trigger
from rsqldb_engine.operators.common.frames import one_batch, weighted, where
from rsqldb_engine.operators.common.groups import GroupIndex
from rsqldb_engine.operators.distribution import Distribution
from rsqldb_engine.operators.operator import Operator
from rsqldb_engine.state.scope import StateScope

_PACKED = "_packed"

Accumulators = list[bytes | None]
"""Packed, for each group of a batch. None until the group has taken a record."""


@dataclass(kw_only=True, eq=False)
class Fold(Operator):
    """Writes the keys and the accumulator of each group: when it closes or, with no `closing`, as each step changes it.

    The input is append-only. An accumulator is packed after each call, so a call that raises leaves no trace in it.
    """

    keys: Sequence[str]
    function: UserFunction
    initial: bytes | None
    """Packed. With None, a group's first record is its accumulator."""
    output: str
    dtype: pl.DataType
    closing: Trigger | None
    labels: Mapping[str, str]

    def open(self, state: StateScope) -> None:
        if self.closing is None:
            self._groups = state.collection("groups", self.keys)
        else:
            others = [key for key in self.keys if key != self.closing.column]
            self._groups = state.collection("groups", others, SortKey(self.closing.column), order_first=True)

    def required_distribution(self) -> Distribution:
        return Distribution(keys=[self.keys], made=[self.output], in_order=[0], keeps_order=self.closing is not None)

    def process_batch(self, batches: Sequence[pl.DataFrame | None], step: Step) -> pl.DataFrame | None:
        (rows,) = batches
        assert rows is not None
        groups = GroupIndex.by(rows, self.keys)
        keys = gather(project(rows, self.keys), groups.first)
        found = self._groups.find(keys)
        before: Accumulators = [None] * groups.count
        for group, packed in zip(found.probe.tolist(), found.rows[_PACKED] if len(found) else (), strict=True):
            before[group] = packed
        after = before.copy()
        fold = self._fold_batches if self.function.batched else self._fold_records
        reject(rows, fold(shown(rows, self.labels), groups, after), self.labels, step)
        changed = np.array([old != new for old, new in zip(before, after, strict=True)])
        old = found.filter(changed[found.probe])
        new = where(pl.DataFrame([*keys, pl.Series(_PACKED, after, pl.Binary)]), changed)
        self._groups.delete(old)
        self._groups.insert(new)
        if self.closing is not None:
            return None
        changes = one_batch([weighted(old.rows, -1) if len(old) else None, weighted(new, 1)])
        return None if changes is None else self._results(changes, step)

    def on_watermark(self, watermark_us: int, step: Step) -> pl.DataFrame | None:
        if self.closing is None:
            return None
        closed = self._groups.before(self.closing.watermark_lag.threshold(watermark_us, step.now_us))
        self._groups.delete(closed)
        return self._results(closed.rows, step) if len(closed) else None

    def latest_timer_us(self) -> int | None:
        return None if self.closing is None else self.closing.watermark_lag.latest_timer_us(self._groups.highest())

    def _fold_records(self, frame: pl.DataFrame, groups: GroupIndex, packed: Accumulators) -> dict[int, str]:
        function, pack, errors = self.function.call, packer(), {}
        live: dict[int, Any] = {}
        for place, (group, record) in enumerate(zip(groups.ids.tolist(), records_of(frame), strict=True)):
            try:
                if group in live:
                    value = function(live[group], record)
                else:
                    stored = packed[group] or self.initial
                    value = record if stored is None else function(unpack(stored), record)
                packed[group], live[group] = pack(value), value
            except FAULTS as error:
                errors[place] = reason_for(error)
                live.pop(group, None)
        return errors

    def _fold_batches(self, frame: pl.DataFrame, groups: GroupIndex, packed: Accumulators) -> dict[int, str]:
        order, pack = stable_order(groups.ids), packer()
        frame, sizes = gather(frame, order), np.bincount(groups.ids)
        function: Callable[[Any, pl.DataFrame], Any] = self.function.call

        def attempt(group: int, start: int, count: int) -> None:
            stored = packed[group] or self.initial
            assert stored is not None
            packed[group] = pack(function(unpack(stored), frame.slice(start, count)))

        errors: dict[int, str] = {}
        for group, (size, end) in enumerate(zip(sizes.tolist(), sizes.cumsum().tolist(), strict=True)):
            errors |= bisect(partial(attempt, group), size, end - size)
        return {int(order[place]): reason for place, reason in errors.items()}

    def _results(self, groups: pl.DataFrame, step: Step) -> pl.DataFrame:
        called = convert(list(map(unpack, groups[_PACKED].to_list())), self.dtype)
        return accepted(groups.drop(_PACKED).hstack([called.values.alias(self.output)]), called, self.labels, step)
