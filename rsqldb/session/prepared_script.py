"""A script that has been checked, and the steps that will run it."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TypeVar

from rsqldb.catalog.catalog import Catalog
from rsqldb.catalog.describing import quoted_text
from rsqldb.common.errors import SourceLocation, SqlError, SqlText
from rsqldb.common.types import SqlType
from rsqldb.jobs.record import JobRecord
from rsqldb.results.stream import ResultStream
from rsqldb.session import job_ids
from rsqldb.session.inference import with_inferred_columns
from rsqldb.session.locks import LockSet, Resource
from rsqldb.session.script import JobChange, PlannedJob, Script
from rsqldb.session.session import Session
from rsqldb.sql.ir.relations import StoredTime, Table
from rsqldb.sql.ir.table_options import topic_of
from rsqldb.sql.parser import statements as s
from rsqldb.sql.planner import PlanSettings, unpack
from rsqldb.sql.udf.catalog import SessionFunctions
from rsqldb_engine.connectors.topic.result_headers import holds_upserts
from rsqldb_storage.settings import TopicConfig

T = TypeVar("T")

Action = Callable[[], object]
Show = Callable[[ResultStream], None]
"""Reads a statement's rows to their end or, if they have none, sees to it that somebody does."""

_NO_SCRIPT = Script("")


@dataclass
class Step:
    """What one statement does, in order. Only its waits may take long, as they may depend on a job."""

    locks: LockSet = field(default_factory=LockSet)
    waits_before: list[Action] = field(default_factory=list)
    changes: list[Action] = field(default_factory=list)
    """No query on what they change starts while they are under way."""
    waits_after: list[Action] = field(default_factory=list)
    """The step has released its locks by then."""


class PreparedScript:
    """Copies of all that statements change, as each statement would find them, and the steps that will do it."""

    def __init__(
        self, session: Session, script: Script = _NO_SCRIPT, show: Show = lambda stream: None, lock_owner: object = None
    ) -> None:
        self.session = session
        self.database = session.database
        self.script = script
        self.deliver = show
        self.lock_owner = lock_owner
        self.abandoned = False
        """Its sender has left. Its changes go on, but its queries end."""
        self.job_ids = job_ids.ids_of(script.job_id, script.statements, script.java)
        """The sender's names for its jobs, by the place of their statements."""
        self.statements = [
            job_ids.as_job(each, self.job_ids[at]) if script.java and at in self.job_ids else each
            for at, each in enumerate(script.statements)
        ]
        self.catalog = Catalog(self.database.catalog.records, session.temporary, partial(with_inferred_columns, self))
        self.functions = SessionFunctions(self.database.functions, session.temporary_functions)
        self.jobs = dict(self.database.jobs.records)
        self.settings = session.settings
        bodies = [statement.body for statement in self.statements]
        self.altered_tables = {body.name.text.casefold() for body in bodies if isinstance(body, s.AlterTable)}
        self.altered_topics = {body.name.text for body in bodies if isinstance(body, s.AlterTopic)}
        self.writers: Counter[str] = Counter()
        """How many jobs so far would have had each name."""
        self.upsert_topics: dict[str, tuple[StoredTime, ...]] = {}
        """Those into which its jobs will write upserts under no primary key, with their time columns."""
        self.contexts: list[AbstractContextManager[None]] = []
        """What is to hold while it runs."""
        self.planned: list[PlannedJob] = []
        self.warnings: list[str] = []
        self.shown: list[ResultStream] = []
        """The results that are known without running anything."""
        self._places = {statement.text.start: at for at, statement in enumerate(self.statements)}
        self.steps = [Step()]

    def restarted(self) -> "PreparedScript":
        """The same script with no statement prepared, which knows from the start where its jobs write upserts."""
        again = PreparedScript(self.session, self.script, self.deliver, self.lock_owner)
        again.upsert_topics = self.upsert_topics
        return again

    @cached_property
    def topics(self) -> dict[str, TopicConfig]:
        """Asked only where it is needed, so that other statements work while a broker is down."""
        return {topic.name: topic.config for topic in self.database.store.topics()}

    @property
    def plan_settings(self) -> PlanSettings:
        settings, mode = self.settings, self.settings["execution.runtime-mode"]
        if mode == "streaming" and self.topics_end:
            mode = "bounded"
        zone, ttl_us = settings["table.local-time-zone"], settings["state.ttl"] or None
        return PlanSettings(zone, ttl_us, self.functions, mode, self._upserts_in)

    @property
    def topics_end(self) -> bool:
        """Whether its jobs read only what their topics hold now."""
        is_batch = self.settings["execution.runtime-mode"] == "batch"
        return is_batch or (not self.database.kept and self.session.mode != "follow")

    def _upserts_in(self, table: Table) -> tuple[StoredTime, ...] | None:
        if (topic := topic_of(table)) is None:
            return None
        if topic in self.upsert_topics:
            return self.upsert_topics[topic]
        if not holds_upserts(self.database.store, topic):
            return None
        plans = (unpack(job.plan) for job in self.jobs.values() if job.plan and topic in job.topics)
        return tuple(time for plan in plans for time in plan.upserted_topics.get(topic, ()))

    def job_id(self, sql: SqlText) -> str | None:
        return self.job_ids.get(self._places.get(sql.start, -1))

    def plan_job(self, record: JobRecord, change: JobChange, sql: SqlText) -> None:
        is_computed = record.view or change == "rebuilt" or self.settings["pipeline.on-change"] != "keep"
        rewrites = change in ("changed", "rebuilt") and is_computed
        at, rereads = self._places.get(sql.start, -1), rewrites or change == "new"
        self.planned.append(PlannedJob(record.name, change, at, record.is_insert_values, rereads, rewrites))

    def lock(self, kind: str, name: str, *, exclusive: bool = True, temporary: bool = False) -> None:
        """Declare that the present statement changes something or, if not `exclusive`, relies on it."""
        locks = self.steps[-1].locks
        resource = Resource(kind, name.casefold(), id(self.session) if temporary else 0)
        (locks.exclusive if exclusive else locks.shared).add(resource)

    def rely_on(self, relations: Iterable[str]) -> None:
        for name in relations:
            self.lock("table", name, exclusive=False, temporary=name.casefold() in self.catalog.temporary)

    def wait_before(self, wait: Action) -> None:
        self.steps[-1].waits_before.append(wait)

    def defer(self, change: Callable[[], T], then_wait: Callable[[T], object] | None = None) -> None:
        """`then_wait` gets what `change` has returned."""
        results: list[T] = []
        self.steps[-1].changes.append(lambda: results.append(change()))
        if then_wait:
            self.wait_after(lambda: then_wait(results[0]))

    def wait_after(self, wait: Action) -> None:
        self.steps[-1].waits_after.append(wait)

    def note(self, text: str) -> None:
        self.defer(partial(self.session.listener.on_notice, text))

    def warn(self, text: str) -> None:
        self.warnings.append(text)
        self.defer(partial(self.session.listener.on_warning, text))

    def show(self, columns: Mapping[str, SqlType], rows: Sequence[Sequence[object]], verbatim: bool = False) -> None:
        self.shown.append(result_stream := ResultStream.of(columns, rows, verbatim))
        self.wait_after(partial(self.deliver, result_stream))

    def refuse_if_needed(self, what: str, needs: Callable[[JobRecord], bool], place: SourceLocation) -> None:
        for job in self.jobs.values():
            if job.state != "finished" and not job.is_insert_values and needs(job):
                raise SqlError(f"job {job.name} needs {what}; DROP JOB {quoted_text(job.name)} first", place)
