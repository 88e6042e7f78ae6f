"""The transformations of keyed streams: aggregates by key or by key and window, and `process`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

import polars as pl

from rsqldb_engine.api.errors import PipelineError
from rsqldb_engine.api.graph import TIME, StreamInfo, StreamTime, column
from rsqldb_engine.api.transforms.aggregates import Summary
from rsqldb_engine.api.transforms.fold import Fold
from rsqldb_engine.api.transforms.process import Process
from rsqldb_engine.api.transforms.records import applied
from rsqldb_engine.api.udf.functions import UserFunction, plain_function, result_type
from rsqldb_engine.api.udf.types import Fields, fields_of
from rsqldb_engine.core.batch import TIMESTAMP
from rsqldb_engine.core.time import Trigger, WatermarkLag
from rsqldb_engine.core.windows import Windows
from rsqldb_engine.formats.text.types import instance
from rsqldb_engine.operators.aggregates.calls import AggregateCall
from rsqldb_engine.operators.aggregates.grouped import Aggregate
from rsqldb_engine.operators.aggregates.windowed.panes import PaneAggregate
from rsqldb_engine.operators.aggregates.windowed.sessions import SessionAggregate
from rsqldb_engine.operators.operator import Operator
from rsqldb_engine.operators.windows.assign_sessions import AssignSessions
from rsqldb_engine.operators.windows.assign_windows import AssignWindows
from rsqldb_engine.operators.windows.emit_on_watermark import EmitOnWatermark

_START, _END, _RESULT = "start", "end", "result"
_BOUNDS = ("window_start", "window_end")


@dataclass(frozen=True)
class SessionWindows:
    """Session windows with a gap."""

    gap_us: int


@dataclass(frozen=True)
class KeyGrouping:
    """A stream that is grouped by key, and perhaps by window."""

    info: StreamInfo
    keys: tuple[str, ...]
    windows: Windows | SessionWindows | None = None

    def windowed(self, windows: Windows | SessionWindows) -> "KeyGrouping":
        if taken := set(_BOUNDS) & set(self.keys):
            raise PipelineError(f"the key {min(taken)} has the name of a window's bound; rename it with select")
        info, _ = self.info.timely("a window", windows if isinstance(windows, Windows) else None)
        return KeyGrouping(info, self.keys, windows)

    def summarized(self, summaries: Mapping[str, Summary]) -> StreamInfo:
        if taken := summaries.keys() & self._own_fields.keys():
            raise PipelineError(f"the result already has a field {min(taken)}; give the aggregate another name")
        arguments = {f"argument{n}": each.argument for n, each in enumerate(summaries.values()) if each.argument}
        calls = [each.call(f"argument{n}", column(name)) for n, (name, each) in enumerate(summaries.items())]
        schema = {name: self.info.schema[name] for name in (*self._columns, *([TIME] if self.windows else []))}
        info = applied(self.info, "arguments", arguments, list(schema)) if arguments else self.info
        schema |= {name: argument.dtype for name, argument in arguments.items()}
        fields = {name: each.dtype for name, each in summaries.items()}
        info, operator = self._aggregate(info, schema, calls, {column(name): name for name in (*self.keys, *fields)})
        keeps = self._layout(schema), [(each.function, each.distinct, each.dtype) for each in summaries.values()]
        info = info.then("aggregate", operator, keeps=keeps, logic=fields)
        info = self._triggered(info, {column(name): dtype for name, dtype in fields.items()})
        return self._results(info, {name: pl.col(column(name)) for name in fields}, fields)

    def folded(self, function: UserFunction, initial: bytes | None, dtype: pl.DataType) -> StreamInfo:
        purpose = "a function that adds records up"
        if self._is_revisable and (self.info.revised or isinstance(self.windows, SessionWindows)):
            # It cannot take a record out again, as it would have to when a straggler joins two sessions.
            final = replace(self.info, revised=True).final(purpose)
            return replace(self, info=replace(final, time=replace(self._time, revisable=False))).folded(
                function, initial, dtype
            )
        self.info.require_appending(purpose)
        info, keys, closing = self._assigned(self.info, self.info.schema)
        fold = partial(Fold, keys=keys, function=function, initial=initial, closing=closing, labels=self.info.labels)
        keeps = self._layout({name: self.info.schema[name] for name in self._columns}), dtype
        info = info.then("fold", partial(fold, output=_RESULT, dtype=dtype), keeps=keeps, logic=[function, initial])
        return self._results(self._triggered(info, {_RESULT: dtype}), *self._spread(dtype))

    def processed(self, on_record: object, on_timer: object) -> StreamInfo:
        functions = [plain_function(each) for each in (on_record, on_timer) if each is not None]
        if not self.keys or any(function.batched for function in functions):
            raise PipelineError("process needs a key, and functions that take one record")
        results = result_type(*functions)
        if not isinstance(results, pl.List):
            raise PipelineError(f"a function of process gives a list, such as Iterator[T], not the type {results}")
        info = self.info.final("process")
        info.require_appending("process")
        info, time = info.timely("process") if info.time else (info, None)
        operator = partial(
            Process,
            schema=info.schema,
            keys=self._columns,
            on_record=functions[0].call,
            on_timer=None if on_timer is None else functions[1].call,
            watermark_lag=time.watermark_lag if time else WatermarkLag(processing_time=True),
            epoch=datetime(1970, 1, 1, tzinfo=None if time and time.dtype == TIMESTAMP else UTC),
            output=_RESULT,
            dtype=instance(results.inner),
            labels=info.labels,
        )
        keeps = self._layout(info.schema), on_timer is None
        info = info.then("process", operator, keeps=keeps, logic=[*functions, results])
        values, fields = self._spread(instance(results.inner))
        kept = [*self._columns, *([TIME] if time else [])]
        info = info.derive("results", {column(name): value for name, value in values.items()}, kept)
        return StreamInfo(info.node, {**self._own_fields, **fields}, time and replace(time, fields={}))

    @property
    def _is_revisable(self) -> bool:
        return self.windows is not None and self._time.revisable

    @property
    def _trigger(self) -> Trigger:
        """A fixed window is complete once the watermark is at its end, and a session only when it is past that."""
        return Trigger(_END, WatermarkLag(self._time.lag_us - (not isinstance(self.windows, SessionWindows))))

    def _triggered(self, info: StreamInfo, results: Mapping[str, pl.DataType]) -> StreamInfo:
        """Windows that stay open to stragglers are written once the watermark has passed them."""
        if not self._is_revisable:
            return info
        bounds = [_START, _END] if isinstance(self.windows, SessionWindows) else [_END]
        schema = {
            **{name: self.info.schema[name] for name in self._columns},
            **dict.fromkeys(bounds, TIMESTAMP),
            **results,
        }
        emit = partial(
            EmitOnWatermark, schema=schema, time=_END, watermark_lag=self._trigger.watermark_lag, updating=True
        )
        return info.then("emit on watermark", emit, keeps=schema)

    @property
    def _columns(self) -> list[str]:
        return list(map(column, self.keys))

    @property
    def _time(self) -> StreamTime:
        assert self.info.time is not None
        return self.info.time

    @property
    def _own_fields(self) -> Fields:
        """Those that every result starts with."""
        keys = {name: self.info.fields[name] for name in self.keys}
        return keys | dict.fromkeys(_BOUNDS, self._time.dtype) if self.windows else keys

    def _layout(self, schema: Mapping[str, pl.DataType]) -> object:
        match self.windows:
            case Windows(size_us, step_us, offset_us):
                return self.keys, schema, (size_us, step_us, offset_us)
            case SessionWindows(gap_us):
                return self.keys, schema, gap_us
        return self.keys, schema, self.info.updating

    def _aggregate(
        self,
        info: StreamInfo,
        schema: dict[str, pl.DataType],
        calls: Sequence[AggregateCall],
        labels: Mapping[str, str],
    ) -> tuple[StreamInfo, Callable[[], Operator]]:
        """The aggregate operator, and its input stream."""
        shared: dict[str, Any] = {"schema": schema, "keys": self._columns, "calls": calls, "labels": labels}
        if self.windows and not info.updating and all(call.combinable for call in calls):
            fused: dict[str, Any] = shared | {
                "time": TIME,
                "watermark_lag": None if self._is_revisable else self._time.watermark_lag,
                "end": _END,
                "stamp": None,
            }
            if isinstance(self.windows, SessionWindows):
                gap_us = self.windows.gap_us
                return info, partial(SessionAggregate, **fused, gap_us=gap_us, early=False, zone=None, start=_START)
            if not (self.windows.tumbling or self._is_revisable):
                return info, partial(PaneAggregate, **fused, windows=self.windows, start=None)
        info, keys, closing = self._assigned(info, schema)
        shared |= {"keys": keys, "schema": dict.fromkeys(keys, TIMESTAMP) | schema}
        return info, partial(Aggregate, **shared, updating=info.updating, closing=closing, ttl_us=None)

    def _assigned(
        self, info: StreamInfo, schema: Mapping[str, pl.DataType]
    ) -> tuple[StreamInfo, list[str], Trigger | None]:
        """Each record with its windows' bounds; the columns that make a group; and when a group is complete."""
        if self.windows is None:
            return info, self._columns, None
        shared: dict[str, Any] = {"time": TIME, "end": _END, "stamp": None}
        closing = None if self._is_revisable else self._trigger
        if isinstance(self.windows, SessionWindows):
            watermark_lag = None if self._is_revisable else self._time.watermark_lag
            shared |= {
                "schema": schema,
                "keys": self._columns,
                "gap_us": self.windows.gap_us,
                "watermark_lag": watermark_lag,
            }
            assign = partial(AssignSessions, **shared, early=False, updating=info.updating, zone=None, start=_START)
            info = info.then("sessions", assign, keeps=self._layout(schema))
            return replace(info, updating=self._is_revisable), [*self._columns, _START, _END], closing
        keep = [name for name in schema if name != TIME]
        info = info.then("windows", partial(AssignWindows, **shared, windows=self.windows, keep=keep, start=None))
        return info, [*self._columns, _END], closing

    def _spread(self, dtype: pl.DataType) -> tuple[dict[str, pl.Expr], Fields]:
        """A record's fields, or any other value as `value`. The key and the bounds stay what they are."""
        fields = fields_of(dtype)
        if fields is None:
            if "value" in self.keys:
                raise PipelineError("the result would be named 'value', as the key is; have the function give a record")
            return {"value": pl.col(_RESULT)}, {"value": dtype}
        values = {name: pl.col(_RESULT).struct[n] for n, name in enumerate(fields) if name not in self._own_fields}
        return values, {name: fields[name] for name in values}

    def _results(self, info: StreamInfo, values: Mapping[str, pl.Expr], fields: Fields) -> StreamInfo:
        outputs, fields = {column(name): value for name, value in values.items()}, {**self._own_fields, **fields}
        if self.windows is None:
            return StreamInfo(info.derive("results", outputs, self._columns).node, fields, updating=True, key=self.keys)
        end, time = pl.col(_END).cast(pl.Int64), replace(self._time, fields={"window_end": 1})
        if isinstance(self.windows, SessionWindows):
            start, time = pl.col(_START), replace(time, lag_us=time.lag_us + 1)
        else:
            start = end - self.windows.size_us
            time = replace(time, fields={**time.fields, "window_start": 1 - self.windows.size_us})
        outputs |= {column(name): bound.cast(time.dtype) for name, bound in zip(_BOUNDS, (start, end), strict=True)}
        outputs[TIME] = (end - 1).cast(TIMESTAMP)
        results = StreamInfo(info.derive("results", outputs, self._columns).node, fields, time)
        return replace(results, updating=True, key=(*self.keys, *_BOUNDS), revised=True) if time.revisable else results
