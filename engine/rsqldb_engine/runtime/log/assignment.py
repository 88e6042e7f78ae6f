"""A job's assignment: which worker owns each key group and each shard. Its last record decides."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rsqldb_engine.core.topic_names import internal_topic
from rsqldb_engine.runtime.log.step_log import log_topic, pack, unpack
from rsqldb_storage.messages import Messages, ProducerSequence
from rsqldb_storage.protocol import JobStore

KEY_GROUPS = 1024
MAX_WORKERS = 256


class Assignment(NamedTuple):
    """The owners of a job's key groups and shards. With no workers, task 0, the job's own process, owns everything."""

    life: str = ""
    """Differs each time that the job starts with no state."""
    version: int = 0
    workers: int = 0
    groups: tuple[int, ...] = (0,) * KEY_GROUPS
    shards: Mapping[int, tuple[int, ...]] = {}
    """By a source's rank."""
    keys: tuple[tuple[tuple[str, ...], ...] | None, ...] = ()
    """By a stateful operator's rank, the columns by which its state is partitioned."""
    copied: tuple[int, ...] = ()
    """The ranks of the lookups whose whole table every worker has."""
    hired: tuple[int, ...] = ()
    """For each worker, the version of the assignment that added it."""
    before: "Assignment | None" = None
    """The previous assignment, while state is being migrated."""
    gained: bool = False
    """The new owners have all their state, so the old ones may drop it."""

    @property
    def owners(self) -> range:
        return range(1, self.workers + 1) if self.workers else range(1)

    def reader_of(self, rank: int, shard: int) -> int:
        """The task that reads a shard. Shards that were added later are assigned round robin."""
        known = self.shards.get(rank, ())
        return known[shard] if shard < len(known) else (rank + shard) % self.workers + 1

    def task(self, job: str, task_index: int) -> str:
        """The name under which a task keeps its step log and its state."""
        return f"{job}.{self.life}-{self.hired[task_index - 1]}.worker-{task_index}" if task_index else job

    def shuffle_topics(self, job: str) -> list[str]:
        """The topic in which each task receives. No name is used twice, as a broker takes its time to drop a topic."""
        return [internal_topic("shuffle", f"{job}.{self.life}-{self.version}.{at}") for at in range(self.workers + 1)]


def rebalanced(owners: Sequence[int], workers: int) -> tuple[int, ...]:
    """Even shares, with as few items moved as can be. A worker either gives or gains, and keeps its first."""
    if not workers:
        return (0,) * len(owners)
    by_load = sorted(range(1, workers + 1), key=owners.count, reverse=True)
    share, extra = divmod(len(owners), workers)
    room = {worker: share + (index < extra) for index, worker in enumerate(by_load)}
    kept = []
    for owner in owners:
        kept.append(owner if room.get(owner) else None)
        if room.get(owner):
            room[owner] -= 1
    vacancies = iter([worker for worker in sorted(room) for _ in range(room[worker])])
    return tuple(owner or next(vacancies) for owner in kept)


def read_assignment(store: JobStore, job: str) -> Assignment:
    topic = _topic(job)
    first, end = store.bounds(topic, 0) if store.has_topic(topic) else (0, 0)
    latest = None
    while first < end:
        messages, first = store.read(topic, 0, first, end_offset=end)
        latest = messages.values[-1] if len(messages) else latest
    return Assignment() if latest is None else _from_plain(unpack(latest, job)[1])


def has_assignment(store: JobStore, job: str) -> bool:
    return store.has_topic(_topic(job))


def write_assignment(store: JobStore, job: str, assignment: Assignment, epoch: int) -> None:
    """An earlier run of the job, with a lower epoch, can no longer do so."""
    topic = _topic(job)
    store.create_topic(topic, exist_ok=True)
    last = store.last_stamp(topic, 0, "layout")
    stamp = ProducerSequence("layout", epoch, 1 if last is None else last.sequence + 1)
    store.trim(
        topic, 0, store.write(topic, Messages.of([pack("layout", assignment)]), stamp=stamp, flush=True)[0].start
    )


def drop_workers(store: JobStore, job: str, assignment: Assignment, task_indexes: Sequence[int]) -> None:
    """Drops the workers' logs and state, and the shuffled rows that were in transit."""
    for name in (assignment.task(job, task_index) for task_index in task_indexes if task_index):
        store.drop_topic(log_topic(name), missing_ok=True)
        store.drop_topic(internal_topic("state", name), missing_ok=True)
    for topic in assignment.shuffle_topics(job):
        store.drop_topic(topic, missing_ok=True)


def forget_assignment(store: JobStore, job: str) -> None:
    if has_assignment(store, job):
        assignment = read_assignment(store, job)
        for each in filter(None, (assignment, assignment.before)):
            drop_workers(store, job, each, each.owners)
        store.drop_topic(_topic(job))


def _topic(job: str) -> str:
    return internal_topic("layout", job)


def _from_plain(plain: Any) -> Assignment:
    assignment = Assignment(*plain)
    return assignment._replace(before=assignment.before and _from_plain(assignment.before))
