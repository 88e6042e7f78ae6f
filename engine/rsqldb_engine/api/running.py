"""Running a pipeline in its environment, as a job with a `JobHandle`."""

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
from rsqldb_engine.jobs.handle import JobHandle, Wording
from rsqldb_engine.jobs.runner import JobRunner
from rsqldb_engine.runtime.options import CheckpointStorage, JobOptions, ParallelismConfig
from rsqldb_engine.topology import SourceNode, Topology

_log = logging.getLogger("rsqldb")

_WORDING = Wording(
    rejected=lambda count: f"rejected {count} of its records; see rejects()",
    unmatched=lambda count: f"{count} of its records found no match in a lookup",
)


@dataclass(frozen=True)
class Report:
    """What a pipeline has done in one run."""

    read: int
    """Messages, from all sources."""
    written: int
    """Records, to all sinks."""
    rejected: int


def report_of(handle: JobHandle) -> Report:
    report = handle.job.report()
    return Report(sum(source.messages for source in report.sources), report.rows_written, report.rejected)


def open_job(
    name: str,
    ends: Sequence[StreamNode],
    environment: Environment,
    options: JobOptions,
    *,
    upgrade: Callable[[CheckpointStorage], None] | None = None,
    in_background: bool = False,
    scaling: ParallelismConfig | None = None,
    on_end: Callable[[], None] = lambda: None,
    inputs: list[str] | None = None,
) -> JobHandle:
    """A job that is ready to start, and holds its environment open until it ends.

    With `upgrade`, which prepares its stored state, the job is kept. A job `in_background` logs its own failure.
    `inputs` gets the names of its sources, once they are known.
    """

    inputs = [] if inputs is None else inputs

    def build() -> Topology:
        topology = build_topology(ends, opened.store, input_ends=options.mode == "drain" and not upgrade)
        inputs[:] = [node.source.name for node in topology.nodes if isinstance(node, SourceNode)]
        environment.catch_up_writers(inputs)
        return topology

    def close() -> None:
        """For a program that is ending."""
        if in_background:
            environment.catch_up_writers(inputs)
            handle.catch_up_unless_stalled()
        handle.stop()

    def release(_: JobHandle) -> None:
        with held:
            report = handle.job.report()
            if handle.fault and in_background:
                _log.error("%s failed: %s", name, handle.fault)
            if report.status == "finished" and report.left_open:
                _log.warning(
                    "%s leaves its windows open, as its topic has no end; "
                    "later messages will close them, or run(drain=True) closes them now",
                    name,
                )

    with ExitStack() as held:
        held.callback(on_end)
        key = name if upgrade else close
        if environment.runs.setdefault(key, close) is not close:
            raise PipelineError(f"{name} is running already")
        held.callback(environment.runs.pop, key)
        opened = held.enter_context(environment.use())
        storage = opened.storage if upgrade else None
        if upgrade and storage:
            upgrade(storage)
        job = JobRunner(name, build, options, rejects=opened.rejects, storage=storage, scaling=scaling)
        handle = JobHandle(job, name, _WORDING, partial(_log.warning, "%s"), release, warns_as_it_runs=True)
        atexit.register(close)
        held.callback(atexit.unregister, close)
        held = held.pop_all()
    return handle


def run_to_end(handle: JobHandle) -> Report:
    """Start it and wait. From its first step on, SIGTERM and Ctrl-C stop it cleanly."""
    with _on_termination(handle.request_stop):
        try:
            handle.start()
            handle.join()
        except BaseException:
            handle.request_stop()
            raise
    return report_of(handle)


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
