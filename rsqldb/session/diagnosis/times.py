"""The checks for wrong event times, late rows, and windows that do not close."""

import time
from collections.abc import Iterator

import polars as pl

from rsqldb.catalog.describing import quoted_name, quoted_text
from rsqldb.session.diagnosis import words
from rsqldb.session.diagnosis.evidence import Evidence, SourceEvidence, Stage
from rsqldb.session.diagnosis.model import Finding
from rsqldb.sql.functions import call
from rsqldb.sql.ir.expressions import Column, columns_of
from rsqldb.sql.plan import nodes
from rsqldb.sql.plan.properties.times import time_columns
from rsqldb_engine.connectors.protocols import Shard
from rsqldb_engine.core.time import END_OF_TIME, NO_WATERMARK, WatermarkLag
from rsqldb_engine.core.zones import DAY_US, SECOND_US
from rsqldb_engine.jobs.handle import counted
from rsqldb_engine.operators.windows.drop_late import LATE, WORST_LATENESS_US

_SECONDS_OF_OUR_AGE = (500_000_000, 4_200_000_000)
"""From 1985 to 2103. As milliseconds, they fall in the first weeks of 1970."""
_OUTLIER_RATIO = 10
"""A stray time is ahead of the others by this many times their whole span."""
_USUAL_LAG_US = 60 * SECOND_US
_START_AGAIN = "run the job with SET 'pipeline.on-change' = 'afresh'"


def seconds_as_milliseconds(evidence: Evidence) -> Iterator[Finding]:
    for each in evidence.inputs:
        for column, times_us in _time_columns(evidence, each):
            low_ms, high_ms = _SECONDS_OF_OUR_AGE
            if not len(times_us) or not times_us.is_between(low_ms * 1000, high_ms * 1000).all():
                continue
            problem = (
                f"The times in {column.label} look like seconds read as milliseconds: {times_us[0] // 1000} is taken "
                f"for {words.moment(times_us[0])}, and as seconds would be {words.moment(times_us[0] * 1000)}."
            )
            fix = f"Set 'timestamp.unit' = 's' on {each.scan.table.name}"
            if not column.type.is_timestamp:
                fix = f"Take the time from a column computed as TO_TIMESTAMP_LTZ({quoted_name(column.label)}, 0)"
            yield Finding("seconds-as-milliseconds", each.stage.place, problem, f"{fix}, and {_START_AGAIN}.")


def _time_columns(evidence: Evidence, read: SourceEvidence) -> Iterator[tuple[Column, pl.Series]]:
    for column, declared in read.scan.fields:
        if column.type.is_timestamp and not declared.metadata:
            yield column, read.sample.frame[column.name].to_physical().drop_nulls()
    if read.scan.event_time:
        sources = list(columns_of(read.scan.event_time.time))
        if len(sources) == 1 and sources[0].type.is_integer:
            yield sources[0], _event_times(evidence, read)["time"].drop_nulls()


def _event_times(evidence: Evidence, read: SourceEvidence) -> pl.DataFrame:
    """For each row of the sample, its `time`, and the `delay` by which its watermark trails that."""
    assert read.scan.event_time is not None
    both = read.scan.event_time.time, read.scan.event_time.watermark
    values = evidence.values(read.scan, [call("epoch_micros", call("try", value)) for value in both])
    return values.select(time=pl.nth(0), delay=pl.nth(0) - pl.nth(1))


def lateness(evidence: Evidence) -> Iterator[Finding]:
    """Rows that are late because of one stray time need no longer delay."""
    timed = [each for each in evidence.inputs if each.scan.event_time]
    judges = [stage for stage in evidence.stages if stage.counted.counts.get(LATE)]
    strays = {}
    for each in timed:
        if stray := _far_future(evidence, each, [stage for stage in judges if each.stage.place in stage.upstream]):
            strays[each] = stray
    yield from strays.values()
    for stage in judges:
        sources = [each for each in timed if each.stage.place in stage.upstream]
        if sources and not any(each in strays for each in sources):
            yield _late_rows(evidence, stage, sources)


