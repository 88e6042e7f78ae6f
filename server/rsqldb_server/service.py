"""The database and the server's state, which the HTTP routes and the wire protocols share."""

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from rsqldb.results.stream import ResultStream
from rsqldb.session.database import Database
from rsqldb.session.executor import discard
from rsqldb.session.script import Script
from rsqldb_engine.jobs.handle import STOP_TIMEOUT_S
from rsqldb_server.auth import Users
from rsqldb_server.clients.event_streams import EventStreams
from rsqldb_server.clients.sessions import ClientSession, ClientSessions, Listener
from rsqldb_server.config import ServerSettings
from rsqldb_server.errors import HttpError, described, log
from rsqldb_server.scripts import AcceptedScript, ScriptLog
from rsqldb_storage.common.notify import ScheduledTask
from rsqldb_storage.errors import Error

if TYPE_CHECKING:
    from rsqldb_server.replication.replica import Replica

_UPKEEP_INTERVAL_S = 5.0
_STOPPING_INTERVAL_S = 0.01


class Service:
    """Runs clients' scripts on one database, and keeps their sessions and streams."""

    def __init__(self, database: Database, settings: ServerSettings) -> None:
        self.database = database
        self.settings = settings
        self.users = Users(settings.users)
        self.sessions = ClientSessions(database, settings)
        self.scripts = ScriptLog(database)
        self.streams = EventStreams(settings)
        self.replica: Replica | None = None
        """A server's part in replication."""
        self.at_stop: set[Callable[[], None]] = set()
        """Wakes the requests that wait for messages."""
        self._lock = threading.Lock()
        self._running: dict[threading.Thread, ClientSession] = {}
        self._places_taken = 0
        self._upkeep = ScheduledTask("server upkeep", self._keep_up, enabled=True)
        self._upkeep.set(_UPKEEP_INTERVAL_S)

    @property
    def queries(self) -> int:
        """How many scripts and queries are running."""
        return self._places_taken

    def start(
        self,
        client_session: ClientSession,
        script: Script,
        show: Callable[[ResultStream], None],
        hear: Listener,
        end: Callable[[BaseException | None], None],
        begin: Callable[[AcceptedScript], None] = lambda accepted: None,
    ) -> AcceptedScript:
        """Accept a script, or raise. It runs on a thread of its own, whatever becomes of its sender."""
        self._take_place()
        try:
            accepted = self.scripts.accept(client_session.session, script, show)
        except BaseException:
            self._leave_place()
            raise

        def run() -> None:
            error = None
            try:
                with client_session.notices.heard_by(hear):
                    self.scripts.run(accepted)
            except BaseException as raised:
                error = raised
            self._leave_place()
            try:
                end(error)
            finally:
                del self._running[thread]

        begin(accepted)
        thread = threading.Thread(target=run, name="rsqldb script", daemon=True)
        self._running[thread] = client_session
        thread.start()
        return accepted

    def execute(self, sql: str, **variables: str) -> None:
        """Run a statement of the server's own making. It needs no place, so that a busy server can be managed."""
        client_session = ClientSession(self.database, None, {})
        script = Script(sql, "<request>", variables)
        self.scripts.run(self.scripts.accept(client_session.session, script, discard))

    def resume(self) -> None:
        """Go on with the jobs and scripts that the last process left."""
        client_session, jobs = ClientSession(self.database, None, {}), self.database.jobs
        self.database.resume_connectors()
        for record in jobs.records.values():
            try:
                if record.state == "active" and not self.scripts.stopping:
                    is_finite = record.bounded and not record.rate_limited
                    run = jobs.resume(
                        record.name, "drain" if is_finite else "follow", client_session.notices, if_active=True
                    )
                    # Values must be in before their script can come again.
                    if run and (record.is_insert_values or not run.detach()):
                        run.join()
            except Error as error:
                log.warning("%s could not be resumed: %s", record.label, error)
        for key, left in sorted(self.scripts.unfinished.records.items()):
            try:
                client_session = ClientSession(self.database, left.files, left.settings)
                self.start(client_session, left.script, discard, lambda *_: None, log_error)
            except Error as error:
                if self.scripts.stopping:  # It is left for the next start.
                    return
                log.warning("a script that was interrupted could not be resumed: %s", error)
            self.scripts.unfinished.write({key: None})

    def stop(self) -> None:
        """End all that a request could be waiting for."""
        self.scripts.stopping = True
        self._upkeep.stop()
        self.streams.close_all()
        for wake in self.at_stop.copy():
            wake()
        deadline_s = time.monotonic() + STOP_TIMEOUT_S
        while (running := self._running.copy()) and time.monotonic() < deadline_s:
            for client_session in running.values():
                client_session.session.is_closed = True
            self.database.stop_work()
            time.sleep(_STOPPING_INTERVAL_S)  # No join, as a thread is listed before it has started.

    def _take_place(self) -> None:
        with self._lock:
            if self.scripts.stopping:
                raise HttpError(503, "the server is stopping")
            if self._places_taken >= self.settings.max_queries:
                raise HttpError(429, f"{self._places_taken} queries are running, and no more may (max_queries)")
            self._places_taken += 1

    def _leave_place(self) -> None:
        with self._lock:
            self._places_taken -= 1

    def _keep_up(self) -> float:
        self.sessions.expire()
        for run in self.database.jobs.running().values():
            run.emit_warnings()
        return _UPKEEP_INTERVAL_S


def log_error(fault: BaseException | None) -> None:
    if fault:
        log.warning("a script failed: %s", described(fault)["message"])
