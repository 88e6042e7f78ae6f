"""Turning the pieces that a step takes of one source into its batch, with the hidden columns."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rsqldb_engine.connectors.protocols import INDEX, DecodedBatch, RawBatch
from rsqldb_engine.core.batch import INSTANT, ORIGIN, SHARD_WATERMARK
from rsqldb_engine.core.expressions import CompiledExpressions, evaluate
from rsqldb_engine.core.step import REASON, Step
from rsqldb_engine.core.time import END_OF_TIME, NO_WATERMARK
from rsqldb_engine.runtime.offsets import SourceOffsets
from rsqldb_engine.topology import EventTime, SourceNode

ORIGIN_INDEX_BITS = 40
"""An origin is the source's rank above this many bits of the message's number."""

Times = NDArray[np.int64]


def marked(
    node: SourceNode,
    rank: int,
    rows: DecodedBatch,
    pieces: Sequence[RawBatch],
    cursor: SourceOffsets,
    min_watermark_us: int,
    step: Step,
) -> DecodedBatch:
    """Also moves the cursor's shard watermarks past the rows. None of those starts below `min_watermark_us`."""
    event_time = node.event_time
    if event_time and event_time.max_ahead_us is not None and rows.frame.height:
        rows = _without_far_future(rows, event_time, step.now_us + event_time.max_ahead_us, step)
    if not rows.frame.height:
        return rows
    hidden = []
    if event_time:
        before = _follow_watermarks(
            _times(event_time.watermark, rows.frame, step), rows, pieces, cursor, min_watermark_us
        )
        if event_time.mark_rows:
            hidden.append(pl.Series(SHARD_WATERMARK, before))
    if node.mark_origin:
        hidden.append(pl.Series(ORIGIN, _message_numbers(rows) + (rank << ORIGIN_INDEX_BITS)))
    return replace(rows, frame=rows.frame.hstack(hidden)) if hidden else rows


def _message_numbers(rows: DecodedBatch) -> NDArray[np.int64]:
    return np.arange(rows.frame.height, dtype=np.int64) if rows.index is None else rows.index.to_numpy()


def _times(formula: CompiledExpressions, frame: pl.DataFrame, step: Step) -> Times:
    evaluated = evaluate(formula, frame, step)
    column = evaluated.outputs.to_series()
    times = (column.fill_null(NO_WATERMARK) if column.has_nulls() else column).to_numpy()
    if evaluated.failed is not None:
        times = np.where(evaluated.failed.to_numpy(), NO_WATERMARK, times)
    finite: Times = np.minimum(times, END_OF_TIME - 1)  # No row may pass for the end of the input.
    return finite


def _follow_watermarks(
    allowed: Times, rows: DecodedBatch, pieces: Sequence[RawBatch], cursor: SourceOffsets, min_watermark_us: int
) -> Times:
    """The watermark of each row's shard just before the row."""
    ends = np.cumsum([piece.count for piece in pieces])
    if rows.index is not None:
        ends = np.searchsorted(rows.index.to_numpy(), ends)
    before = np.empty_like(allowed)
    start = 0
    for piece, end in zip(pieces, ends.tolist(), strict=True):
        if end > start:
            at = cursor.shards[piece.shard]
            marks = before[start:end]
            marks[0] = max(at.watermark_us, min_watermark_us)
            marks[1:] = allowed[start : end - 1]
            np.maximum.accumulate(marks, out=marks)
            highest = max(at.watermark_us, int(allowed[start:end].max()))
            cursor.shards[piece.shard] = at._replace(watermark_us=highest)
        start = end
    return before


def _without_far_future(rows: DecodedBatch, event_time: EventTime, latest_us: int, step: Step) -> DecodedBatch:
    times = _times(event_time.time, rows.frame, step)
    ahead = times > latest_us
    if not ahead.any():
        return rows
    numbers = _message_numbers(rows)
    last_printable_us = 253_402_300_799_000_000
    shown = pl.lit(pl.Series(np.minimum(times[ahead], last_printable_us))).cast(INSTANT).dt.strftime("%F %T%.3f")
    reason = pl.format("its time, {} UTC, is further ahead of the clock than 'watermark.max-ahead' allows", shown)
    faults = pl.DataFrame({INDEX: numbers[ahead]}).with_columns(reason.alias(REASON))
    faults = faults.unique(INDEX, keep="first", maintain_order=True)
    if rows.faults is not None:
        faults = pl.concat([rows.faults.select(INDEX, REASON), faults]).sort(INDEX)
    return DecodedBatch(rows.frame.filter(pl.Series(~ahead)), rows.describe, pl.Series(numbers[~ahead]), faults)
