"""A topic's watermark log: how far in event time each job that writes the topic has come.

A job's rows reach a topic in no order of time, so their reader cannot derive a watermark from them. The job therefore
appends an entry to `sys.watermarks.<topic>` whenever its own watermark moves. An entry names the topic's end offsets,
and holds once the reader has read up to them. The reader's step log records the watermark that it took from the
entries, so a replay needs none of them.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

import msgpack

from rsqldb_engine.core.errors import JobError
from rsqldb_engine.core.time import NO_WATERMARK
from rsqldb_engine.core.topic_names import internal_topic
from rsqldb_storage.errors import ExpiredError
from rsqldb_storage.messages import Messages
from rsqldb_storage.protocol import JobStore
from rsqldb_storage.settings import TopicConfig

VERSION = 1
MESSAGES_PER_KEPT_ENTRY = 100_000
"""Compaction keeps one entry for so many messages, so a job that reads the backlog can close windows as it goes."""

WriterState = Literal["running", "idle", "ended", "dropped"]


class WriterProgress(NamedTuple):
    """What one sink of a job says of its event time."""

    state: WriterState
    watermarks: Mapping[str, int]
    """By column, in folded letter case: no row to come has a lower time, unless it is marked as late."""
    upstream: tuple[str, ...] = ()
    """The jobs that it waits for, directly or not. It is how a cycle is found."""


class _Entry(NamedTuple):
    job: str
    sink: int
    """Its rank among the job's sinks into this topic."""
    number: int
    """Orders a job's entries, as a broker may copy old ones forward."""
    topic_id: str
    ends: tuple[int, ...]
    progress: WriterProgress


class Writer(NamedTuple):
    """A job that writes a time column, as a reader sees it from its own position."""

    job: str
    state: WriterState
    watermark_us: int
    upstream: tuple[str, ...]


_expected: WeakKeyDictionary[JobStore, dict[tuple[str, str], Collection[str]]] = WeakKeyDictionary()
"""By topic and job, the time columns of the jobs that this process is about to start."""


@contextmanager
def expecting_writer(store: JobStore, topic: str, job: str, columns: Collection[str]) -> Iterator[None]:
    """Make this process's readers wait for a job until it starts. Nothing is stored, in case it never does."""
    _expected.setdefault(store, {})[topic, job] = [column.casefold() for column in columns]
    try:
        yield
    finally:
        _expected[store].pop((topic, job), None)


def watermark_topic(topic: str) -> str:
    return internal_topic("watermarks", topic)


class WatermarkLogWriter:
    """Appends the entries of one sink."""

    def __init__(self, store: JobStore, topic: str, job: str, sink: int) -> None:
        self._store, self._topic, self._job, self._sink = store, topic, job, sink
        own = [entry for entry in _Tail(store, topic).entries() if (entry.job, entry.sink) == (job, sink)]
        last = max(own, key=lambda entry: entry.number, default=None)
        self._number = last.number if last else 0
        self.progress = last.progress if last and last.topic_id == _id_of(store, topic) else None
        """What it last published."""

    def publish(self, progress: WriterProgress, written: Mapping[int, int] | None = None) -> None:
        """Call it after the rows that it covers. `written` has their end offsets, which a broker reports late."""
        if progress == self.progress:
            return
        store, topic, log = self._store, self._topic, watermark_topic(self._topic)
        if not store.has_topic(log):
            store.create_topic(log, TopicConfig(compact=True), exist_ok=True)
        bounds = store.shard_bounds(topic) if store.has_topic(topic) else []
        ends = tuple(max(end, (written or {}).get(shard, 0)) for shard, (_, end) in enumerate(bounds))
        entry = _Entry(self._job, self._sink, self._number + 1, _id_of(store, topic), ends, progress)
        key = f"{self._job}/{self._sink}/{sum(ends) // MESSAGES_PER_KEPT_ENTRY}"
        messages = Messages.of([msgpack.packb((VERSION, *entry))], [key])
        # Only a change of state must outlast a crash: a lost watermark is published again.
        is_lasting = self.progress is None or progress.state != self.progress.state
        store.write(log, messages, shard=0, flush=is_lasting, after=[topic] if bounds else [])
        self._number, self.progress = entry.number, progress


