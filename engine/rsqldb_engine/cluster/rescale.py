"""Rescales a job to its target number of workers, and opens its task there."""

import threading
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from rsqldb_engine.cluster import COORDINATOR
from rsqldb_engine.cluster.coordinator import open_coordinator_task
from rsqldb_engine.cluster.planning.assignments import next_assignment, still_fits
from rsqldb_engine.cluster.state_migration import StateMigration, moves
from rsqldb_engine.cluster.task import TaskDescriptor
from rsqldb_engine.cluster.worker_pool import (
    LocalWorkerProvider,
    WorkerHandle,
    WorkerPool,
    WorkerProvider,
    WorkerSession,
)
from rsqldb_engine.runtime.log.assignment import (
    Assignment,
    drop_workers,
    forget_assignment,
    read_assignment,
    write_assignment,
)
from rsqldb_engine.runtime.log.staged_rows import staged_sinks
from rsqldb_engine.runtime.log.step_log import StepLog, read_log
from rsqldb_engine.runtime.options import CheckpointStorage, JobOptions, ParallelismConfig
from rsqldb_engine.runtime.rejects.rejects import RejectsTopic
from rsqldb_engine.runtime.task import StreamTask, open_task
from rsqldb_engine.topology import Topology


def provider_at(address: str | None) -> WorkerProvider:
    from rsqldb_engine.cluster.providers.ray import RayCluster  # Ray takes a while to load, and may be missing.

    return RayCluster(address)


