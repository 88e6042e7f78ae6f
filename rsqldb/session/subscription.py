"""A query that follows its input, also across the replacement of the materialized view that it reads."""

import threading
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager

import polars as pl

from rsqldb.common.listener import SessionListener
from rsqldb.jobs.options import wording_for
from rsqldb.session.query import MakeJob, Query
from rsqldb.sql import planner
from rsqldb.sql.ir.relations import Table
from rsqldb.sql.ir.table_options import topic_of
from rsqldb_engine.connectors.protocols import Sink
from rsqldb_engine.core.batch import WEIGHT
from rsqldb_engine.jobs.handle import JobHandle
from rsqldb_engine.operators.common.frames import uncancelled, where
from rsqldb_storage.errors import Error

Replan = Callable[[], AbstractContextManager[planner.Plan]]
"""Plans the query over the catalog as it is now, which does not change under it while the context lasts."""


class _HeldSink(Sink):
    """Gathers a job's output until it is released, and passes it on from then."""

    def __init__(self) -> None:
        self.frames: list[pl.DataFrame] = []
        self._target: Sink | None = None
        self._lock = threading.Lock()

    def write(self, encoded: pl.DataFrame, sequence: int) -> None:
        with self._lock:
            self._target.write(encoded, sequence) if self._target else self.frames.append(encoded)

    def release(self, target: Sink, sent: list[pl.DataFrame], *, updating: bool) -> None:
        """The target has been `sent` another result, and gets the difference."""
        with self._lock:
            parts = [_weighted(frame, -1) for frame in sent] + [_weighted(frame, 1) for frame in self.frames]
            if parts:
                changes = pl.concat(parts, rechunk=True)
                changes = where(changes, uncancelled(changes))
                target.write(changes if updating or (changes[WEIGHT] < 0).any() else changes.drop(WEIGHT), 0)
            self._target, self.frames = target, []


class Subscription(Query):
    """When its view moves to a new topic, it is planned again, and its reader gets the difference.

    What the reader has been sent is not kept. It is computed again from the old topic, which no longer changes. So this
    works only for a query that reads nothing else.
    """

    def __init__(
        self, plan: planner.Plan, make_job: MakeJob, label: str, listener: SessionListener, sql: str, replan: Replan
    ) -> None:
        super().__init__(plan, make_job, label, listener, sql, follow=True)
        self._make_job = make_job
        self._replan = replan
        self._moving = threading.Lock()
        self._retired: JobHandle | None = None

    def on_replaced(self, table: Table, lost_columns: Collection[str] | None) -> None:
        scans = [scan for scan in self.scans if _rows_of(scan.table) == _rows_of(table)]
        read = {field.name for scan in scans for _, field in scan.fields}
        error = Error(f"{self.handle.label} has ended, as it cannot follow the change to {table.name}; subscribe again")
        if scans == self.scans and scans and lost_columns is None and table.view_key is not None:
            threading.Thread(target=self._move, args=[error], name=f"{self.handle.label} move", daemon=True).start()
        elif scans and (lost_columns is None or not read.isdisjoint(lost_columns)):
            self.cancel(error)

    def _move(self, refusal: Error) -> None:
        with self._moving:
            try:
                if not self._start_again():
                    self.cancel(refusal)
            except Exception as error:
                self.cancel(Error(f"{refusal}: {error}"))

    def _start_again(self) -> bool:
        old, label, shape = self.handle, self.handle.label, self.stream.shape
        old.catch_up()
        sent = _HeldSink()
        again = JobHandle(self._make_job(self.plan, sent, "catch-up"), label, wording_for(label), lambda text: None)
        again.start()
        again.join()
        with self._replan() as plan:
            if plan.writes[0] != shape or old.is_stopping:
                return False
            held, self._retired = _HeldSink(), old
            self.set_plan(plan)
            job = self._make_job(plan, held, "follow")
            self.handle = JobHandle(job, label, wording_for(label), self.warn, self._end, warns_as_it_runs=True)
            self.handle.start()
        if old.is_stopping:  # It was closed while the handles changed places.
            self.cancel()
        old.stop()
        self.handle.catch_up()
        held.release(self._sink, sent.frames, updating=shape.updating)
        return True

    def _end(self, handle: JobHandle) -> None:
        if handle is not self._retired:
            super()._end(handle)


def _weighted(frame: pl.DataFrame, sign: int) -> pl.DataFrame:
    weights = frame[WEIGHT] if WEIGHT in frame.columns else pl.repeat(1, frame.height, dtype=pl.Int8, eager=True)
    return frame.with_columns((weights * sign).alias(WEIGHT))


def _rows_of(table: Table) -> tuple[str | None, str | None]:
    return topic_of(table), None if table.view_key is not None else table.storage or table.name