def announce_writer(store: JobStore, topic: str, job: str, sink: int, columns: Sequence[str]) -> WatermarkLogWriter:
    """Make readers wait for a sink from now on. One that has run before goes on from its last watermarks."""
    log, columns = WatermarkLogWriter(store, topic, job, sink), [column.casefold() for column in columns]
    if log.progress is None or log.progress.state in ("ended", "dropped") or [*log.progress.watermarks] != columns:
        log.publish(WriterProgress("running", dict.fromkeys(columns, NO_WATERMARK)))
    _expected.get(store, {}).pop((topic, job), None)
    return log


def release_writer(store: JobStore, topic: str, job: str, sinks_left: int = 0) -> None:
    """Let the readers of a topic go on without a job, or without those of its sinks that it no longer has."""
    for sink in {
        entry.sink for entry in _Tail(store, topic).entries() if entry.job == job and entry.sink >= sinks_left
    }:
        log = WatermarkLogWriter(store, topic, job, sink)
        log.publish(WriterProgress("dropped", log.progress.watermarks if log.progress else {}))


class WatermarkLogReader:
    """Follows the log for one time column of a topic."""

    def __init__(self, store: JobStore, topic: str, column: str) -> None:
        self._store, self._topic = store, topic
        self._tail = _Tail(store, topic)
        self._about_to_start: list[str] = []
        self._column = column.casefold()
        self._ahead: dict[tuple[str, int], deque[_Entry]] = defaultdict(deque)
        self._reached: dict[tuple[str, int], _Entry] = {}
        self._latest: dict[tuple[str, int], _Entry] = {}

    @property
    def has_writers(self) -> bool:
        return bool(self._latest)

    def poll(self) -> None:
        """Call it after looking at the topic's ends, so that the writer of every row up to them is known."""
        expected = _expected.get(self._store, {}).copy().items()
        self._about_to_start = [
            job for (topic, job), times in expected if topic == self._topic and self._column in times
        ]
        for entry in sorted(self._tail.entries(), key=lambda entry: entry.number):
            writer = entry.job, entry.sink
            if writer not in self._latest or entry.number > self._latest[writer].number:
                self._latest[writer] = entry
                self._ahead[writer].append(entry)

    def writers(self, positions: Mapping[int, tuple[str, int]]) -> list[Writer]:
        """The column's writers, for a reader that has come to these topic ids and offsets."""
        found = [Writer(job, "running", NO_WATERMARK, ()) for job in self._about_to_start]
        for writer, latest in self._latest.items():
            ahead = self._ahead[writer]
            while ahead and _has_reached(positions, ahead[0]):
                self._reached[writer] = ahead.popleft()
            if self._column not in latest.progress.watermarks:
                continue
            reached = self._reached.get(writer)
            is_current = reached and any(topic_id == reached.topic_id for topic_id, _ in positions.values())
            watermarks = reached.progress.watermarks if reached and is_current else {}
            state = "running" if ahead else latest.progress.state
            if state == "ended" and not is_current:
                state = "dropped"
            found.append(
                Writer(latest.job, state, watermarks.get(self._column, NO_WATERMARK), latest.progress.upstream)
            )
        return found


def _has_reached(positions: Mapping[int, tuple[str, int]], entry: _Entry) -> bool:
    """An entry about an earlier topic of the same name covers no message of this one."""
    for shard, end in enumerate(entry.ends):
        topic_id, offset = positions.get(shard, (entry.topic_id, 0))
        if topic_id == entry.topic_id and offset < end:
            return False
    return True


class _Tail:
    """Reads the entries that are new since its last call."""

    def __init__(self, store: JobStore, topic: str) -> None:
        self._store, self._log = store, watermark_topic(topic)
        self._id, self._offset = "", 0

    def entries(self) -> Iterator[_Entry]:
        store, log = self._store, self._log
        if not store.has_topic(log):
            return
        if (log_id := store.topic(log).id) != self._id:
            self._id, self._offset = log_id, 0
        first, end = store.bounds(log, 0)
        self._offset = max(self._offset, first)
        while self._offset < end:
            try:
                messages, self._offset = store.read(log, 0, self._offset, end_offset=end)
            except ExpiredError as error:
                self._offset = error.first_offset
                continue
            yield from map(self._unpack, filter(None, messages.values.to_list()))

    def _unpack(self, value: bytes) -> _Entry:
        version, *fields = msgpack.unpackb(value, use_list=False)
        if version > VERSION:
            raise JobError(f"{self._log} was written by a newer release, in format {version}; this one reads {VERSION}")
        job, sink, number, topic_id, ends, progress = fields
        return _Entry(job, sink, number, topic_id, ends, WriterProgress(*progress))


def _id_of(store: JobStore, topic: str) -> str:
    return store.topic(topic).id if store.has_topic(topic) else ""