def _late_rows(evidence: Evidence, stage: Stage, sources: list[SourceEvidence]) -> Finding:
    counts = stage.counted.counts
    delay_us = max(_highest(_event_times(evidence, each)["delay"]) or 0 for each in sources)
    problem = (
        f"{counts[LATE]:,} of {counted(stage.counted.rows_in, 'row')} came late and went to sys.rejects, "
        f"up to {words.length(counts[WORST_LATENESS_US])} behind the watermark, which has "
        f"{f'a delay of {words.length(delay_us)}' if delay_us else 'no delay'}."
    )
    advice = (
        f"A delay of {words.interval(delay_us + counts[WORST_LATENESS_US])} in the WATERMARK of "
        f"{' and '.join(each.scan.table.name for each in sources)} would have kept them all. Windows then close later."
    )
    return Finding("late-rows", stage.place, problem, advice)


def _far_future(evidence: Evidence, read: SourceEvidence, judges: list[Stage]) -> Finding | None:
    shard, top_us = max(_watermarks(read).items(), key=lambda pair: pair[1], default=(0, NO_WATERMARK))
    tomorrow_us = time.time_ns() // 1000 + DAY_US
    if not judges and top_us < tomorrow_us:
        return None
    times = _event_times(evidence, read)
    if times.height != read.sample.frame.height:
        return None
    rows = read.sample.messages.hstack(times).drop_nulls("time")
    is_stray = (pl.col("time") > top_us - DAY_US) | ((pl.col("time") > tomorrow_us) & (top_us > tomorrow_us))
    strays, usual = rows.filter(is_stray), rows.filter(~is_stray)["time"]
    if not len(usual) or strays.height > max(1, len(usual) // 100):
        return None
    usual_us = _highest(usual) or 0
    gap_us, span_us = top_us - usual_us, usual_us + (_highest(-usual) or 0)
    made_late = any(stage.counted.counts[WORST_LATENESS_US] > gap_us // 2 for stage in judges)
    if top_us >= tomorrow_us:
        is_proven = made_late or strays.height > 0
    else:
        is_proven = made_late and len(usual) > 1 and gap_us > _OUTLIER_RATIO * span_us
    return _stray_time(read, shard, top_us, usual_us, strays, judges) if is_proven else None


def _stray_time(
    read: SourceEvidence, shard: Shard, top_us: int, usual_us: int, strays: pl.DataFrame, judges: list[Stage]
) -> Finding:
    where, message = f"shard {shard}", ""
    if strays.height:
        first = strays.row(0, named=True)
        where, top_us = f"shard {first['shard']}, offset {first['offset']}", first["time"]
        message = f"\nThe message is {words.cut(first['message'], 200)}" if first["message"] else ""
    late = sum(stage.counted.counts[LATE] for stage in judges)
    problem = (
        f"A row of {read.scan.table.name} ({where}) has the far-future time {words.moment(top_us)}, where the others "
        f"reach {words.moment(usual_us)}. It took the watermark along and closed every window, so the rows after it "
        f"are late, {late:,} so far.{message}"
    )
    fix = f"Set 'watermark.max-ahead' = '1 h' on {read.scan.table.name}, which rejects times ahead of the clock"
    if top_us < time.time_ns() // 1000:
        fix = "Compute the event time so that it is NULL beyond a plausible limit"
    return Finding("far-future-time", read.stage.place, problem, f"{fix}, and {_START_AGAIN}.")


def _highest(values: pl.Series) -> int | None:
    highest = values.max()
    return highest if isinstance(highest, int) else None


def _watermarks(read: SourceEvidence) -> dict[Shard, int]:
    """What each shard's own rows allow."""
    return {shard: at.watermark_us for shard, at in read.cursor.shards.items()}


def idle_shards(evidence: Evidence) -> Iterator[Finding]:
    told: set[SourceEvidence] = set()
    for stage, watermark_lag, span_us in _waiting(evidence):
        timed = [each for each in evidence.inputs_of(stage) if each.scan.event_time]
        lead_us = max((mark for each in timed for mark in _watermarks(each).values()), default=NO_WATERMARK)
        reached_us = NO_WATERMARK if stage.counted.watermark_us is None else stage.counted.watermark_us
        if watermark_lag.processing_time or lead_us - reached_us < span_us:
            continue
        for each in timed:
            marks = _watermarks(each)
            holding = [shard for shard, mark in marks.items() if mark == reached_us and not each.unread.get(shard)]
            has_ended = each.stage.counted.watermark_us == END_OF_TIME
            if holding and each not in told and each.cursor.watermark_us <= reached_us and not has_ended:
                told.add(each)
                yield _idle_shard(evidence, stage, each, holding, reached_us, lead_us)


def _idle_shard(
    evidence: Evidence, stage: Stage, read: SourceEvidence, shards: list[Shard], reached_us: int, lead_us: int
) -> Finding:
    named = f"shard{'s' * (len(shards) > 1)} {words.listed(map(str, shards))} of {read.node.source.name}"
    since = "no row has come" if reached_us == NO_WATERMARK else f"time stands at {words.moment(reached_us)}"
    problem = (
        f"The rows here wait for the idle {named}, where {since}, while others have reached {words.moment(lead_us)}."
    )
    timeout_us = read.node.event_time and read.node.event_time.idle_timeout_us
    if timeout_us:
        advice = (
            f"A job that is running stops waiting after {words.length(timeout_us)} of silence; "
            f"lower 'watermark.idle-timeout' to wait less. Or {_drain(evidence)}"
        )
    else:
        advice = f"'watermark.idle-timeout' is 0, so it waits for ever; set it, as to '60 s'. Or {_drain(evidence)}"
    return Finding("idle-shard", stage.place, problem, advice)


def open_windows(evidence: Evidence) -> Iterator[Finding]:
    for stage, watermark_lag, _ in _waiting(evidence):
        # A join that is silent may as well have closed all its rows, and found a match for each.
        if not stage.stops_rows or stage.starved or isinstance(stage.planned, nodes.Join) or evidence.explained(stage):
            continue
        problem = f"Nothing has closed here yet, so it holds what it made of {counted(stage.counted.rows_in, 'row')}"
        if watermark_lag.processing_time:
            problem += " until the clock passes the end of their window."
            advice = f"Keep the job running, or {_drain(evidence)}"
        else:
            reached_us = stage.counted.watermark_us
            problem += " until the watermark passes them. "
            problem += "There is none yet." if reached_us is None else f"It stands at {words.moment(reached_us)}."
            advice = (
                "Later messages move it on, and 'watermark.quiet-timeout' lets the clock do so. EMIT CHANGES gives a "
                f"window's early results. Or {_drain(evidence)}"
            )
        yield Finding("open-windows", stage.place, problem, advice)


def _drain(evidence: Evidence) -> str:
    return f"close all windows for good, with --drain or STOP JOB {quoted_text(evidence.record.name)} WITH DRAIN."


def _waiting(evidence: Evidence) -> Iterator[tuple[Stage, WatermarkLag, int]]:
    """The operators that hold rows until time moves on, each with the lag that is usual for it."""
    for stage in evidence.stages:
        if stage.counted.watermark_us == END_OF_TIME or not (stage.counted.state_rows or stage.stops_rows):
            continue
        match stage.planned:
            case nodes.Aggregate(
                windowing=nodes.Windowing(timing=nodes.TimeAttribute(watermark_lag=watermark_lag)) as windowing
            ):
                yield stage, watermark_lag, _length_us(windowing)
            case nodes.Window(windowing=nodes.Windowing(shape=nodes.SessionWindows(gap_us=gap_us), timing=timing)) if (
                timing
            ):
                yield stage, timing.watermark_lag, gap_us
            case nodes.Aggregate(closing=closing) | nodes.TopN(closing=closing) if closing and not closing.early:
                yield stage, closing.watermark_lag, _window_length_us(stage.planned.input, closing.column)
            case nodes.Over(timing=nodes.TimeAttribute(watermark_lag=watermark_lag)):
                yield stage, watermark_lag, _USUAL_LAG_US
            case nodes.TemporalJoin(interval=nodes.Interval() as interval):
                yield stage, interval.left.watermark_lag, _USUAL_LAG_US
            case nodes.Join(kind=kind, interval=nodes.Interval() as interval) if kind not in ("inner", "semi"):
                yield stage, interval.left.watermark_lag, max(interval.upper_us - interval.lower_us, _USUAL_LAG_US)


def _window_length_us(node: nodes.Node, bound: Column) -> int:
    known = time_columns(node).get(bound)
    return _length_us(known.window) if known and known.window else _USUAL_LAG_US


def _length_us(windowing: nodes.Windowing) -> int:
    return windowing.shape.gap_us if isinstance(windowing.shape, nodes.SessionWindows) else windowing.shape.size_us
