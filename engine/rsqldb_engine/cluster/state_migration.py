"""Moves state to its new owners during a rescale, when every task has a checkpoint of the same step.

First the tasks that gain key groups read them from the old owners' changelog topics, and take a checkpoint. Only then
do the old owners drop them. No task both gains and gives, and either phase can be repeated, so a crash at any point is
safe.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial

import numpy as np
import polars as pl

from rsqldb_engine.cluster.planning.stages import stateful_indexes
from rsqldb_engine.cluster.shuffling.shuffle import key_groups
from rsqldb_engine.core.arrays import NO_INDICES, Indices, Mask, stack
from rsqldb_engine.operators.common.frames import integers, where
from rsqldb_engine.operators.distribution import Numbering
from rsqldb_engine.runtime.log.assignment import Assignment
from rsqldb_engine.runtime.log.recovery import changelog_of, checkpoint_note, restore
from rsqldb_engine.runtime.log.step_log import CheckpointRecord, StepLog
from rsqldb_engine.runtime.offsets import Progress
from rsqldb_engine.runtime.options import CheckpointStorage
from rsqldb_engine.state.job import JobState
from rsqldb_engine.state.scope import StateScope
from rsqldb_engine.topology import OperatorNode, SourceNode, Topology

_OWN_RANK = -1
"""Of a scope that belongs to no operator."""
_BATCH_BYTES = 32 << 20

Test = Callable[[pl.DataFrame], Mask]


def moves(assignment: Assignment) -> set[tuple[int, int]]:
    """The old and the new owner of the key groups that move."""
    assert assignment.before is not None
    return {pair for pair in zip(assignment.before.groups, assignment.groups, strict=True) if pair[0] != pair[1]}


class StateMigration:
    """One task's part in a migration."""

    def __init__(
        self,
        job: str,
        topology: Topology,
        storage: CheckpointStorage,
        assignment: Assignment,
        task_index: int,
        memory_limit_bytes: int | None,
    ) -> None:
        assert assignment.before is not None
        self._job = job
        self._storage = storage
        self._new, self._old = assignment, assignment.before
        self._task_index = task_index
        self._limit_bytes = memory_limit_bytes
        self._source_names = [node.source.name for node in topology.nodes if isinstance(node, SourceNode)]
        nodes = [topology.nodes[index] for index in stateful_indexes(topology)]
        self._numberings = [
            node.operator.required_distribution().numbering for node in nodes if isinstance(node, OperatorNode)
        ]
        self._copied = {*self._new.copied, *self._old.copied}

    def import_groups(self) -> None:
        old_owners = {old_owner for old_owner, new_owner in moves(self._new) if new_owner == self._task_index}
        table_owner = None if self._task_index in self._old.owners or not self._copied else min(old_owners)
        with self._own_state() as state:
            version = state.scope(_OWN_RANK).value("layout", 0)
            for old_owner in sorted(old_owners) if version.get() < self._new.version else ():
                name = self._old.task(self._job, old_owner)
                with closing(JobState(name, changelog=changelog_of(self._storage, name))) as theirs:
                    for rank in range(len(self._numberings)):
                        if rank not in self._copied or old_owner == table_owner:
                            self._take(rank, theirs.scope(rank), state)
            version.set(self._new.version)

    def drop_groups(self) -> None:
        with self._own_state() as state:
            for rank, numbering in enumerate(self._numberings):
                scope, is_own = state.scope(rank), partial(self._is_own, rank)
                test = partial(_by_number, numbering, _numbers(scope, numbering, is_own), is_own)
                for name, collection in scope.collections.items():
                    collection.keep_only(is_own if numbering and name == numbering.collection else test)

    @contextmanager
    def _own_state(self) -> Iterator[JobState]:
        name = self._new.task(self._job, self._task_index)
        log = StepLog(self._storage.store, name)
        state, progress = restore(name, self._storage, log, self._source_names, self._limit_bytes)
        with closing(state):
            yield state
            state.begin_step(0)  # It frees the dropped rows.
            _checkpoint(state, log, progress)

    def _take(self, rank: int, theirs: StateScope, state: JobState) -> None:
        """Each task has numbered its rows by itself, so those that come get new numbers, in their old order."""
        ours, numbering, is_own = state.scope(rank), self._numberings[rank], partial(self._is_own, rank)
        ours.raise_values(theirs)
        numbers, first_number = _numbers(theirs, numbering, is_own), 0
        if numbering:
            counter = ours.value(numbering.counter, 0)
            first_number = counter.get()
            counter.set(first_number + len(numbers))
        for name, collection in theirs.collections.items():
            test = (
                is_own
                if numbering and name == numbering.collection
                else partial(_by_number, numbering, numbers, is_own)
            )
            for rows in _in_batches(where(rows, test(rows)) for rows in collection.stored()):
                if numbering and numbering.column in rows:
                    renumbered = numbers.searchsorted(integers(rows, numbering.column)) + first_number
                    rows = rows.with_columns(pl.Series(numbering.column, renumbered))
                ours.like(name, collection).absorb(rows)
                state.begin_step(0)  # It keeps to the memory limit.

    def _is_own(self, rank: int, rows: pl.DataFrame) -> Mask:
        if self._task_index not in self._new.owners or rank in self._copied or not self._new.workers:
            return np.full(rows.height, self._task_index in self._new.owners)
        key = next(key for key in self._new.keys[rank] or () if set(key) <= set(rows.columns))
        own: Mask = np.array(self._new.groups).take(key_groups(rows, key)) == self._task_index
        return own


def _numbers(scope: StateScope, numbering: Numbering | None, is_own: Test) -> Indices:
    """Of the numbered rows that the task owns, in order."""
    if numbering is None or numbering.collection not in scope.collections:
        return NO_INDICES
    parts = (
        integers(rows, numbering.column)[is_own(rows)] for rows in scope.collections[numbering.collection].stored()
    )
    return np.sort(np.concatenate([NO_INDICES, *parts]))


def _by_number(numbering: Numbering | None, numbers: Indices, otherwise: Test, rows: pl.DataFrame) -> Mask:
    if numbering is None or numbering.column not in rows:
        return otherwise(rows)
    theirs = integers(rows, numbering.column)
    found: Mask = np.append(numbers, -1)[numbers.searchsorted(theirs)] == theirs
    return found


def _in_batches(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Blocks are small, and each insert sets off merges."""
    waiting, size_bytes = [], 0.0
    for rows in (rows for rows in frames if rows.height):
        waiting.append(rows)
        if (size_bytes := size_bytes + rows.estimated_size()) >= _BATCH_BYTES:
            yield stack(waiting)
            waiting, size_bytes = [], 0
    if waiting:
        yield stack(waiting)


def _checkpoint(state: JobState, log: StepLog, progress: Progress) -> None:
    state.write(state.snapshot(checkpoint_note(log, progress)))
    log.add_checkpoint(
        CheckpointRecord(
            log.last_checkpoint.generation, progress, has_state=True, counters=log.last_checkpoint.counters
        )
    )
