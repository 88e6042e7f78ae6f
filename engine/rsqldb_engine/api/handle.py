"""One run of a pipeline, on a thread of its own, and what the user hears of it."""

import atexit
import logging
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from rsqldb_engine.api.environment import Environment
from rsqldb_engine.api.errors import PipelineError
from rsqldb_engine.api.graph import StreamNode, build_topology
from rsqldb_engine.jobs.runner import JobRunner
from rsqldb_engine.runtime.options import CheckpointStorage, JobOptions, ParallelismConfig
from rsqldb_engine.runtime.report import JobReport

_TELL_EVERY_S = 5.0
_POLL_INTERVAL_S = 0.25

_log = logging.getLogger("rsqldb")


@dataclass(frozen=True)
class Report:
    """What a pipeline has done in one run."""

    read: int
    """Messages, from all sources."""
    written: int
    """Records, to all sinks."""
    rejected: int


@contextmanager
def _on_termination(stop: Callable[[], None]) -> Iterator[None]:
    """Have SIGTERM call `stop`, unless the program has its own plans for that signal."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, frame: stop())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


class PipelineHandle:
    def __init__(
        self,
        name: str,
        ends: Sequence[StreamNode],
        workspace: Environment,
        options: JobOptions,
        *,
        settle: Callable[[CheckpointStorage], None] | None = None,
        alone: bool = False,
        scaling: ParallelismConfig | None = None,
    ) -> None:
        """With `settle`, which prepares its home, the job is kept. If it runs `alone`, it logs its own failure."""
        self.stopping = False
        self._alone = alone
        self._workspace = workspace
        self._told = JobReport()
        self._over = threading.Event()
        self._fault: Exception | None = None
        with ExitStack() as self._held:
            claim = name if settle else self
            if workspace.runs.setdefault(claim, self) is not self:
                raise PipelineError(f"{name} is running already")
            self._held.callback(workspace.runs.pop, claim)
            opened = self._held.enter_context(workspace.use())
            workspace.catch_up_writers()
            home = opened.home if settle else None
            if settle and home:
                settle(home)
            build = partial(build_topology, ends, opened.store)
            self.job = JobRunner(name, build, options, rejects=opened.rejects, home=home, scaling=scaling)
            atexit.register(self.end)
            self._held.callback(atexit.unregister, self.end)
            self._held = self._held.pop_all()

    def start(self) -> "PipelineHandle":
        """Apart from making it, so that its owner has it before the first callback asks for it."""
        try:  # Ctrl-C must not leave one without the other, or `halt` would wait for ever.
            threading.Thread(target=self._watch, name=f"{self.job.name} watcher", daemon=True).start()
        finally:
            self.job.start()
        return self

    def run(self) -> Report:
        """Start it and wait. From its first step on, SIGTERM and Ctrl-C stop it cleanly."""
        with _on_termination(self.ask_to_stop):
            try:
                return self.start().wait()
            except BaseException:
                self.ask_to_stop()
                raise

    @property
    def over(self) -> bool:
        return self._over.is_set()

    def report(self) -> Report:
        report = self.job.report()
        return Report(sum(source.messages for source in report.sources), report.rows_written, report.rejected)

    def wait(self) -> Report:
        """Raises what made it fail. Ctrl-C stops it cleanly before it is passed on."""
        try:
            while not self._over.wait(
                _POLL_INTERVAL_S
            ):  # A signal that another thread took would not end a single wait.
                pass
        except BaseException:
            self.halt()
            raise
        if self._fault is not None:
            raise self._fault
        return self.report()

    def catch_up(self) -> Report:
        self._workspace.catch_up_writers()
        self.job.catch_up()
        return self.wait() if self.job.wait(0) else self.report()

    def ask_to_stop(self) -> None:
        self.stopping = True
        self.job.stop()

    def halt(self) -> None:
        self.ask_to_stop()
        self._over.wait()

    def end(self) -> None:
        """Halt it; if it runs alone, only once it has handled the input so far, or waits to try again."""
        if self._alone:
            self._workspace.catch_up_writers()
            while self.job.report().status != "retrying" and not self.job.catch_up(_TELL_EVERY_S):
                pass
        self.halt()

    def _watch(self) -> None:
        try:
            with self._held:
                while not self.job.wait(_TELL_EVERY_S):
                    self._tell()
                self._tell()
                self._fault = self.job.report().error
        except Exception as fault:
            self._fault = self._fault or fault
        if self._fault is not None and self._alone:
            _log.error("%s failed: %s", self.job.name, self._fault)
        self._over.set()

    def _tell(self) -> None:
        now, told, name = self.job.report(), self._told, self.job.name
        self._told = now
        if (rejected := now.rejected - told.rejected) > 0:
            reasons = "".join(f"\n  {reason}" for reason in now.reject_reasons[len(told.reject_reasons) :])
            _log.warning("%s rejected %d of its records; see rejects()%s", name, rejected, reasons)
        if (unmatched := now.count("unmatched") - told.count("unmatched")) > 0:
            _log.warning("%s: %d of its records found no match in a lookup", name, unmatched)
        if now.status == "finished" and now.left_open:
            _log.warning(
                "%s leaves its windows open, as a kept topic has no end; "
                "later messages will close them, or run(drain=True) closes them for good",
                name,
            )
