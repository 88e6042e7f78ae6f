"""The life of rejects. The topic only grows, so a reject is closed by a later record that repeats it: a withdrawal.

| status | who withdraws it |
|---|---|
| open | nobody so far |
| replayed | the step that takes its message again |
| superseded | the operator whose failing row is retracted, or `supersede` when the job is dropped or starts again |
| deleted | `delete` |

Equal rejects are withdrawn oldest first. A withdrawal that finds none open, as after retention, means nothing.
"""

from collections.abc import Iterator

import polars as pl

from rsqldb_engine.runtime.rejects.rejects import FIELDS, POSITION, TIME, RejectsSink, RejectsTopic, read_rejects

STATUS, CLOSED_AT = "status", "closed_at"
_PAGE_RECORDS = 20_000
_IDENTITY = pl.struct("job", "reason", "source", "shard", "offset", "message").hash()
_IS_DELETION_MARK = (pl.col("closed_as") == "deleted") & pl.col("reason").is_null()
"""A record whose `offset` is the position below which all its job's rejects are deleted, closed ones too."""


def closed_rejects(entries: pl.DataFrame) -> pl.DataFrame:
    """From `entries_of` consecutive records: each closed reject's position, time, status and withdrawal's position."""
    key, withdrawn = pl.col("key"), pl.col("withdrawn")
    entries = entries.filter(key.is_in(key.filter(withdrawn).implode()))
    deficit = (1 - 2 * withdrawn.cast(pl.Int64)).cum_sum().cum_min().clip(upper_bound=0)
    entries = entries.filter((deficit == deficit.shift(fill_value=0)).over("key"))
    entries = entries.with_columns(turn=pl.int_range(pl.len()).over("key", "withdrawn"))
    withdrawals = entries.filter(withdrawn).select("key", "turn", STATUS, pl.col(POSITION).alias(CLOSED_AT))
    rejects = entries.filter(~withdrawn).select("key", "turn", POSITION, TIME)
    return rejects.join(withdrawals, on=["key", "turn"]).drop("key", "turn")


def entries_of(records: pl.DataFrame) -> pl.DataFrame:
    """The few bytes of each record that tell which closes which."""
    by_the_job = pl.when(pl.col("reader").is_not_null()).then(pl.lit("replayed")).otherwise(pl.lit("superseded"))
    status = pl.when("withdrawn").then(pl.coalesce("closed_as", by_the_job))
    return records.select(POSITION, TIME, "withdrawn", key=_IDENTITY, status=status)


class Ledger:
    """Which of a topic's rejects are closed. It reads the topic once, as far as it is asked."""

    def __init__(self, rejects: RejectsTopic, job: str | None = None) -> None:
        self.deleted_below: dict[str, int] = {}
        """By job, as far as it has read."""
        self._rejects, self._job = rejects, job
        self._entries = [entries_of(rejects.no_records)]
        self._reached = 0

    def entries(self, end: int) -> pl.DataFrame:
        for records in _pages(self._rejects, self._job, self._reached, end):
            self._entries.append(entries_of(records))
            self.deleted_below.update(records.filter(_IS_DELETION_MARK).select("job", "offset").rows())
        self._reached = max(self._reached, end)
        self._entries = [pl.concat(self._entries)]
        return self._entries[0].filter(pl.col(POSITION) < end)


def is_deleted(deleted_below: dict[str, int]) -> pl.Expr:
    return pl.col(POSITION) < pl.col("job").replace_strict(deleted_below, default=0, return_dtype=pl.Int64)


def deleted_below(rejects: RejectsTopic, job: str, start: int, end: int) -> int:
    """The position below which the records between two others say that a job's rejects are deleted."""
    marks = (records.filter(_IS_DELETION_MARK)["offset"] for records in _pages(rejects, job, start, end))
    return max((position for positions in marks for position in positions), default=0)


def newest_open(rejects: RejectsTopic, job: str | None, limit: int, message_chars: int | None = None) -> pl.DataFrame:
    """The open rejects of one job or of all, newest first. It reads backwards until it has enough."""
    found, end, first = rejects.no_records.with_columns(key=_IDENTITY), rejects.next_offset, rejects.first_offset
    size = limit
    while end > first and (~found["withdrawn"]).sum() < limit:
        start = max(end - size, first)
        pages = (
            page.with_columns(pl.col("message").str.slice(0, message_chars), key=_IDENTITY)
            for page in _pages(rejects, job, start, end)
        )
        found = pl.concat([*pages, found])
        closed = closed_rejects(entries_of(found).with_columns(found["key"]))
        found = found.filter(~pl.col(POSITION).is_in(pl.concat([closed[POSITION], closed[CLOSED_AT]]).implode()))
        end, size = start, min(8 * size, _PAGE_RECORDS)
    return found.filter(~pl.col("withdrawn")).drop("key").reverse().head(limit)


def supersede(rejects: RejectsTopic, job: str, unless: pl.Expr | None = None) -> None:
    """Closes a job's open rejects, as its output no longer lacks them or it has gone. It is safe to repeat."""
    _close(rejects, job, rejects.next_offset, "superseded", unless)


def delete(rejects: RejectsTopic, job: str) -> int:
    """Deletes a job's rejects of any status, and says how many were open."""
    if not (end := rejects.next_offset):
        return 0
    count = _close(rejects, job, end, "deleted")
    mark = {"job": job, "offset": end, "withdrawn": True, "closed_as": "deleted"}
    RejectsSink(rejects).write(pl.DataFrame([mark], FIELDS), 0)
    return count


def trim_deleted(rejects: RejectsTopic) -> None:
    """Frees the records before the first reject that is not deleted. A reader that is behind them would fail."""
    ledger, end = Ledger(rejects), rejects.next_offset
    ledger.entries(end)
    is_kept = ~pl.col("withdrawn") & ~is_deleted(ledger.deleted_below)
    kept = (records.filter(is_kept)[POSITION] for records in _pages(rejects, None, 0, end))
    if end:
        rejects.store.trim(rejects.topic, 0, next((positions[0] for positions in kept if len(positions)), end))


def _close(rejects: RejectsTopic, job: str, end: int, status: str, unless: pl.Expr | None = None) -> int:
    entries = Ledger(rejects, job).entries(end)
    positions = entries.filter(~pl.col("withdrawn")).join(closed_rejects(entries), on=POSITION, how="anti")[POSITION]
    count, sink = 0, RejectsSink(rejects)
    for records in _pages(rejects, job, positions.sort()[0], end) if len(positions) else ():
        records = records.filter(pl.col(POSITION).is_in(positions.implode()))
        if (records := records if unless is None else records.remove(unless)).height:
            sink.write(records.with_columns(withdrawn=True, closed_as=pl.lit(status)), 0)
            count += records.height
    return count


def _pages(rejects: RejectsTopic, job: str | None, start: int, end: int) -> Iterator[pl.DataFrame]:
    for records, _ in read_rejects(rejects, start, end, _PAGE_RECORDS):
        yield records if job is None else records.filter(job=job)
