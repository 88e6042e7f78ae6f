"""A job or a query on its own thread, and what the user hears of it."""

import threading
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from rsqldb.common.listener import SessionListener
from rsqldb.common.settings import Settings
from rsqldb.jobs.record import JobRecord
from rsqldb_engine.core.errors import DataLossError, JobError, PauseError
from rsqldb_engine.jobs.runner import JobRunner
from rsqldb_engine.runtime.options import JobOptions, Mode
from rsqldb_engine.runtime.report import JobReport
from rsqldb_storage.errors import Error

_TIMEOUT_S = 5.0


def job_options(settings: Settings, mode: Mode) -> JobOptions:
    usual, interval_us = JobOptions(), settings["checkpoint.interval"]
    return JobOptions(
        mode,
        max_rows=settings["batch.max-rows"] or usual.max_rows,
        max_bytes=settings["batch.max-bytes"] or usual.max_bytes,
        fail_on_reject=settings["on-error"] == "fail",
        skip_expired=settings["on-expired"] == "skip",
        checkpoint_interval_s=interval_us / 1e6 if interval_us else usual.checkpoint_interval_s,
        memory_limit_bytes=settings["state.memory-limit"],
    )


def options_of(record: JobRecord, mode: Mode) -> JobOptions:
    """With those that mean nothing to a bare query."""
    settings = Settings(record.settings)
    ratio = None if record.is_insert_values else settings["on-error.max-ratio"]
    return replace(job_options(settings, mode), max_reject_ratio=ratio, replay_until=record.replay_until)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _in_full(fault: Exception) -> str:
    """Any fault but an Error is a bug, whose traceback nobody else will show."""
    return str(fault) if isinstance(fault, Error) else "".join(traceback.format_exception(fault))


class JobHandle:
    def __init__(
        self, job: JobRunner, label: str, listener: SessionListener, settle: Callable[["JobHandle"], None]
    ) -> None:
        """`settle` is called on the run's thread when the job has ended, for whatever reason."""
        self.job = job
        self.label = label
        self.listener = listener
        self.fault: Exception | None = None
        self._detached = False
        self._told = JobReport()
        self._lock = threading.Lock()
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._work, args=[settle], name=label, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wait(self, timeout_s: float | None = None) -> bool:
        return self._ended.wait(timeout_s)

    def halt(self) -> None:
        self.job.stop()
        self.wait()

    def finish(self) -> None:
        """Wait for the end, and raise its fault. Ctrl-C stops it cleanly."""
        try:
            self.wait()
        except BaseException:
            self.halt()
            raise
        if self.fault:
            raise self.fault

    def detach(self) -> bool:
        """Let it go on alone and report its own fault. False if it has ended already."""
        with self._lock:
            self._detached = self._detached or not self.job.wait(0)
            return self._detached

    def catch_up(self) -> None:
        """A job that waits to try again is not waited for."""
        while self.job.report().status != "retrying" and not self.job.catch_up(_TIMEOUT_S):
            pass
        if self.job.wait(0):
            self.wait()

    def wait_briefly(self, timeout_s: float, *, to_the_end: bool) -> None:
        """Wait a while for it to end, or to handle the input so far."""
        (self.job.wait if to_the_end else self.job.catch_up)(timeout_s)
        self.emit_warnings()

    def emit_warnings(self) -> None:
        """Say what has happened since the last time."""
        with self._lock:
            now, told = self.job.report(), self._told
            self._told = now
            for note in now.notes[len(told.notes) :]:
                self.listener.on_warning(f"{self.label}: {note}")
            if (rejected := now.rejected - told.rejected) > 0:
                reasons = "".join(f"\n  {reason}" for reason in now.reject_reasons[len(told.reject_reasons) :])
                self.listener.on_warning(
                    f"{self.label} rejected {counted(rejected, 'row')}; see SELECT * FROM sys.rejects{reasons}"
                )
            if (unmatched := now.count("unmatched") - told.count("unmatched")) > 0:
                self.listener.on_warning(f"{self.label}: {counted(unmatched, 'row')} found no match in a temporal join")

    def _work(self, settle: Callable[["JobHandle"], None]) -> None:
        try:
            self.job.run()
        except Exception as fault:
            self.fault = self._explained(fault)
        try:
            for step in (
                self.emit_warnings,
                partial(settle, self),
            ):  # A query's reader waits for `settle`, whatever fails.
                try:
                    step()
                except Exception as fault:
                    self.fault = self.fault or fault
            with self._lock:
                if self.fault and self._detached:
                    self.listener.on_warning(_in_full(self.fault))
        finally:
            self._ended.set()

    def _explained(self, fault: Exception) -> Exception:
        if not isinstance(fault, Error):
            return fault
        advice = (
            "\nTo go on without those messages: SET 'on-expired' = 'skip'" if isinstance(fault, DataLossError) else ""
        )
        explained = JobError(
            f"{self.label} {'is paused' if isinstance(fault, PauseError) else 'failed'}: {fault}{advice}"
        )
        explained.__cause__ = fault
        return explained
