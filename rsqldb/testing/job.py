"""`JobTest`, which runs a job script under test."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Self

from rsqldb.catalog.catalog import CatalogEntry
from rsqldb.client import producer
from rsqldb.client.results import Result
from rsqldb.common import option_types as q
from rsqldb.common.errors import near_miss
from rsqldb.common.types import TypeKind
from rsqldb.results.stream import ResultStream
from rsqldb.session import executor
from rsqldb.session.prepared_script import PreparedScript
from rsqldb.session.script import Script
from rsqldb.session.statements.functions import register
from rsqldb.sql import planner
from rsqldb.sql.ir import table_options
from rsqldb.sql.ir.relations import Table
from rsqldb.sql.ir.table_options import topic_of
from rsqldb.sql.parser import statements as s
from rsqldb.sql.parser.script import parse_script
from rsqldb.testing import comparing
from rsqldb.testing.files import read_text
from rsqldb.testing.memory import in_memory, with_topics_in_memory
from rsqldb.testing.stepping import SteppedSession, topics_of
from rsqldb_storage.errors import Error
from rsqldb_storage.messages import Values

_MICROSECOND = timedelta(microseconds=1)
_QUERY = re.compile(r"\s*(\(|(SELECT|WITH|VALUES)\b)", re.IGNORECASE)


class JobTest:
    """Runs a script's jobs in memory, by a clock that stands still until it is moved.

    Each method returns once the jobs have done all that follows from it. The pytest fixture `rsqldb_job` makes one.
    """

    def __init__(
        self,
        script: str | os.PathLike[str],
        *,
        variables: Mapping[str, object] | None = None,
        settings: Mapping[str, object] | None = None,
        functions: Mapping[str, Callable[..., Any]] | None = None,
        start: str | datetime = "2025-01-01 00:00:00",
    ) -> None:
        """`functions` are registered by name, and hide those that the script creates. `start` sets the clock."""
        request = Script(read_text(Path(script)), str(script), _as_text(variables), repeatable=False)
        request = request.with_statements(map(with_topics_in_memory, request.statements))
        self._now_us = _instant_us(start, "UTC")
        self._drained = False
        self._stated_rejects: Sequence[str] = ()
        self._session = SteppedSession(lambda: self._now_us, _as_text(settings))
        try:
            for name, code in (functions or {}).items():
                register(self._session.database, code, name)
            executor.execute(self._session, request)
            self._session.start_jobs()
        except BaseException:
            self._session.close()
            raise

    def feed(self, table: str, rows: Any) -> None:
        """Append to a table or a topic, as `Connection.produce` does."""
        self._destination(table).write(rows, None, None)
        self._session.settle()

    def delete(self, table: str, rows: Any) -> None:
        """Delete from a table with a primary key. The rows need only their keys."""
        destination = self._destination(table)
        for values in destination.encoded(rows):
            messages = destination.messages(values, None, None)
            if messages.keys is None:
                raise Error(f"only a table of upserts, with a primary key, takes deletes, and {table} is none")
            if None in messages.keys.to_list():
                raise Error(f"a row to delete from {table} has no key")
            deletes = replace(messages, values=Values.repeat(None, len(values)))
            self._session.database.store.write(destination.topic, deletes)
        self._session.settle()

    def move_clock(self, time: str | datetime | timedelta) -> None:
        """To a time, or by a length of time."""
        now_us = self._now_us + time // _MICROSECOND if isinstance(time, timedelta) else _instant_us(time, "UTC")
        if now_us < self._now_us:
            raise Error("the clock cannot go back; give the test an earlier start")
        self._now_us = now_us
        self._session.settle()

    def move_watermark(self, time: str | datetime, table: str | None = None) -> None:
        """Of one table, or of all that have an event time and that no job writes."""
        jobs = self._session.jobs
        chosen = {self._destination(table).topic} if table else set()
        chosen = chosen or {topic for job in jobs for topic in job.reads if not any(topic in o.writes for o in jobs)}
        moved = False
        for job in jobs:
            for rank, scan in job.scans():
                if scan.event_time and topics_of([scan.table]) & chosen:
                    is_instant = scan.event_time.time.type.kind == TypeKind.TIMESTAMP_LTZ
                    job.run.raise_watermark(rank, _instant_us(time, job.plan.settings.zone if is_instant else "UTC"))
                    moved = True
        if not moved:
            raise Error(f"no job reads {table or 'a table'} by event time, so there is no watermark to move")
        self._session.settle()

    def drain(self) -> None:
        """End all input, which closes every window."""
        self._drained = True
        self._session.drain()

    def query(self, sql: str) -> Result:
        """The rows so far of a table, a view or a SELECT."""
        return Result(self._rows(sql))

    def expect(self, sql: str, rows: Any) -> None:
        """Assert that a table, a view or a SELECT has these rows so far, and no others."""
        __tracebackhide__ = True
        encoded = producer.Destination(self._session.database.store, "").encoded(rows)
        expected = [line.decode().strip() for values in encoded for line in values.to_list() if line]
        try:
            comparing.check_rows(sql, expected, self._rows(sql))
        except comparing.MismatchError as mismatch:
            raise comparing.with_rejects(mismatch, self._rejects()) from None

    def expect_rejects(self, *texts: str) -> None:
        """Assert that there is one reject so far for each text, which stands in its reason or its message."""
        __tracebackhide__ = True
        self._stated_rejects = texts
        comparing.check_rejects(texts, self._rejects())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        """Fails if a row was rejected that the test has not expected."""
        __tracebackhide__ = True
        try:
            if kind is None and len(self._rejects()) > len(self._stated_rejects):
                self.expect_rejects(*self._stated_rejects)
        finally:
            self._session.close()

    def _rejects(self) -> list[str]:
        rejects = self.query("SELECT reason, message FROM sys.rejects")
        return [" ".join(f"{reason} <- {message}".split()) for reason, message in rejects]

    def _prepared(self) -> PreparedScript:
        """Its catalog has each table as its messages lie in memory."""
        prepared = PreparedScript(self._session)
        writes = (write for job in self._session.jobs for write in job.plan.writes if write.updating)
        # A topic's own headers say which of its messages are upserts. The topic that stands in for a broker's does not.
        keys = {write.table.name: write.key for write in writes if write.table and not topic_of(write.table)}
        for key, entry in prepared.catalog.entries().items():
            if isinstance(entry.relation, Table):
                table = in_memory(entry.relation)
                own_key = table.primary_key or (() if table.changelog else keys.get(table.name) or ())
                prepared.catalog.temporary[key] = CatalogEntry(replace(table, primary_key=own_key))
        return prepared

    def _destination(self, name: str) -> producer.Destination:
        if self._drained:
            raise Error("the input has ended, as the test has drained it")
        catalog, store = self._prepared().catalog, self._session.database.store
        tables = [entry.relation for entry in catalog.entries().values() if isinstance(entry.relation, Table)]
        named = [table for table in tables if table.name.casefold() == name.casefold()]
        if not (found := named or [table for table in tables if table_options.topic_of(table) == name]):
            raise Error(f"the script has no table or topic {name}{near_miss(name, [table.name for table in tables])}")
        zone = self._session.settings["table.local-time-zone"]
        return producer.Destination(store, str(table_options.topic_of(found[0])), found[0], zone)

    def _rows(self, sql: str) -> ResultStream:
        bodies = [statement.body for statement in parse_script(sql if _QUERY.match(sql) else f"SELECT * FROM {sql}")]
        if len(bodies) != 1 or not isinstance(select := bodies[0], s.Select):
            raise Error(f"a test looks at a table, a view or one SELECT, and not at: {sql:.200}")
        prepared = self._prepared()
        plan = planner.plan_select(
            select.query, prepared.catalog, prepared.plan_settings, emit_changes=select.emit_changes
        )
        return self._session.result_of(plan)


def _as_text(given: Mapping[str, object] | None) -> dict[str, str]:
    return {name: str(value) for name, value in (given or {}).items()}


def _instant_us(time: str | datetime, zone: str) -> int:
    return q.read("the time", str(time), lambda text: q.instant_us(text, zone))
