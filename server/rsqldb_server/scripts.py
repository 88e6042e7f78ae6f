"""Accepts scripts whole, from many clients at once, and sees them through even if the process is killed."""

import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace

from rsqldb.client.sql_client import READING, Script
from rsqldb.common.errors import SqlError
from rsqldb.common.metadata_table import MetadataTable
from rsqldb.common.serde import stored
from rsqldb.connectors.file_access import FileAccess
from rsqldb.results.stream import ResultStream
from rsqldb.session.database import Database
from rsqldb.session.executor import prepare
from rsqldb.session.prepared_script import PreparedScript, ScriptRequest
from rsqldb.session.session import Session
from rsqldb.sql.parser import statements as s
from rsqldb_server import job_ids
from rsqldb_server.errors import HttpError
from rsqldb_server.job_ids import JobIdEntry

Claim = tuple[str, str]
"""A kind of thing and its name."""

_TURN_TIMEOUT_S = 60
_NOT_TO_REPEAT = (s.DropTopic, s.AlterTopic, s.JobCommand)
"""Done a second time, these could undo what has happened since the first."""


@stored("Order")
@dataclass(frozen=True)
class AcceptedRequest:
    script: Script
    job_id: str | None = None
    start: bool | None = None
    java: bool = False
    """Each statement is listed under an id, and a SELECT is a job."""


@stored("Unfinished")
@dataclass(frozen=True)
class PendingScript:
    order: AcceptedRequest
    settings: Mapping[str, str]
    files: FileAccess | None


@dataclass(frozen=True)
class AcceptedScript:
    prepared: PreparedScript
    entries: Mapping[str, JobIdEntry]
    key: str = field(default_factory=lambda: f"{time.time_ns():020}-{secrets.token_hex(4)}")


class ScriptExecutor:
    """A script claims the tables, topics and jobs that it changes; another that needs one of them waits its turn."""

    def __init__(self, database: Database) -> None:
        store = database.store if database.kept else None
        self.unfinished: MetadataTable[PendingScript] = MetadataTable(
            store, "sys.scripts", [PendingScript, AcceptedRequest, Script, FileAccess]
        )
        self.submitted: MetadataTable[JobIdEntry] = MetadataTable(store, "sys.job-ids", [JobIdEntry])
        self.stopping = False
        self._claims: dict[str, frozenset[Claim]] = {}
        self._turn = threading.Condition()

    def prepare(
        self, session: Session, order: AcceptedRequest, show: Callable[[ResultStream], None] = lambda feed: None
    ) -> AcceptedScript:
        """Changes nothing."""
        script = order.script
        ids = job_ids.ids_of(order.job_id, script.statements, order.java)
        statements = [
            job_ids.as_job(each, ids[at]) if order.java and at in ids else each
            for at, each in enumerate(script.statements)
        ]
        prepared = prepare(
            session, ScriptRequest(statements, show, script.follows, script.repeatable, ids, order.start)
        )
        if not (ids or order.java):
            return AcceptedScript(prepared, {})
        entries = job_ids.submitted(statements, ids, prepared.planned, order.start is False)
        self._check_no_job_is_left_behind(prepared, order.job_id)
        return AcceptedScript(prepared, entries)

    def accept(self, session: Session, order: AcceptedRequest, show: Callable[[ResultStream], None]) -> AcceptedScript:
        """`run` must follow."""
        statements = order.script.statements
        changing = [each for each in statements if not is_reading(each) or order.java]
        if all(isinstance(each.body, s.StopJob | s.DropJob) for each in changing):  # A job can be ended at any time.
            return self.prepare(session, order, show)
        accepted = self._claim(session, order, show)
        try:
            repeatable = order.script.repeatable and not any(isinstance(e.body, _NOT_TO_REPEAT) for e in changing)
            if repeatable and not session.temporary and not _is_one_step(changing):
                self.unfinished.write({accepted.key: PendingScript(order, session.settings.given, session.files)})
        except BaseException:
            self._release(accepted)
            raise
        return accepted

    def run(self, accepted: AcceptedScript) -> None:
        try:
            self.submitted.write(accepted.entries)
            for action in accepted.prepared.actions:
                if self.stopping:
                    raise HttpError(503, "the server is stopping")
                action()
        finally:
            try:
                if not self.stopping:
                    self.unfinished.write({accepted.key: None})
            finally:
                self._release(accepted)

    def will_start(self, job: str) -> bool:
        return any(("job", job) in claims for claims in self._claims.copy().values())

    def _claim(self, session: Session, order: AcceptedRequest, show: Callable[[ResultStream], None]) -> AcceptedScript:
        deadline_s = time.monotonic() + _TURN_TIMEOUT_S
        with self._turn:
            while True:
                before = _things(PreparedScript(session, ScriptRequest((), show)))
                accepted = self.prepare(session, order, show)
                after = _things(accepted.prepared)
                claims = frozenset(key for key in before.keys() | after.keys() if before.get(key) != after.get(key))
                claims |= {("job", job.name) for job in accepted.prepared.planned}
                if not (taken := claims & frozenset().union(*self._claims.values())):
                    self._claims[accepted.key] = claims
                    return accepted
                if not self._turn.wait(deadline_s - time.monotonic()):
                    kind, name = min(taken)
                    raise HttpError(
                        409, f"an earlier script is still at work on the {kind} {name}; send this one later"
                    )

    def _release(self, accepted: AcceptedScript) -> None:
        if accepted.key in self._claims:
            with self._turn:
                del self._claims[accepted.key]
                self._turn.notify_all()

    def _check_no_job_is_left_behind(self, prepared: PreparedScript, job_id: str | None) -> None:
        """Ids go by place, so a statement put before a job would otherwise start that job a second time."""
        planned = [job for job in prepared.planned if not job.once]
        if not job_id or all(job.change != "new" for job in planned):
            return
        names = {job.name for job in planned}
        for name, entry in self.submitted.records.items():
            old = prepared.jobs.get(entry.job or "")
            if job_id in (name, name.rpartition("@")[0]) and old and not old.is_insert_values and old.name not in names:
                raise SqlError(
                    f"job {old.name} came from an earlier script with the id {job_id}, and this one has no job in its "
                    "place; remove that job first, or use another id"
                )


def is_reading(statement: s.Statement) -> bool:
    return isinstance(statement.body, READING)


def dry_run(scripts: ScriptExecutor, session: Session, order: AcceptedRequest) -> tuple[AcceptedScript, list[str]]:
    """With warnings. A script that is refused only because jobs have changed still says which."""
    try:
        return scripts.prepare(session, order), []
    except SqlError as refusal:
        lenient = copy(session)
        lenient.settings = lenient.first_settings = session.settings.changed("pipeline.on-change", "rebuild")
        return scripts.prepare(lenient, order), [f"as it stands, the script would be refused: {refusal}"]


def without_queries(order: AcceptedRequest) -> AcceptedRequest:
    return replace(order, script=replace(order.script, follow="none"))


def _is_one_step(statements: Sequence[s.Statement]) -> bool:
    return len(statements) == 1 and not getattr(statements[0].body, "select", None)


def _things(prepared: PreparedScript) -> dict[Claim, object]:
    kinds: Mapping[str, Mapping[str, object]] = {
        "table": prepared.catalog.lasting,
        "topic": prepared.topics,
        "job": prepared.jobs,
    }
    return {(kind, name): thing for kind, things in kinds.items() for name, thing in things.items()}
