"""The handle on a running job, be it a SQL job, a query or a pipeline."""

import math
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from rsqldb_engine.jobs.runner import JobRunner
from rsqldb_engine.runtime.report import JobReport
from rsqldb_storage.errors import Error

STOP_TIMEOUT_S = 10.0
"""How long a job that is told to stop has to finish its step. It is then abandoned, which is like a crash."""
COMMIT_TIMEOUT_S = 60.0
"""The same for a job that is writing its output or its checkpoint by then."""
STALL_TIMEOUT_S = 30.0
"""How long a program that is ending waits for a job that finishes no step."""

_WARNING_INTERVAL_S = 5.0
_POLL_INTERVAL_S = 0.25


GiveUp = Callable[[], bool]
"""Is asked now and then during a wait, which ends if it says so."""


def never() -> bool:
    return False


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@dataclass(frozen=True)
class Wording:
    """How an API words a job's warnings. Each function gets the number of rows."""

    rejected: Callable[[int], str]
    unmatched: Callable[[int], str]
    failed: Callable[[Exception], Exception] = lambda fault: fault


class JobHandle:
    """Starts, awaits and stops a `JobRunner`, and passes on its warnings. Any thread may use it."""

    def __init__(
        self,
        job: JobRunner,
        label: str,
        wording: Wording,
        warn: Callable[[str], None],
        on_end: Callable[["JobHandle"], None] = lambda handle: None,
        *,
        warns_as_it_runs: bool = False,
    ) -> None:
        """`on_end` is called once, on the handle's thread, before anybody who waits for the end is woken."""
        self.job = job
        self.label = label
        self.fault: Exception | None = None
        self.on_stop: Callable[[], None] = lambda: None
        """Is called when the job is told to stop, to wake a sink that holds it back."""
        self._wording = wording
        self._warn = warn
        self._on_end = on_end
        self._warns_as_it_runs = warns_as_it_runs
        self._detached = False
        self._stop_requested_s = math.inf
        self._told = JobReport()
        self._lock = threading.Lock()
        self._ended = threading.Event()

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    @property
    def is_stopping(self) -> bool:
        return self._stop_requested_s < math.inf

    def start(self) -> None:
        try:  # Ctrl-C must not leave one thread without the other, or `stop` would wait for ever.
            threading.Thread(target=self._watch, name=f"{self.label} watcher", daemon=True).start()
        finally:
            self.job.start()

    def wait(self, timeout_s: float | None = None) -> bool:
        """Whether it has ended."""
        return self._ended.wait(timeout_s)

    def join(self, give_up: GiveUp = never) -> None:
        """Wait for the end, and raise the job's error. Ctrl-C stops the job cleanly before it is passed on."""
        try:
            while not self.wait(_POLL_INTERVAL_S):  # A signal that another thread took would not end a single wait.
                if give_up():
                    return
        except BaseException:
            self.stop()
            raise
        if self.fault:
            raise self.fault

    def request_stop(self) -> None:
        """It ends within the timeouts above, whatever its functions do."""
        self._stop_requested_s = min(self._stop_requested_s, time.monotonic())
        self.job.stop()
        self.on_stop()

    def stop(self) -> None:
        self.request_stop()
        self.wait()

    def detach(self) -> bool:
        """Let it go on alone, and report its own error as a warning. False if it has ended already."""
        with self._lock:
            self._detached = self._detached or not self.job.wait(0)
            return self._detached

    def catch_up(self, give_up: GiveUp = never, *, to_cut: bool = False) -> bool:
        """Wait until it has handled the input that is there now, or has ended. False if it is retrying, or given up."""
        since_ns = time.monotonic_ns()
        while not self.has_ended:
            if self.job.is_retrying or give_up():
                return False
            if self.job.catch_up(_POLL_INTERVAL_S, since_ns, to_cut=to_cut):
                break
        if self.job.wait(0):
            self.wait()
        return True

    def catch_up_unless_stalled(self) -> None:
        """For a program that is ending. A job that finishes no step for a long time is told to stop."""
        steps, deadline_s = -1, math.inf

        def has_stalled() -> bool:
            nonlocal steps, deadline_s
            if steps != (steps := self.job.report().steps):
                deadline_s = time.monotonic() + STALL_TIMEOUT_S
            return time.monotonic() > deadline_s

        self.catch_up(has_stalled)
        if time.monotonic() > deadline_s:
            self.request_stop()

    def emit_warnings(self) -> bool:
        """Say what has happened since the last time. Whether there was anything."""
        with self._lock:
            now, told = self.job.report(), self._told
            self._told = now
            texts = [f"{self.label}: {note}" for note in now.notes[len(told.notes) :]]
            if (rejected := now.rejected - told.rejected) > 0:
                reasons = "".join(f"\n  {reason}" for reason in now.reject_reasons[len(told.reject_reasons) :])
                texts.append(f"{self.label} {self._wording.rejected(rejected)}{reasons}")
            if (unmatched := now.count("unmatched") - told.count("unmatched")) > 0:
                texts.append(f"{self.label}: {self._wording.unmatched(unmatched)}")
            for text in texts:
                self._warn(text)
            return bool(texts)

    def _watch(self) -> None:
        try:
            for step in (self._await_job, self.emit_warnings, partial(self._on_end, self)):
                try:  # A query's reader waits for `on_end`, whatever fails before it.
                    step()
                except Exception as error:
                    self.fault = self.fault or error
            with self._lock:
                if self.fault and self._detached:
                    self._warn(_in_full(self.fault))
        finally:
            self._ended.set()

    def _await_job(self) -> None:
        quiet_until_s = 0.0
        if not self._warns_as_it_runs:
            self.job.wait_until_ending()
        while not self.job.wait(4 * _POLL_INTERVAL_S):
            now_s = time.monotonic()
            overdue_s = now_s - self._stop_requested_s
            if overdue_s > STOP_TIMEOUT_S and (self.job.abandon() or overdue_s > COMMIT_TIMEOUT_S):
                self._warn(
                    f"{self.label} did not finish its step within {STOP_TIMEOUT_S:g} s of being stopped, so that step "
                    "is abandoned; a function that it calls may never return"
                )
                return
            if self._warns_as_it_runs and now_s > quiet_until_s and self.emit_warnings():
                quiet_until_s = now_s + _WARNING_INTERVAL_S
        if (error := self.job.report().error) is not None:
            self.fault = self._wording.failed(error)


def _in_full(fault: Exception) -> str:
    """Any error but an Error is a bug, whose traceback nobody else will show."""
    return str(fault) if isinstance(fault, Error) else "".join(traceback.format_exception(fault))
