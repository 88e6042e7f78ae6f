"""The operator that calls the user's functions for each record and timer of a key."""

import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np
import polars as pl

from rsqldb_engine.api.graph import TIME
from rsqldb_engine.api.transforms.apply import accepted, reject
from rsqldb_engine.api.udf.calling import FAULTS, convert, listed, reason_for
from rsqldb_engine.api.udf.context import Context
from rsqldb_engine.api.udf.functions import records_of, shown
from rsqldb_engine.api.udf.packing import packer, unpack
from rsqldb_engine.core.arrays import gather, project, stack
from rsqldb_engine.core.batch import TIMESTAMP
from rsqldb_engine.core.ordering import SortKey
from rsqldb_engine.core.step import Step
from rsqldb_engine.core.time import END_OF_TIME, NO_WATERMARK, WatermarkLag
from rsqldb_engine.operators.common.frames import integers
from rsqldb_engine.operators.common.groups import GroupIndex
from rsqldb_engine.operators.distribution import Distribution
from rsqldb_engine.operators.operator import Operator
from rsqldb_engine.state.scope import StateScope

Handler = Callable[[Any, Context], Any]

_PACKED = "_packed"
_DUE = "_due"
_NOTHING = packer()([None, {}])
"""A key with no state and no timer, which is not stored."""


@dataclass(kw_only=True, eq=False)
class Process(Operator):
    """Writes the keys, `TIME` and each value that a call gives. The input is append-only.

    Under event time a record waits for the watermark, so that calls come in the order of time whatever the batches.
    It keeps those records, each key's state and timers, and the time of each key's first timer.
    """

    schema: Mapping[str, pl.DataType]
    keys: Sequence[str]
    on_record: Handler
    on_timer: Handler | None
    watermark_lag: WatermarkLag
    epoch: datetime
    """With a zone if the user's times have one."""
    output: str
    dtype: pl.DataType
    labels: Mapping[str, str]

    def open(self, state: StateScope) -> None:
        keys = {key: self.schema[key] for key in self.keys}
        self._states = state.collection("states", self.keys, schema={**keys, _PACKED: pl.Binary(), _DUE: pl.Int64()})
        self._alarms = state.collection("alarms", self.keys, SortKey(_DUE), order_first=True)
        self._waiting = state.collection("waiting", (), SortKey(TIME), order_first=True)
        self._latest_us = state.value("latest_us", NO_WATERMARK)
        self._arrived: pl.DataFrame | None = None

    def required_distribution(self) -> Distribution:
        latest = None if self.watermark_lag.processing_time else (TIME, self._hear_latest)
        return Distribution(keys=[self.keys], made=[TIME, self.output], in_order=[0], hear_latest=latest)

    def process_batch(self, batches: Sequence[pl.DataFrame | None], step: Step) -> pl.DataFrame | None:
        (rows,) = batches
        assert rows is not None
        if self.watermark_lag.processing_time:
            self._arrived = rows.hstack([pl.Series(TIME, np.full(rows.height, step.now_us)).cast(TIMESTAMP)])
        else:
            self._waiting.insert(project(rows, list(self.schema)))
            self._hear_latest(int(integers(rows, TIME).max()))  # While they wait, they may move to several workers.
        return None

    def on_watermark(self, watermark_us: int, step: Step) -> pl.DataFrame | None:
        threshold_us = self.watermark_lag.threshold(watermark_us, step.now_us)
        # A record at the threshold need not wait: all that can still come is after it, by time or by arrival.
        ready, ringing = self._waiting.before(threshold_us + 1), self._alarms.before(threshold_us)
        rows, self._arrived = ready.rows if len(ready) else self._arrived, None
        self._waiting.delete(ready)
        wanted = [project(part, [*self.keys]) for part in (rows, ringing.rows) if part is not None and part.height]
        if not wanted:
            return None
        groups = GroupIndex.by(both := stack(wanted), self.keys)
        keys = gather(both, groups.first)
        turn = self._load(keys)
        if rows is not None:
            times = integers(rows, TIME).tolist()
            self._hear_latest(times[-1])
            errors = turn.take(groups.ids[: rows.height].tolist(), times, records_of(shown(rows, self.labels)))
            reject(rows, errors, self.labels, step)
        # Smaller batches would have fired the timers up to the last watermark before the input ended.
        last_us = max(self._latest_us.get(), self.watermark_lag.threshold(step.watermark_us, step.now_us))
        turn.fire(threshold_us, last_us if threshold_us == END_OF_TIME else END_OF_TIME)
        self._store(keys, turn)
        return self._outputs(keys, turn, step)

    def wake_at_us(self) -> int | None:
        return self.watermark_lag.wake_at_us(self._alarms.lowest()) if self.watermark_lag.processing_time else None

    def latest_timer_us(self) -> int | None:
        times = [at_us for at_us in (self._waiting.highest(), self._alarms.highest()) if at_us is not None]
        return self.watermark_lag.latest_timer_us(max(times, default=None))

    def _hear_latest(self, time_us: int) -> None:
        self._latest_us.set(max(self._latest_us.get(), time_us))

    def _load(self, keys: pl.DataFrame) -> "_Turn":
        """Take the keys out of the state."""
        found = self._states.find(keys)
        self._states.delete(found)
        self._alarms.delete(self._alarms.find(found.rows.drop_nulls(_DUE)))
        named = records_of(shown(keys, {key: self.labels[key] for key in self.keys}))
        turn = _Turn([Context(key, self.epoch) for key in named], self.on_record, self.on_timer)
        for group, packed in zip(found.probe.tolist(), found.rows[_PACKED].to_list(), strict=True):
            turn.restore(group, packed)
        return turn

    def _store(self, keys: pl.DataFrame, turn: "_Turn") -> None:
        due = pl.Series(_DUE, [min(each._timers.values(), default=None) for each in turn.contexts], pl.Int64)
        packed = pl.Series(_PACKED, [None if each == _NOTHING else each for each in turn.packed], pl.Binary)
        rows = keys.hstack([packed, due])
        self._states.insert(rows.drop_nulls(_PACKED))
        self._alarms.insert(project(rows, [*self.keys, _DUE]).drop_nulls(_DUE))

    def _outputs(self, keys: pl.DataFrame, turn: "_Turn", step: Step) -> pl.DataFrame | None:
        if turn.timer_errors:
            groups, reasons = zip(*turn.timer_errors, strict=True)
            reject(gather(keys, np.array(groups)), dict(enumerate(reasons)), self.labels, step)
        if not turn.outputs:
            return None
        groups, times, values = zip(*turn.outputs, strict=True)
        called = convert(values, self.dtype)
        columns = [pl.Series(TIME, times, pl.Int64).cast(TIMESTAMP), called.values.alias(self.output)]
        return accepted(gather(keys, np.array(groups)).hstack(columns), called, self.labels, step)


