"""What the server adds to the executor: a log by which accepted scripts outlast a kill, and the Java routes' ids."""

import secrets
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass, replace
from functools import partial

from rsqldb.common.errors import SqlError
from rsqldb.common.metadata_table import MetadataTable
from rsqldb.common.serde import stored
from rsqldb.connectors.file_access import FileAccess
from rsqldb.session import executor
from rsqldb.session.database import Database
from rsqldb.session.deployment.manifests import Manifests
from rsqldb.session.locks import LockSet, LockTable, Resource
from rsqldb.session.prepared_script import PreparedScript, Show
from rsqldb.session.query import QueryCancelledError
from rsqldb.session.script import READING, Script
from rsqldb.session.session import Session
from rsqldb.session.statements import values
from rsqldb.sql.parser import statements as s
from rsqldb_server import idempotency, job_ids
from rsqldb_server.errors import HttpError
from rsqldb_server.job_ids import JobIdEntry

_NOT_TO_REPEAT = (s.DropTopic, s.AlterTopic, s.JobCommand, s.CancelQuery, s.ChangeRows, s.RenameView)
"""Done a second time, these could undo what has happened since the first."""


@stored("Order")
@dataclass(frozen=True)
class _LoggedScript:
    """How the log holds a script. The stored format has the last three fields beside it."""

    script: Script
    job_id: str | None = None
    start: bool | None = None
    java: bool = False


@stored("Unfinished", logged="order")
@dataclass(frozen=True)
class PendingScript:
    """A script that was accepted, and has not been seen to end."""

    logged: _LoggedScript
    settings: Mapping[str, str]
    files: FileAccess | None

    @classmethod
    def of(cls, script: Script, settings: Mapping[str, str], files: FileAccess | None) -> "PendingScript":
        return cls(_LoggedScript(script, script.job_id, script.start, script.java), settings, files)

    @property
    def script(self) -> Script:
        """Nobody is left to read its queries, so none of them follows its input."""
        logged = self.logged
        script = replace(logged.script, follow="none", request_id=logged.script.request_id or values.KNOWN_BY_CONTENT)
        return replace(script, job_id=logged.job_id, start=logged.start, java=logged.java)


@dataclass(frozen=True)
class AcceptedScript:
    prepared: PreparedScript
    entries: Mapping[str, JobIdEntry]
    key: str = ""
    """Its place in the log."""


class ScriptLog:
    def __init__(self, database: Database) -> None:
        store = database.store if database.kept else None
        self.unfinished: MetadataTable[PendingScript] = MetadataTable(
            store, "sys.scripts", [PendingScript, _LoggedScript, Script, FileAccess]
        )
        self.submitted: MetadataTable[JobIdEntry] = MetadataTable(store, "sys.job-ids", [JobIdEntry])
        self.manifests = Manifests(database)
        self._completed = idempotency.CompletedRequests(store)
        self._key_locks = LockTable()
        self.stopping = False
        self._database = database

    def prepare(self, session: Session, script: Script) -> AcceptedScript:
        """Changes nothing."""
        return self._with_ids(executor.prepare(session, self.manifests.pruning(session, script)))

    def accept(self, session: Session, script: Script, show: Show) -> AcceptedScript:
        """`run` must follow."""
        key = f"{time.time_ns():020}-{secrets.token_hex(4)}"
        with ExitStack() as undo:
            is_repeat = False
            if idempotency.is_keyed(script):
                self._key_locks.acquire(
                    key, LockSet(exclusive={Resource("request", "of this Idempotency-Key", hash(script.request_id))})
                )
                undo.callback(self._key_locks.release, key)
                if is_repeat := script in self._completed:
                    script = replace(script, request_id=None, deployment=None, prune=False).with_statements(
                        filter(is_reading, script.statements)
                    )
            changing = [each for each in script.statements if not is_reading(each) or script.java]
            repeatable = script.repeatable and not any(isinstance(each.body, _NOT_TO_REPEAT) for each in changing)
            is_logged = repeatable and not session.temporary and (script.prune or _has_several_steps(changing))
            if is_logged and script.request_id is None:
                script = replace(script, request_id=key).with_statements(script.statements)
            prepared = executor.accept(session, self.manifests.pruning(session, script), show)
            undo.callback(executor.release, prepared)
            accepted = replace(self._with_ids(prepared), key=key)
            if is_repeat:
                prepared.note("this Idempotency-Key has been used before, so the script changed nothing this time")
            if is_logged:
                self.unfinished.write({key: PendingScript.of(script, session.settings.given, session.files)})
            undo.pop_all()
        return accepted

    def run(self, accepted: AcceptedScript) -> None:
        script = accepted.prepared.script
        is_over = not idempotency.is_keyed(script)  # A keyed script that fails may be sent again.
        with ExitStack() as held:
            held.callback(self._key_locks.release, accepted.key)
            held.callback(executor.release, accepted.prepared)
            try:
                self.submitted.write(accepted.entries)
                self.manifests.record(accepted.prepared)
                executor.run(accepted.prepared, partial(self._check_goes_on, accepted.prepared))
                self.manifests.record(accepted.prepared)
                self._check_not_stopping()  # A stop may have cut its last wait short.
                if not is_over:
                    self._completed.add(script)
                    is_over = True
            finally:
                if not self.stopping:
                    self.unfinished.write({accepted.key: None})
                    if is_over and script.request_id:
                        values.forget_request(self._database.jobs, script.request_id)

    def will_start(self, job: str) -> bool:
        return self._database.locks.is_locked(Resource("job", job.casefold()))

    def _check_goes_on(self, prepared: PreparedScript) -> None:
        self._check_not_stopping()
        if prepared.abandoned and prepared.script.interactive:
            raise QueryCancelledError

    def _check_not_stopping(self) -> None:
        if self.stopping:
            raise HttpError(503, "the server is stopping")

    def _with_ids(self, prepared: PreparedScript) -> AcceptedScript:
        script = prepared.script
        if not (prepared.job_ids or script.java):
            return AcceptedScript(prepared, {})
        self._check_no_job_is_left_behind(prepared, script.job_id)
        entries = job_ids.submitted(prepared.statements, prepared.job_ids, prepared.planned, script.start is False)
        return AcceptedScript(prepared, entries)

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


def dry_run(scripts: ScriptLog, session: Session, script: Script) -> tuple[AcceptedScript, str | None]:
    """With the refusal, if any. A script that is refused only because jobs have changed still says which."""
    try:
        return scripts.prepare(session, script), None
    except SqlError as refusal:
        lenient = copy(session)
        lenient.settings = lenient.first_settings = session.settings.changed("pipeline.on-change", "rebuild")
        return scripts.prepare(lenient, script), str(refusal)


def _has_several_steps(changing: Sequence[s.Statement]) -> bool:
    """A query that is among them is a job."""
    return len(changing) > 1 or any(
        getattr(each.body, "select", None) or isinstance(each.body, s.Select) for each in changing
    )
