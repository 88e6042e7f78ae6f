"""Rescales a job to its target number of workers, and opens its task there."""

import threading
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from rsqldb_engine.cluster import COORDINATOR
from rsqldb_engine.cluster.coordinator import open_coordinator_task
from rsqldb_engine.cluster.planning.assignments import next_layout, still_fits
from rsqldb_engine.cluster.state_migration import StateMigration, moves
from rsqldb_engine.cluster.task import TaskDescriptor
from rsqldb_engine.cluster.worker_pool import (
    LocalWorkerProvider,
    WorkerHandle,
    WorkerPool,
    WorkerProvider,
    WorkerSession,
)
from rsqldb_engine.runtime.checkpoint.assignment import (
    Assignment,
    drop_workers,
    forget_layout,
    read_layout,
    write_layout,
)
from rsqldb_engine.runtime.checkpoint.step_log import StepLog, read_log
from rsqldb_engine.runtime.options import CheckpointStorage, JobOptions, ParallelismConfig
from rsqldb_engine.runtime.output.rejects import RejectsTopic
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
        home: CheckpointStorage,
        stop: threading.Event,
    ) -> None:
        self._job = job
        self._build = build
        self._options = options
        self._scaling = scaling
        self._rejects = rejects
        self._home = home
        self._stop = stop
        self._worker_pool = WorkerPool()
        self._threads = LocalWorkerProvider()
        self._agencies: dict[str | None, WorkerProvider] = {}
        self._workers = 0
        """Those of the run that is open."""
        self._epoch = 0

    def set_target(self, scaling: ParallelismConfig) -> None:
        """Sets the target parallelism, from any thread.

        New workers start while the job goes on; if they cannot, nothing changes.
        """
        added = range(self._workers + 1, scaling.workers + 1)
        try:
            if added and scaling.workers > self._scaling.workers:
                provider = self._provider(scaling)
                recipe = provider.serialize(scaling.recipe())
                hands = self._worker_pool.ensure_started(dict.fromkeys(added, provider), self._stop.is_set)
                wait([hand.ask("warm_up", recipe) for hand in hands.values()], scaling.silence_s)
        except BaseException:  # After Ctrl-C too, or they would take CPUs as soon as Ray has any.
            self._worker_pool.keep_only(max(self._workers, self._scaling.workers))
            raise
        self._scaling = scaling

    @property
    def has_arrived(self) -> bool:
        return self._workers == self._scaling.workers

    def is_due(self, run: StreamTask) -> bool:
        """Whether the run should take a checkpoint and end, for the job to move."""
        return not run.replaying and self._workers != (0 if run.needs_one_process else self._scaling.workers)

    def open(self, **arguments: Any) -> StreamTask:
        log, layout = self._standing()
        wanted = 0 if log.mark.progress.needs_one_process(self._options.replay_until) else self._scaling.workers
        fits = still_fits(layout, self._build())
        if layout.workers != wanted or not fits:
            if log.steps:
                self._replay(layout, self._options)
            layout = layout if fits else self._move(layout, 0)
            layout = layout if layout.workers == wanted else self._move(layout, wanted)
        self._worker_pool.keep_only(max(wanted, self._scaling.workers))
        run = self._open(layout, self._options, **arguments)
        self._workers = wanted
        return run

    def recover(self) -> None:
        """Finish the logged steps, here. Their rejects are accepted, as other workers may have written their part."""
        self._scaling = self._scaling._replace(workers=0)
        with closing(self):
            log, layout = self._standing()
            if log.steps:
                self._replay(layout, replace(self._options, fail_on_reject=False, max_reject_ratio=None))

    def close(self) -> None:
        self._worker_pool.keep_only(0)

    def _standing(self) -> tuple[StepLog, Assignment]:
        """The current assignment, after finishing any migration that a crash has cut short."""
        store = self._home.store
        log, layout = StepLog(store, self._job), read_layout(store, self._job)
        self._epoch = log.epoch
        life = f"{log.job_id[:8]}-{log.mark.generation}"
        if layout.life != life:
            forget_layout(store, self._job)
            return log, Assignment(life)
        return log, self._finish_move(layout) if layout.before else layout

    def _open(self, layout: Assignment, options: JobOptions, **arguments: Any) -> StreamTask:
        arguments |= {"rejects": self._rejects, "home": self._home}
        if not layout.workers:
            return open_task(self._job, self._build(), options, **arguments)
        return open_coordinator_task(self._job, self._build(), options, layout, self._shift(layout), **arguments)

    def _replay(self, layout: Assignment, options: JobOptions) -> None:
        with self._open(layout, options) as run:
            run.finish_replay()

    def _move(self, old: Assignment, workers: int) -> Assignment:
        new = next_layout(old, workers, self._build())._replace(before=old)
        self._ensure_started(new)  # Once the move is recorded, it has to be made.
        mark, steps = read_log(self._home.store, self._job)
        if not (old.workers or mark.has_state or steps):
            new = new._replace(before=None)
        self._record(new)
        return self._finish_move(new) if new.before else new

    def _finish_move(self, layout: Assignment) -> Assignment:
        assert layout.before is not None
        store, old, pairs = self._home.store, layout.before, moves(layout)
        with closing(self._shift(layout)) as shift:
            if not layout.gained:
                self._hand_over(layout, {taker for _, taker in pairs}, shift)
                self._record(layout := layout._replace(gained=True))
            givers = {giver for giver, _ in pairs}
            self._hand_over(layout, {giver for giver in givers if giver <= layout.workers}, shift)
        drop_workers(store, self._job, old, [giver for giver in givers if giver > layout.workers])
        self._record(layout := layout._replace(before=None, gained=False))
        return layout

    def _hand_over(self, layout: Assignment, members: set[int], shift: WorkerSession) -> None:
        if COORDINATOR in members:
            migration = StateMigration(
                self._job, self._build(), self._home, layout, COORDINATOR, self._options.memory_limit_bytes
            )
            (migration.drop_groups if layout.gained else migration.import_groups)()
        briefs = {
            at: (TaskDescriptor(self._job, at, layout, self._options, self._rejects.topic),)
            for at in members - {COORDINATOR}
        }
        shift.ask_each("hand_over", briefs).wait()

    def _record(self, layout: Assignment) -> None:
        write_layout(self._home.store, self._job, layout, self._epoch)

    def _shift(self, layout: Assignment) -> WorkerSession:
        hands, scaling = self._ensure_started(layout), self._scaling
        provider = self._provider(scaling) if scaling.workers and hands else self._threads
        stores = list(dict.fromkeys([self._home.store, self._rejects.store]))
        with ExitStack() as undo:
            shift = WorkerSession(
                self._worker_pool, hands, stores, provider.own_host(), lambda: self._scaling.silence_s
            )
            undo.callback(shift.close)
            if hands:
                shift.join(provider.serialize(scaling.recipe()))
            undo.pop_all()
        return shift

    def _ensure_started(self, layout: Assignment) -> dict[int, WorkerHandle]:
        """Threads stand in for the workers that it is no longer to have, for which the cluster may have no room."""
        scaling = self._scaling
        agencies = {
            member: self._provider(scaling) if member <= scaling.workers else self._threads
            for member in range(1, layout.workers + 1)
        }
        self._worker_pool.keep_only(max(layout.workers, scaling.workers))
        return self._worker_pool.ensure_started(
            agencies, lambda: self._stop.is_set() or self._scaling.workers < scaling.workers
        )

    def _provider(self, scaling: ParallelismConfig) -> WorkerProvider:
        if scaling.address not in self._agencies:
            self._agencies[scaling.address] = provider_at(scaling.address)
        return self._agencies[scaling.address]
