"""One user's line to a database."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial

import polars as pl

from rsqldb.catalog.catalog import CatalogEntry
from rsqldb.common.listener import SessionListener
from rsqldb.common.settings import Settings, no_effect, setting_key
from rsqldb.connectors.file_access import FileAccess
from rsqldb.jobs.handle import JobHandle, job_options
from rsqldb.jobs.record import JobRecord
from rsqldb.results.collect_sink import CollectSink
from rsqldb.results.stream import ResultStream
from rsqldb.session.database import Database
from rsqldb.sql import planner
from rsqldb.sql.udf.catalog import CatalogFunction
from rsqldb_engine.core.errors import JobError
from rsqldb_engine.jobs.runner import JobRunner
from rsqldb_engine.runtime.options import Mode
from rsqldb_engine.runtime.output.rejects import RejectsTopic
from rsqldb_storage.store import Store

_POLL_INTERVAL_S = 1.0
"""Long enough for a small job to finish, or a broken one to fail, before it is left to itself."""


class Session:
    """Has its own settings, temporary tables and queries. `script.execute` runs SQL in it."""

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
        self._queries: dict[JobHandle, CollectSink] = {}

    def run_job(self, record: JobRecord, mode: Mode | None = None, *, background: bool = False) -> None:
        """Returns once the job has handled the input that there is or, with `background`, after a moment."""
        mode = mode or self.mode
        if record.bounded and not (record.rate_limited and (self._side_by_side or background)):
            self.database.jobs.catch_up()
            mode = "drain"
        run = self.database.jobs.start(record, mode, self.listener)
        with self.listener.on_progress(run.label, run.job.report):
            if background:
                run.wait_briefly(_POLL_INTERVAL_S, to_the_end=mode == "drain")
            elif mode == "follow":
                run.catch_up()
                run.emit_warnings()
            try:
                if not (background or mode == "follow") or not run.detach():
                    run.finish()
                    return
            except JobError as fault:
                if not self._side_by_side:
                    raise
                self.listener.on_warning(str(fault))
        if run not in self.runs:
            self.runs.append(run)

    def insert_values(self, record: JobRecord, plan: planner.Plan) -> None:
        """For values that no later run needs to know of."""
        settings = Settings(record.settings)
        build = partial(planner.lower, plan, self.database.endpoints(settings, self.files))
        job = JobRunner(record.writes[0], build, job_options(settings, "drain"), rejects=self.database.rejects)
        run = JobHandle(job, record.label, self.listener, lambda run: None)
        run.start()
        run.finish()

    def run_query(
        self, plan: planner.Plan, settings: Settings, label: str, show: Callable[[ResultStream], None], follow: bool
    ) -> None:
        self.database.jobs.catch_up()
        channel = CollectSink()
        endpoints = self.database.endpoints(settings, self.files, [self._rejects], channel)
        options = job_options(settings, "follow" if follow else "drain")
        job = JobRunner("SELECT", lambda: planner.lower(plan, endpoints), options, rejects=self._rejects)
        run = JobHandle(job, label, self.listener, lambda run: channel.end())

        def frames() -> Iterator[pl.DataFrame]:
            yield from channel
            run.finish()
            self._queries.pop(run, None)
            if not follow and (report := job.report()).rejected_all_input:
                raise JobError(f"{label} rejected all of its input: {''.join(report.reject_reasons[:1])}")

        feed = ResultStream(plan.writes[0], frames(), lambda: self._end_query(run), endless=follow)
        self._queries[run] = channel
        run.start()
        if follow:
            show(feed)
            return
        try:
            with self.listener.on_progress(run.label, job.report):
                show(feed)
        finally:
            feed.close()

    def tell(self) -> None:
        """Have all that it left running say what has happened since the last time."""
        for run in (*self.runs, *self._queries.copy()):
            run.emit_warnings()

    def close(self) -> None:
        """Ends its queries. Jobs belong to the database, and go on."""
        for run in list(self._queries):
            self._end_query(run)

    @cached_property
    def _rejects(self) -> RejectsTopic:
        """Those of bare queries, which last as long as the session."""
        return RejectsTopic(Store(background=False), "sys.rejects")

    def _end_query(self, run: JobHandle) -> None:
        if channel := self._queries.pop(run, None):
            run.job.stop()
            channel.end(discard=True)
            run.wait()

    def _read(self, given: Mapping[str, str]) -> Settings:
        settings = Settings()
        for spelling, text in given.items():
            if key := setting_key(spelling):
                settings = settings.changed(key, text)
            else:
                self.listener.on_notice(no_effect(spelling))
        return settings
