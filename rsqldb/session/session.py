"""A session: one user's settings, temporary tables and queries."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from rsqldb.catalog.catalog import CatalogEntry
from rsqldb.common.listener import SessionListener
from rsqldb.common.settings import Settings, no_effect, setting_key
from rsqldb.connectors.factory import Snapshots
from rsqldb.connectors.file_access import FileAccess
from rsqldb.jobs import lineage
from rsqldb.jobs.options import job_options, wording_for
from rsqldb.jobs.record import JobRecord
from rsqldb.results.stream import ResultStream
from rsqldb.session.database import Database
from rsqldb.session.query import Query
from rsqldb.session.subscription import Replan, Subscription
from rsqldb.sql import planner
from rsqldb.sql.udf.catalog import CatalogFunction
from rsqldb_engine.connectors.protocols import Sink
from rsqldb_engine.core.errors import JobError
from rsqldb_engine.jobs.handle import GiveUp, JobHandle, never
from rsqldb_engine.jobs.runner import JobRunner
from rsqldb_engine.runtime.input.input_cut import InputCut
from rsqldb_engine.runtime.options import Mode
from rsqldb_engine.runtime.rejects.rejects import RejectsTopic
from rsqldb_storage.store import Store

_POLL_INTERVAL_S = 1.0
"""Long enough for a small job to finish, or a broken one to fail, before it is left to itself."""


class Session:
    """`executor.execute` runs scripts in it. Threads may share it."""

    def __init__(
        self,
        database: Database,
        listener: SessionListener,
        mode: Mode,
        settings: Mapping[str, str] | None = None,
        *,
        side_by_side: bool = False,
        files: FileAccess | None = None,
    ) -> None:
        """`mode` is that of its jobs.

        With `side_by_side`, a script waits for no job that goes by the clock, and goes on past one that fails.
        """
        self.database = database
        self.listener = listener
        self.mode = mode
        self.files = files
        self.temporary: dict[str, CatalogEntry] = {}
        self.temporary_functions: dict[str, CatalogFunction] = {}
        self.trusted = True
        """Its user could run any code in this process anyway. Others load only the modules that the config allows."""
        self.first_settings = self.settings = self._read(settings or {})
        self.runs: list[JobHandle] = []
        """The jobs that it has left running, and those whose failure it has outlived."""
        self._side_by_side = side_by_side
        self.is_closed = False

    def mode_for(self, record: JobRecord, mode: Mode | None = None, *, background: bool = False) -> Mode:
        """A job whose input ends runs to that end. The jobs that feed it must therefore catch up before it starts."""
        ends = record.bounded and not (record.rate_limited and (self._side_by_side or background))
        return "drain" if ends else mode or self.mode

    def build_beside(self, record: JobRecord) -> None:
        """Run a job that is not stored yet over the input so far, while the one that it is to replace goes on."""
        jobs = self.database.jobs
        if record.bounded:
            jobs.catch_up(lineage.tables_of(record).reads)
        with jobs.building(record, self.listener) as run, self.listener.on_progress(run.label, run.job.report):
            run.join()
        if run.job.report().status != "finished":
            raise JobError(f"{record.writes[0]} was not replaced, as its job was stopped")

    def resume_job(self, name: str, mode: Mode, *, if_active: bool = False, **changes: Any) -> JobHandle | None:
        """As `JobController.resume`."""
        return self.database.jobs.resume(name, mode, self.listener, if_active=if_active, **changes)

    def await_job(
        self, run: JobHandle | None, mode: Mode, *, background: bool = False, give_up: GiveUp = never
    ) -> None:
        """Returns once the job has handled the input that there is or, with `background`, after a moment."""
        if run is None:
            return
        with self.listener.on_progress(run.label, run.job.report):
            try:
                if background:
                    (run.job.wait if mode == "drain" else run.job.catch_up)(_POLL_INTERVAL_S)
                elif mode == "follow":
                    run.catch_up(give_up)
                else:
                    run.join(give_up)
                run.emit_warnings()
                if not run.detach():
                    run.join()
                    return
            except JobError as error:
                if not self._side_by_side:
                    raise
                self.listener.on_warning(str(error))
        self.runs = [*(other for other in self.runs if other is not run and (other.fault or not other.has_ended)), run]

    def wake_job(
        self, record: JobRecord, mode: Mode | None = None, *, background: bool = False, give_up: GiveUp = never
    ) -> None:
        """Run a stored job and wait for it, unless somebody has stopped or dropped it meanwhile. It needs no lock."""
        mode = self.mode_for(record, mode, background=background)
        if mode == "drain":
            self.database.jobs.catch_up(lineage.tables_of(record).reads, give_up)
        self.await_job(self.resume_job(record.name, mode, if_active=True), mode, background=background, give_up=give_up)

    def insert_values(self, record: JobRecord, plan: planner.Plan) -> int:
        """For values that no later run needs to know of. Returns the number of rows."""
        settings = Settings(record.settings)
        build = partial(planner.lower, plan, self.database.connector_factory(settings, self.files))
        job = JobRunner(record.writes[0], build, job_options(settings, "drain"), rejects=self.database.rejects)
        warnings: list[str] = []
        run = JobHandle(job, record.label, wording_for(record.label), warnings.append)
        run.start()
        try:
            run.join()
        finally:
            for text in warnings:
                self.listener.on_warning(text)
        return job.report().rows_written

    def run_query(
        self,
        plan: planner.Plan,
        settings: Settings,
        label: str,
        show: Callable[[ResultStream], None],
        replan: Replan | None,
        warnings: Sequence[str],
        on_started: Callable[[], None],
        sql: str,
        snapshots: Snapshots | None = None,
        cut: InputCut | None = None,
    ) -> None:
        """With `replan`, it follows its input. `warnings` are those that are known before it runs."""

        def make_job(plan: planner.Plan, sink: Sink, mode: Mode) -> JobRunner:
            connectors = self.database.connector_factory(settings, self.files, [self._rejects], sink)
            connectors = replace(connectors, snapshots=snapshots or {})
            options = job_options(settings, mode)
            job = JobRunner("SELECT", lambda: planner.lower(plan, connectors), options, rejects=self._rejects)
            job.cut = cut
            return job

        parts = plan, make_job, label, self.listener, sql
        query = Subscription(*parts, replan) if replan else Query(*parts, follow=False)
        for text in warnings:
            query.warn(text)
        self.database.queries.start(query, self)
        on_started()
        if self.is_closed:
            query.cancel()
        if replan:
            show(query.stream)
            return
        try:
            with self.listener.on_progress(label, query.handle.job.report):
                show(query.stream)
        finally:
            query.close()

    def tell(self) -> None:
        """Have the jobs that it left running say what has happened since the last time."""
        for run in self.runs:
            run.emit_warnings()

    def close(self) -> None:
        """Ends its queries. Jobs belong to the database, and go on."""
        self.is_closed = True
        self.database.queries.close(self)

    @cached_property
    def _rejects(self) -> RejectsTopic:
        """Those of bare queries, which last as long as the session."""
        return RejectsTopic(Store(background=False), "sys.rejects")

    def _read(self, given: Mapping[str, str]) -> Settings:
        settings = Settings()
        for spelling, text in given.items():
            if key := setting_key(spelling):
                settings = settings.changed(key, text)
            else:
                self.listener.on_notice(no_effect(spelling))
        return settings