class Rescaler:
    """Opens each attempt of a job with the right parallelism. It keeps the workers from one attempt to the next."""

    def __init__(
        self,
        job: str,
        build: Callable[[], Topology],
        options: JobOptions,
        scaling: ParallelismConfig,
        rejects: RejectsTopic,
        storage: CheckpointStorage,
        stop: threading.Event,
    ) -> None:
        self._job = job
        self._build = build
        self._options = options
        self._scaling = scaling
        self._rejects = rejects
        self._storage = storage
        self._stop = stop
        self._worker_pool = WorkerPool()
        self._threads = LocalWorkerProvider()
        self._providers: dict[str | None, WorkerProvider] = {}
        self._workers = 0
        """Those of the task that is open."""
        self._epoch = 0

    def set_target(self, scaling: ParallelismConfig) -> None:
        """Sets the target parallelism, from any thread.

        New workers start while the job goes on; if they cannot, nothing changes.
        """
        added = range(self._workers + 1, scaling.workers + 1)
        try:
            if added and scaling.workers > self._scaling.workers:
                provider = self._provider(scaling)
                factory = provider.serialize(scaling.make_factory())
                handles = self._worker_pool.ensure_started(dict.fromkeys(added, provider), self._stop.is_set)
                wait([handle.ask("warm_up", factory) for handle in handles.values()], scaling.silence_s)
        except BaseException:  # After Ctrl-C too, or they would take CPUs as soon as Ray has any.
            self._worker_pool.keep_only(max(self._workers, self._scaling.workers))
            raise
        self._scaling = scaling

    @property
    def has_arrived(self) -> bool:
        return self._workers == self._scaling.workers

    def is_due(self, task: StreamTask) -> bool:
        """Whether the task should take a checkpoint and end, so that the job can be rescaled."""
        return not task.replaying and self._workers != (0 if task.needs_one_process else self._scaling.workers)

    def open(self, **arguments: Any) -> StreamTask:
        log, assignment = self._current_assignment()
        is_staging = staged_sinks(self._storage.store, self._job, log.last_checkpoint.generation)
        wanted = (
            0
            if is_staging or log.last_checkpoint.progress.needs_one_process(self._options.replay_until)
            else self._scaling.workers
        )
        fits = still_fits(assignment, self._build())
        if assignment.workers != wanted or not fits:
            if log.steps:
                self._replay(assignment, self._options)
            assignment = assignment if fits else self._reassign(assignment, 0)
            assignment = assignment if assignment.workers == wanted else self._reassign(assignment, wanted)
        self._worker_pool.keep_only(max(wanted, self._scaling.workers))
        task = self._open(assignment, self._options, **arguments)
        self._workers = wanted
        return task

    def recover(self) -> None:
        """Finish the logged steps, here. Their rejects are accepted, as other workers may have written their part."""
        self._scaling = self._scaling._replace(workers=0)
        with closing(self):
            log, assignment = self._current_assignment()
            if log.steps:
                self._replay(assignment, replace(self._options, fail_on_reject=False, max_reject_ratio=None))

    def close(self) -> None:
        self._worker_pool.keep_only(0)

    def _current_assignment(self) -> tuple[StepLog, Assignment]:
        """The current assignment, after finishing any migration that a crash has cut short."""
        store = self._storage.store
        log, assignment = StepLog(store, self._job), read_assignment(store, self._job)
        self._epoch = log.epoch
        life = f"{log.job_id[:8]}-{log.last_checkpoint.generation}"
        if assignment.life != life:
            forget_assignment(store, self._job)
            return log, Assignment(life)
        return log, self._finish_migration(assignment) if assignment.before else assignment

    def _open(self, assignment: Assignment, options: JobOptions, **arguments: Any) -> StreamTask:
        arguments |= {"rejects": self._rejects, "storage": self._storage}
        if not assignment.workers:
            return open_task(self._job, self._build(), options, **arguments)
        return open_coordinator_task(
            self._job, self._build(), options, assignment, self._open_session(assignment), **arguments
        )

    def _replay(self, assignment: Assignment, options: JobOptions) -> None:
        with self._open(assignment, options) as task:
            task.finish_replay()

    def _reassign(self, old: Assignment, workers: int) -> Assignment:
        new = next_assignment(old, workers, self._build())._replace(before=old)
        self._ensure_started(new)  # Once the migration is recorded, it has to be made.
        record, steps = read_log(self._storage.store, self._job)
        if not (old.workers or record.has_state or steps):
            new = new._replace(before=None)
        self._record(new)
        return self._finish_migration(new) if new.before else new

    def _finish_migration(self, assignment: Assignment) -> Assignment:
        assert assignment.before is not None
        store, old, pairs = self._storage.store, assignment.before, moves(assignment)
        with closing(self._open_session(assignment)) as session:
            if not assignment.gained:
                self._migrate(assignment, {new_owner for _, new_owner in pairs}, session)
                self._record(assignment := assignment._replace(gained=True))
            old_owners = {old_owner for old_owner, _ in pairs}
            self._migrate(
                assignment, {old_owner for old_owner in old_owners if old_owner <= assignment.workers}, session
            )
        drop_workers(store, self._job, old, [old_owner for old_owner in old_owners if old_owner > assignment.workers])
        self._record(assignment := assignment._replace(before=None, gained=False))
        return assignment

    def _migrate(self, assignment: Assignment, task_indexes: set[int], session: WorkerSession) -> None:
        if COORDINATOR in task_indexes:
            migration = StateMigration(
                self._job, self._build(), self._storage, assignment, COORDINATOR, self._options.memory_limit_bytes
            )
            (migration.drop_groups if assignment.gained else migration.import_groups)()
        descriptors = {
            at: (TaskDescriptor(self._job, at, assignment, self._options, self._rejects.topic),)
            for at in task_indexes - {COORDINATOR}
        }
        session.call_each("migrate", descriptors).wait()

    def _record(self, assignment: Assignment) -> None:
        write_assignment(self._storage.store, self._job, assignment, self._epoch)

    def _open_session(self, assignment: Assignment) -> WorkerSession:
        handles, scaling = self._ensure_started(assignment), self._scaling
        provider = self._provider(scaling) if scaling.workers and handles else self._threads
        stores = list(dict.fromkeys([self._storage.store, self._rejects.store]))
        with ExitStack() as undo:
            session = WorkerSession(
                self._worker_pool, handles, stores, provider.own_host(), lambda: self._scaling.silence_s
            )
            undo.callback(session.close)
            if handles:
                session.join(provider.serialize(scaling.make_factory()))
            undo.pop_all()
        return session

    def _ensure_started(self, assignment: Assignment) -> dict[int, WorkerHandle]:
        """Threads stand in for the workers that it is no longer to have, for which the cluster may have no room."""
        scaling = self._scaling
        providers = {
            task_index: self._provider(scaling) if task_index <= scaling.workers else self._threads
            for task_index in range(1, assignment.workers + 1)
        }
        self._worker_pool.keep_only(max(assignment.workers, scaling.workers))
        return self._worker_pool.ensure_started(
            providers, lambda: self._stop.is_set() or self._scaling.workers < scaling.workers
        )

    def _provider(self, scaling: ParallelismConfig) -> WorkerProvider:
        if scaling.address not in self._providers:
            self._providers[scaling.address] = provider_at(scaling.address)
        return self._providers[scaling.address]
