"""A session for tests, whose jobs have no threads: they take steps only when told to, by a clock that is passed in."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import polars as pl

from rsqldb.common.listener import SessionListener
from rsqldb.common.settings import Settings
from rsqldb.jobs.options import job_options
from rsqldb.jobs.record import JobRecord
from rsqldb.results.stream import ResultStream
from rsqldb.session.session import Session
from rsqldb.sql import planner
from rsqldb.sql.ir import table_options
from rsqldb.sql.ir.relations import Table
from rsqldb.sql.plan.describe import describe
from rsqldb.sql.plan.graph import nodes_of
from rsqldb.sql.plan.nodes import Scan
from rsqldb.testing.memory import MemoryDatabase, in_memory
from rsqldb_engine.connectors.protocols import Sink
from rsqldb_engine.runtime.options import JobOptions, Mode
from rsqldb_engine.runtime.rejects.rejects import RejectsTopic
from rsqldb_engine.runtime.task import StreamTask, open_task
from rsqldb_engine.runtime.task_context import Clock
from rsqldb_engine.topology import SourceNode, Topology
from rsqldb_storage.store import Store


class _Warnings(SessionListener):
    def on_notice(self, text: str) -> None:
        pass

    def on_warning(self, text: str) -> None:
        logging.getLogger("rsqldb").warning("%s", text)


class _Frames(Sink):
    def __init__(self) -> None:
        self.frames: list[pl.DataFrame] = []

    def write(self, encoded: pl.DataFrame, sequence: int) -> None:
        self.frames.append(encoded)


@dataclass(frozen=True)
class SteppedJob:
    plan: planner.Plan
    run: StreamTask
    sources: tuple[SourceNode, ...]

    @property
    def reads(self) -> set[str]:
        return topics_of(self.plan.tables)

    @property
    def writes(self) -> set[str]:
        return topics_of(write.table for write in self.plan.writes if write.table)

    def scans(self) -> list[tuple[int, Scan]]:
        """Each with the rank of its source."""
        by_label = {describe(node): node for node in nodes_of(self.plan.outputs) if isinstance(node, Scan)}
        return [(rank, by_label[node.label]) for rank, node in enumerate(self.sources) if node.label in by_label]


def topics_of(tables: Iterable[Table]) -> set[str]:
    return {topic for table in tables if (topic := table_options.topic_of(in_memory(table)))}


class SteppedSession(Session):
    def __init__(self, clock: Clock, settings: Mapping[str, str]) -> None:
        self._clock = clock
        self.jobs: list[SteppedJob] = []
        with ExitStack() as self._opened:
            super().__init__(self._opened.enter_context(MemoryDatabase(clock)), _Warnings(), "follow", settings)
            self._opened = self._opened.pop_all()

    def build_beside(self, record: JobRecord) -> None:
        """No job has run yet."""

    def resume_job(self, name: str, mode: Mode, *, if_active: bool = False, **changes: Any) -> None:
        self.database.jobs.update(name, state="active", **changes)

    def insert_values(self, record: JobRecord, plan: planner.Plan) -> int:
        settings = Settings(record.settings)
        topology = planner.lower(plan, self.database.connector_factory(settings))
        return self._run_through(record.writes[0], topology, job_options(settings, "drain"), self.database.rejects)

    def run_query(self, *query: object, **choices: object) -> None:
        """A script's own queries write nothing that a test could look at."""

    def start_jobs(self) -> None:
        """Those that the script has left active."""
        for record in self.database.jobs.records.values():
            if record.state == "active":
                topology = self.database.jobs.topology(record, to_run=True)
                chosen = job_options(Settings(record.settings), "follow")
                run = open_task(record.name, topology, chosen, rejects=self.database.rejects, clock=self._clock)
                sources = tuple(node for node in topology.nodes if isinstance(node, SourceNode))
                self.jobs.append(SteppedJob(planner.unpack(record.plan), self._opened.enter_context(run), sources))
        self.settle()

    def settle(self) -> None:
        """Step until no job has anything left to do, also with what the others wrote."""
        while [job for job in self.jobs if not job.run.finished and job.run.step()]:
            pass

    def drain(self) -> None:
        """End each job's input, once the jobs that write it have ended."""
        waiting = list(self.jobs)
        while waiting:
            job = min(waiting, key=lambda job: any(job.reads & other.writes for other in waiting if other is not job))
            waiting.remove(job)
            for node in job.sources:
                node.source.bounded = True
            self.settle()

    def result_of(self, plan: planner.Plan) -> ResultStream:
        """The query's own rejects are kept apart from those of the jobs."""
        sink = _Frames()
        topology = planner.lower(plan, self.database.connector_factory(self.settings, result=sink))
        with Store(background=False) as apart:
            self._run_through("SELECT", topology, JobOptions("drain"), RejectsTopic(apart, "sys.rejects"))
        return ResultStream(plan.writes[0], sink.frames)

    def close(self) -> None:
        self._opened.close()

    def _run_through(self, name: str, topology: Topology, chosen: JobOptions, rejects: RejectsTopic) -> int:
        with open_task(name, topology, chosen, rejects=rejects, clock=self._clock) as run:
            while not run.finished and run.step():
                pass
            return run.report().rows_written
