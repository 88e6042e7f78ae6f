"""All the jobs of a database: their records, and those that are running."""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

from rsqldb.common.listener import SessionListener
from rsqldb.common.metadata_table import MetadataTable
from rsqldb.common.settings import Settings
from rsqldb.connectors.file_access import FileAccess
from rsqldb.jobs.checkpoint_storage import CheckpointStorageResolver
from rsqldb.jobs.handle import JobHandle, counted, options_of
from rsqldb.jobs.parallelism import scaling_of
from rsqldb.jobs.record import JobRecord
from rsqldb.sql import planner
from rsqldb.sql.connector_factory import ConnectorFactory
from rsqldb_engine.core.errors import JobError, PauseError
from rsqldb_engine.jobs.runner import JobRunner
from rsqldb_engine.runtime.checkpoint import job_reset
from rsqldb_engine.runtime.options import Mode, ParallelismConfig
from rsqldb_engine.runtime.output.rejects import RejectsTopic
from rsqldb_engine.runtime.report import JobReport
from rsqldb_engine.topology import Topology
from rsqldb_storage.errors import FencedError
from rsqldb_storage.store import Store


class JobController:
    def __init__(
        self,
        store: Store | None,
        checkpoint_storage: CheckpointStorageResolver,
        rejects: RejectsTopic,
        endpoints: Callable[[Settings, FileAccess | None], ConnectorFactory],
    ) -> None:
        """Without a store, the jobs end with the process."""
        self._journal: MetadataTable[JobRecord] = MetadataTable(store, "sys.jobs", [JobRecord, FileAccess])
        self._kept = store is not None
        self._is_shared = store is not None and store.keeps_jobs
        self._checkpoint_storage = checkpoint_storage
        self._rejects = rejects
        self._endpoints = endpoints
        self._runs: dict[str, JobHandle] = {}
        self._halted: dict[str, JobReport] = {}
        self._lock = threading.RLock()

    @property
    def records(self) -> Mapping[str, JobRecord]:
        return self._journal.records

    @property
    def journal(self) -> MetadataTable[JobRecord]:
        return self._journal

    def running(self) -> dict[str, JobHandle]:
        return {name: run for name, run in self._runs.copy().items() if not run.wait(0)}

    def status(self, record: JobRecord) -> str:
        if (run := self._runs.get(record.name)) and not run.wait(0):
            return "retrying" if run.job.report().status == "retrying" else "running"
        return "waiting" if record.state == "active" else record.state

    def report(self, name: str) -> JobReport:
        """Of its present or last run in this process."""
        run = self._runs.get(name)
        return run.job.report() if run else self._halted.get(name, JobReport())

    def has_history(self, record: JobRecord) -> bool:
        """A job that runs straight through and is not kept needs no checkpoints, unless it may wait for a broker."""
        return self._kept or not record.bounded or record.on_brokers

    def start(self, record: JobRecord, mode: Mode, listener: SessionListener) -> JobHandle:
        """Store the record and run the job, unless it is running."""
        with self._lock:
            if run := self.running().get(record.name):
                return run
            record = replace(record, state="active", error=None)
            self.store(record)
            record = self._apply_pending_upgrade(record)
            run = JobHandle(
                self._job(record, mode), record.label, listener, lambda run: self._on_terminated(record, run)
            )
            self._runs[record.name] = run
            run.start()
            return run

    def cancel(self, name: str) -> None:
        """End its run, if it has one. It stays active."""
        if run := self._runs.pop(name, None):
            run.halt()
            self._halted[name] = run.job.report()

    def stop(self, name: str) -> None:
        with self._lock:
            self.cancel(name)
            if self.records[name].state != "finished":
                self.store(replace(self.records[name], state="stopped"))

    def rescale(self, name: str, settings: Mapping[str, str]) -> None:
        """If its new workers cannot be had, the job and its settings stay as they are."""
        if run := self.running().get(name):
            run.job.rescale(self._scaling(replace(self.records[name], settings=settings)))
        with self._lock:
            if record := self.records.get(name):
                self.store(replace(record, settings=settings))
        if run and run.job.wait(0):
            run.finish()

    def replay_step_log(self, name: str) -> None:
        """Halt it, and finish the steps that a crash has left in its log, as only its present plan can."""
        with self._lock:
            self.cancel(name)
            record = self.records[name]
            if self.has_history(record) and record.plan:
                self._job(self._apply_pending_upgrade(record), "catch-up").recover()

    def release_sources(self, name: str) -> None:
        """Prepare for a plan that may read other tables."""
        with self._lock:
            with suppress(JobError):
                self.replay_step_log(name)
            job_reset.release_input(name, self._inputs_to_release(self.records[name]))

    def remove(self, name: str) -> None:
        with self._lock:
            self.cancel(name)
            record = self.records[name]
            self._journal.write({name: None})
            self._halted.pop(name, None)
            if self.has_history(record):
                self._checkpoint_storage.forget(record, self._inputs_to_release(record) if record.plan else None)
                store = self._checkpoint_storage.of(record).store
                for topic in filter(store.has_topic, record.topics):
                    store.commit_offsets(name, topic, dict.fromkeys(range(store.topic(topic).config.shards)))

    def rewind(self, name: str, *, time_us: int | None, offset: int | None, confirmed: bool) -> list[str]:
        """Says what the job would read and write again and, once `confirmed`, sets it back."""
        with self._lock:
            with suppress(JobError):  # A job that cannot replay its log can still be set back.
                self.replay_step_log(name)
            home = self._checkpoint_storage.of(self.records[name])
            rewind = job_reset.plan_rewind(
                name, self.topology(self.records[name]), home, time_us=time_us, offset=offset
            )
            if confirmed:
                job_reset.rewind(name, home, rewind)
            return list(rewind.description)

    def catch_up(self) -> None:
        """Wait until the running jobs have handled all that was written, also by one another."""
        runs = list(self.running().values())
        for _ in runs:
            written = [run.job.report().rows_written for run in runs]
            for run in runs:
                run.catch_up()
            if written == [run.job.report().rows_written for run in runs]:
                break
        for run in runs:
            run.emit_warnings()

    def close(self) -> None:
        runs = self.running().values()
        for run in runs:
            run.job.stop()
        for run in runs:
            run.wait()

    def store(self, record: JobRecord) -> None:
        self._journal.write({record.name: record})

    def topology(self, record: JobRecord, *, to_run: bool = False) -> Topology:
        endpoints = self._endpoints(Settings(record.settings), record.files)
        return planner.lower(planner.unpack(record.plan), endpoints, to_run=to_run)

    def _inputs_to_release(self, record: JobRecord) -> Topology:
        """No file is opened for that, so a path that has come to be out of bounds must not keep the job."""
        return self.topology(replace(record, files=None))

    def _job(self, record: JobRecord, mode: Mode) -> JobRunner:
        scaling, build = self._scaling(record), partial(self.topology, record, to_run=True)
        home = self._checkpoint_storage.of(record) if self.has_history(record) or scaling.workers else None
        if home and not self.has_history(record):  # Workers need checkpoints, though no later run goes on from them.
            self._checkpoint_storage.forget(record, None)
        return JobRunner(
            record.name, build, options_of(record, mode), rejects=self._rejects, home=home, scaling=scaling
        )

    def _scaling(self, record: JobRecord) -> ParallelismConfig:
        return scaling_of(
            record, partial(self._endpoints, Settings(record.settings), record.files), self._rejects.store
        )

    def _apply_pending_upgrade(self, record: JobRecord) -> JobRecord:
        if record.pending == "afresh" and self.has_history(record):
            self._checkpoint_storage.forget(record, None)
        elif record.pending == "rebuild":
            job_reset.rebuild(record.name, self._checkpoint_storage.of(record))
        if record.pending:
            self._checkpoint_storage.register(record)
        record = replace(record, pending=None)
        self.store(record)
        return record

    def _on_terminated(self, record: JobRecord, run: JobHandle) -> None:
        report = run.job.report()
        record = replace(record, settings=self.records.get(record.name, record).settings)  # It may have been altered.
        finished = report.status == "finished"
        if run.fault:
            cause = run.fault.__cause__ or run.fault
            if self._is_shared and isinstance(cause, FencedError):
                # The record on the broker is now that of the run that took over.
                self.journal.write({record.name: replace(record, state="failed", error=str(cause))}, lasting=False)
                return
            self.store(replace(record, state="paused" if isinstance(cause, PauseError) else "failed", error=str(cause)))
        elif finished and record.is_insert_values:
            self.store(replace(record, state="finished", plan=b"", sql=""))
            self._checkpoint_storage.forget(record, None)
        else:
            if finished and record.bounded:
                self.store(replace(record, state="finished"))
            verb = "wrote" if finished else "stopped after writing"
            run.listener.on_notice(f"{run.label} {verb} {counted(report.rows_written, 'row')}")
        if finished and report.left_open:
            run.listener.on_notice(
                f"{run.label} leaves its windows open, as a kept topic has no end; "
                "later messages will close them, or --drain closes them for good"
            )
