"""Running SELECTs."""

import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterator

import polars as pl

from rsqldb.common.listener import SessionListener
from rsqldb.common.redaction import hide_secrets
from rsqldb.jobs.options import wording_for
from rsqldb.results.stream import MAX_KEPT_WARNINGS, ResultStream
from rsqldb.sql import planner
from rsqldb.sql.ir import table_options
from rsqldb.sql.ir.relations import Table
from rsqldb.sql.plan.graph import nodes_of
from rsqldb.sql.plan.nodes import Scan
from rsqldb_engine.connectors.protocols import Sink
from rsqldb_engine.core.errors import JobError
from rsqldb_engine.jobs.collect_sink import CollectSink
from rsqldb_engine.jobs.handle import JobHandle
from rsqldb_engine.jobs.runner import JobRunner
from rsqldb_engine.runtime.options import Mode
from rsqldb_storage.errors import Error

EVICTION_TIMEOUT_S = 5.0
"""How long a statement that deletes a topic waits for the queries that are reading it."""

MakeJob = Callable[[planner.Plan, Sink, Mode], JobRunner]


class QueryCancelledError(Error):
    def __init__(self, cause: str = "as its session or its result was closed") -> None:
        super().__init__(f"the query was cancelled, {cause}")


class Query:
    """One SELECT: the job that computes it, and the stream of its rows."""

    def __init__(
        self,
        plan: planner.Plan,
        make_job: MakeJob,
        label: str,
        listener: SessionListener,
        sql: str,
        *,
        follow: bool,
    ) -> None:
        self.id = f"q{secrets.token_hex(4)}"
        self._sql = sql
        self._started_s = time.monotonic()
        self.set_plan(plan)
        self.on_end: Callable[[], None] = lambda: None
        self._listener = listener
        self._sink = CollectSink()
        self._untold: list[str] = []
        self._fault: Error | None = None
        job = make_job(plan, self._sink, "follow" if follow else "drain")
        self.stream = ResultStream(plan.writes[0], self._frames(), self.close, endless=follow, report=job.report)
        self.handle = JobHandle(job, label, wording_for(label), self.warn, self._end, warns_as_it_runs=follow)

    def set_plan(self, plan: planner.Plan) -> None:
        self.plan = plan
        self.topics = {topic for table in plan.tables if (topic := table_options.topic_of(table))}
        self.scans = [node for node in nodes_of(plan.outputs) if isinstance(node, Scan)]

    def on_replaced(self, table: Table, lost_columns: Collection[str] | None) -> None:
        """A table has got new rows: in place, where it has only lost some columns, or else (None) anew.

        A query that ends goes on with the rows that were there when it began.
        """

    def row(self) -> tuple[object, ...]:
        """Its row in `sys.queries`."""
        report, running_ms = self.handle.job.report(), int(1000 * (time.monotonic() - self._started_s))
        sizes = sum(node.state_bytes for node in report.nodes), report.memory_bytes
        return (
            self.id,
            self.stream.endless,
            running_ms,
            report.messages_read,
            report.rows_written,
            *sizes,
            hide_secrets(self._sql),
        )

    def warn(self, text: str) -> None:
        """A query that ends tells its listener on the reader's thread, which is that of its own script."""
        self.stream.warnings.append(text)
        del self.stream.warnings[:-MAX_KEPT_WARNINGS]
        (self._listener.on_warning if self.stream.endless else self._untold.append)(text)

    def cancel(self, fault: Error | None = None) -> None:
        """Never waits. The reader gets `fault`; by default, only that of a result which is now incomplete gets one."""
        self._fault = self._fault or fault or (None if self.stream.endless else QueryCancelledError())
        self.handle.request_stop()
        self._sink.end(discard=True)

    def close(self) -> None:
        self.cancel()
        self.handle.wait()

    def _end(self, handle: JobHandle) -> None:
        self._sink.end()
        self.on_end()

    def _frames(self) -> Iterator[pl.DataFrame]:
        yield from self._sink
        if self._fault:
            raise self._fault
        try:
            self.handle.join()
        finally:
            for text in self._untold:
                self._listener.on_warning(text)
        if not self.stream.endless and (report := self.handle.job.report()).rejected_all_input:
            raise JobError(f"{self.handle.label} rejected all of its input: {''.join(report.reject_reasons[:1])}")


class RunningQueries:
    """The queries of all sessions of a database, each with its session."""

    def __init__(self) -> None:
        self._sessions: dict[Query, object] = {}
        self._lock = threading.Lock()

    def start(self, query: Query, session: object) -> None:
        with self._lock:
            self._sessions[query] = session
        query.on_end = lambda: self._remove(query)
        query.handle.start()

    def of(self, session: object | None = None) -> list[Query]:
        with self._lock:
            return [query for query, owner in self._sessions.items() if session in (None, owner)]

    def close(self, session: object | None = None) -> None:
        """End the queries of one session, or of all."""
        queries = self.of(session)
        for query in queries:
            query.cancel()
        for query in queries:
            query.handle.wait()

    def evict(self, topic: str, reason: str) -> None:
        """Before a topic is deleted. A query that has not finished in time fails, as it would miss rows."""
        deadline_s = time.monotonic() + EVICTION_TIMEOUT_S
        for query in self.of():
            if topic in query.topics and (query.stream.endless or not query.handle.wait(deadline_s - time.monotonic())):
                query.cancel(Error(f"{query.handle.label} has ended, as {reason}"))

    def on_replaced(self, table: Table, lost_columns: Collection[str] | None) -> None:
        for query in self.of():
            query.on_replaced(table, lost_columns)

    def _remove(self, query: Query) -> None:
        with self._lock:
            del self._sessions[query]