class _Turn:
    """One step's calls. A key's state is packed after each, so a call that raises leaves no trace."""

    def __init__(self, contexts: list[Context], on_record: Handler, on_timer: Handler | None) -> None:
        self.contexts = contexts
        self.packed = [_NOTHING] * len(contexts)
        self.outputs: list[tuple[int, int, Any]] = []
        self.timer_errors: list[tuple[int, str]] = []
        self._on_record = on_record
        self._on_timer = on_timer
        self._pack = packer()
        self._timers: list[tuple[int, int, str]] = []
        """A heap of time, key and name. Those that were replaced or cancelled stay until their time."""

    def restore(self, group: int, packed: bytes) -> None:
        context = self.contexts[group]
        self.packed[group] = packed
        context.state, context._timers = unpack(packed)
        self._schedule(group)

    def take(self, groups: list[int], times: list[int], records: Iterable[Any]) -> dict[int, str]:
        errors = {}
        for place, (group, time_us, record) in enumerate(zip(groups, times, records, strict=True)):
            if self._timers and self._timers[0][0] < time_us:
                self.fire(time_us, END_OF_TIME)
            if reason := self._call(self._on_record, record, group, time_us):
                errors[place] = reason
        return errors

    def fire(self, below_us: int, last_us: int) -> None:
        """A timer from `last_us` on cannot set another, or one that repeats would never let the input end."""
        while self._timers and self._timers[0][0] < below_us:
            time_us, group, name = heapq.heappop(self._timers)
            context = self.contexts[group]
            if context._timers.get(name) != time_us:
                continue
            del context._timers[name]
            self.packed[group] = self._pack([context.state, context._timers])
            if reason := self._call(lambda name, context: self._ring(name, context, last_us), name, group, time_us):
                self.timer_errors.append((group, f"in a timer: {reason}"))

    def _ring(self, name: str, context: Context, last_us: int) -> Any:
        assert self._on_timer is not None
        before = context._timers.copy()
        values = listed(self._on_timer(name, context))
        new = [each for each, at_us in context._timers.items() if before.get(each) != at_us]
        if any(context._timers[each] == context._time_us for each in new):
            raise ValueError("a timer can set another only for a later time")
        for each in new if context._time_us >= last_us else ():
            del context._timers[each]
        return values

    def _call(self, handler: Handler, argument: Any, group: int, time_us: int) -> str | None:
        context = self.contexts[group]
        context._time_us = time_us
        try:
            values = listed(handler(argument, context))
            if values is not None and not isinstance(values, list):
                raise TypeError("the function must yield its results, or return a list of them or None")
            if context._timers and self._on_timer is None:
                raise ValueError("a timer was set, but process was given no on_timer")
            self.packed[group] = self._pack([context.state, context._timers])
        except FAULTS as error:
            self.restore(group, self.packed[group])
            return reason_for(error)
        self._schedule(group)
        if values:
            self.outputs += [(group, time_us, value) for value in values]
        return None

    def _schedule(self, group: int) -> None:
        """A key's first timer is enough: each call, that of a timer too, schedules the next."""
        if timers := self.contexts[group]._timers:
            name = min(timers, key=lambda name: (timers[name], name))
            heapq.heappush(self._timers, (timers[name], group, name))
