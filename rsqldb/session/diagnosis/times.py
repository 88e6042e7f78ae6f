"""Diagnoses event times that are wrong, and rows and versions that are late."""

import time
from collections.abc import Iterator

import polars as pl

from rsqldb.catalog.describing import quoted_name
from rsqldb.session.diagnosis import words
from rsqldb.session.diagnosis.evidence import Evidence, SourceEvidence, Stage
from rsqldb.session.diagnosis.model import Finding
from rsqldb.sql.functions import call
from rsqldb.sql.ir.expressions import Column, columns_of
from rsqldb_engine.connectors.protocols import Shard
from rsqldb_engine.core.time import NO_WATERMARK
from rsqldb_engine.core.zones import DAY_US
from rsqldb_engine.jobs.handle import counted
from rsqldb_engine.operators.joins.temporal import LATE_VERSIONS
from rsqldb_engine.operators.windows.drop_late import LATE, WORST_LATENESS_US

_SECONDS_OF_OUR_AGE = (500_000_000, 4_200_000_000)
"""From 1985 to 2103. As milliseconds, they fall in the first weeks of 1970."""
_OUTLIER_RATIO = 10
"""A stray time is ahead of the others by this many times their whole span."""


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
            yield Finding("seconds-as-milliseconds", each.stage.place, problem, evidence.start_again(fix))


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
        f"{' and '.join(each.scan.table.name for each in sources)} would have kept them all, but closes windows later. "
        f"{evidence.start_again('Set it')}"
    )
    return Finding("late-rows", stage.place, problem, advice)


def _far_future(evidence: Evidence, read: SourceEvidence, judges: list[Stage]) -> Finding | None:
    shard, top_us = max(read.shard_watermarks.items(), key=lambda pair: pair[1], default=(0, NO_WATERMARK))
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
    return _stray_time(evidence, read, shard, top_us, usual_us, strays, judges) if is_proven else None


def _stray_time(
    evidence: Evidence,
    read: SourceEvidence,
    shard: Shard,
    top_us: int,
    usual_us: int,
    strays: pl.DataFrame,
    judges: list[Stage],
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
    return Finding("far-future-time", read.stage.place, problem, evidence.start_again(fix))


def _highest(values: pl.Series) -> int | None:
    highest = values.max()
    return highest if isinstance(highest, int) else None


def late_versions(evidence: Evidence) -> Iterator[Finding]:
    for stage in evidence.stages:
        if late := stage.counted.counts.get(LATE_VERSIONS):
            tables = words.listed(each.scan.table.name for each in evidence.inputs_of(stage.inputs[1]))
            problem = (
                f"{counted(late, 'version')} of {tables} came after rows of that time or a later one had been joined. "
                "Those rows keep the version that they got."
            )
            advice = (
                f"A longer delay in the WATERMARK of {tables} makes rows wait longer for their version, and "
                "'watermark.idle-timeout' = '0' makes them wait while it is silent too. "
                f"{evidence.start_again('Set them')}"
            )
            yield Finding("late-versions", stage.place, problem, advice)
