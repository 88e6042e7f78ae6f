"""A script's dry run."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

from rsqldb.catalog.catalog import Catalog
from rsqldb.catalog.describing import quoted_text
from rsqldb.client.sql_client import JobChange, PlannedJob
from rsqldb.common.errors import SourceLocation, SqlError, SqlText
from rsqldb.common.types import SqlType
from rsqldb.jobs.record import JobRecord
from rsqldb.results.stream import ResultStream
from rsqldb.session.inference import with_inferred_columns
from rsqldb.session.session import Session
from rsqldb.sql.parser import statements as s
from rsqldb.sql.planner import PlanSettings
from rsqldb.sql.udf.catalog import SessionFunctions
from rsqldb_storage.settings import TopicConfig


@dataclass(frozen=True)
class ScriptRequest:
    """A script, and how its sender wants it run."""

    statements: Sequence[s.Statement]
    show: Callable[[ResultStream], None]
    """Reads a statement's rows to their end or, if they have none, sees to it that somebody does."""
    follows: Callable[[s.Select], bool] = lambda select: False
    """Which queries go on with new input."""
    repeatable: bool = True
    """Sending it again skips the INSERT ... VALUES that have finished."""
    job_ids: Mapping[int, str] = field(default_factory=dict)
    """The sender's names for its jobs, by the place of their statements."""
    start: bool | None = None
    """False stores new jobs as stopped. True starts even those that were stopped."""


class PreparedScript:
    """Copies of all that statements change, as each statement would find them, and the actions that will do it."""

    def __init__(self, session: Session, request: ScriptRequest) -> None:
        self.session = session
        self.database = session.database
        self.request = request
        self.catalog = Catalog(self.database.catalog.records, session.temporary, partial(with_inferred_columns, self))
        self.functions = SessionFunctions(self.database.functions, session.temporary_functions)
        self.jobs = dict(self.database.jobs.records)
        self.settings = session.settings
        bodies = [statement.body for statement in request.statements]
        self.altered_tables = {body.name.text.casefold() for body in bodies if isinstance(body, s.AlterTable)}
        self.altered_topics = {body.name.text for body in bodies if isinstance(body, s.AlterTopic)}
        self.writers: Counter[str] = Counter()
        """How many jobs so far would have had each name."""
        self.planned: list[PlannedJob] = []
        self.warnings: list[str] = []
        self.shown: list[ResultStream] = []
        """The results that are known without running anything."""
        self._places = {statement.text.start.offset: at for at, statement in enumerate(request.statements)}
        self.actions: list[Callable[[], object]] = []

    @cached_property
    def topics(self) -> dict[str, TopicConfig]:
        """Asked only where it is needed, so that other statements work while a broker is down."""
        return {topic.name: topic.config for topic in self.database.store.topics()}

    @property
    def plan_settings(self) -> PlanSettings:
        return PlanSettings(self.settings["table.local-time-zone"], self.settings["state.ttl"] or None, self.functions)

    def job_id(self, sql: SqlText) -> str | None:
        return self.request.job_ids.get(self._places.get(sql.start.offset, -1))

    def plan_job(self, record: JobRecord, change: JobChange, sql: SqlText) -> None:
        self.planned.append(
            PlannedJob(record.name, change, self._places.get(sql.start.offset, -1), record.is_insert_values)
        )

    def defer(self, action: Callable[[], object]) -> None:
        self.actions.append(action)

    def note(self, text: str) -> None:
        self.defer(partial(self.session.listener.on_notice, text))

    def warn(self, text: str) -> None:
        self.warnings.append(text)
        self.defer(partial(self.session.listener.on_warning, text))

    def show(self, columns: Mapping[str, SqlType], rows: Sequence[Sequence[object]], verbatim: bool = False) -> None:
        self.shown.append(feed := ResultStream.of(columns, rows, verbatim))
        self.defer(partial(self.request.show, feed))

    def refuse_if_needed(self, what: str, needs: Callable[[JobRecord], bool], place: SourceLocation) -> None:
        for job in self.jobs.values():
            if job.state != "finished" and not job.is_insert_values and needs(job):
                raise SqlError(f"job {job.name} needs {what}; DROP JOB {quoted_text(job.name)} first", place)
