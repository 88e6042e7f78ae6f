"""The time columns that a query passes on to the readers of its stored result."""

from collections.abc import Iterator
from dataclasses import replace

from rsqldb.sql.ir.relations import StoredTime
from rsqldb.sql.plan.nodes import Node, PassedTime, Sink
from rsqldb.sql.plan.properties.changes import is_updating
from rsqldb.sql.plan.properties.lineage import is_event_time
from rsqldb.sql.plan.properties.times import TimeColumn, time_columns
from rsqldb_engine.core.time import WatermarkLag


def with_passed_times(sink: Sink, as_if_declared: Node) -> Sink:
    """`as_if_declared` is the same sink, were no straggler to revise its windows."""
    if sink.times is None:
        return sink
    assert isinstance(as_if_declared, Sink)
    if not is_updating(sink):
        return replace(sink, times=(*_checked(sink), *_unchecked(sink)))
    times = (replace(time, stored=replace(time.stored, revisable=True)) for time in _checked(as_if_declared))
    return replace(sink, times=tuple(times))


def _checked(sink: Sink) -> Iterator[PassedTime]:
    """The columns of rows that can no longer be late."""
    known = time_columns(sink.input)
    times = {name: known[column] for name, column in sink.names if column in known}
    times = {name: time for name, time in times.items() if not time.watermark_lag.processing_time}
    for name, time in times.items():
        siblings = (other for other in times if other == name or _of_one_window(time, times[other]))
        anchor = min(siblings, key=lambda other: times[other].watermark_lag.lag_us)
        lag_us = time.watermark_lag.lag_us - times[anchor].watermark_lag.lag_us
        yield PassedTime(StoredTime(name, anchor, lag_us, time.grain_us, time.window is not None), time.watermark_lag)


def _of_one_window(one: TimeColumn, other: TimeColumn) -> bool:
    is_same_clock = replace(one.watermark_lag, lag_us=0) == replace(other.watermark_lag, lag_us=0)
    return one.window is not None and one.window is other.window and is_same_clock


def _unchecked(sink: Sink) -> Iterator[PassedTime]:
    """The columns that hold their source's event time as it came."""
    for name, column in sink.names:
        if column not in time_columns(sink.input) and is_event_time(sink.input, column):
            yield PassedTime(StoredTime(name, name), WatermarkLag(), checks_lateness=True)
