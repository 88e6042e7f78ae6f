"""The source's side of a backup: the store's files as they were at one instant.

A snapshot is what a kill at that instant would have left, so jobs recover from it exactly as they do after a kill.
Writers wait only while its files are opened. An open file can still be read after clean-up has deleted it.
"""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, cast

from rsqldb_storage.common.disk import FileReader, LocalFileReader
from rsqldb_storage.errors import StorageError
from rsqldb_storage.format import metadata
from rsqldb_storage.protocol import DatabaseStore

if TYPE_CHECKING:
    from rsqldb_storage.engines.commitlog.log import CommitLog
    from rsqldb_storage.engines.rocksdb import RocksShelf
    from rsqldb_storage.engines.shelf_adapter import ShelfAdapter

TOPICS_FILE = "topics"
_LOG_FOLDER = "commitlog/log"
_COPIED_ENGINES = ("commitlog", "rocksdb", "memory")
_DIGEST_BYTES = 64 << 10
_CHUNK_BYTES = 4 << 20

Inventory = Mapping[str, tuple[int, bytes]]
"""The files of an earlier backup, by their path under `store/`: each one's size and `tail_digest`."""


class Entry(NamedTuple):
    """One instruction to the writer of a backup. A stream of them begins with the list of topics."""

    kind: Literal["keep", "append", "end"]
    """`keep` takes a file from the earlier backup. `append` adds to a new one."""
    path: str = ""
    data: bytes = b""


class _OpenFile(NamedTuple):
    reader: FileReader
    size_bytes: int


def tail_digest(reader: FileReader, start: int, end: int) -> bytes:
    """Identifies a range by its last bytes. Those of a log and of a RocksDB table hold CRCs, times and positions."""
    return hashlib.sha256(_read(reader, max(start, end - _DIGEST_BYTES), end)).digest()


class StoreSnapshot:
    def __init__(self, store: DatabaseStore) -> None:
        if store.folder is None or store.keeps_jobs:
            raise StorageError("this database does not keep its topics in a data folder, so there is none to back up")
        self._segments: dict[int, _OpenFile] = {}
        """Those of the commit log, by their first position."""
        self._tables: dict[str, _OpenFile] = {}
        """RocksDB's files, by name."""
        registry = store.role.registry
        with registry.frozen(_COPIED_ENGINES) as self._topics, ExitStack() as held:
            for topic in registry.topics():
                if topic.engine not in _COPIED_ENGINES:
                    raise StorageError(
                        f"the topic '{topic.name}' is kept in {topic.engine}, outside the data folder, so a backup "
                        "would lack it; move it with ALTER TOPIC, or stop the database and back up both"
                    )
            engines = {topic.engine for topic in registry.topics()}
            if "rocksdb" in engines:
                shelf = cast("RocksShelf", cast("ShelfAdapter", registry.adapter("rocksdb")).shelf)
                scratch = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="snapshot-", dir=store.folder)))
                held.enter_context(shelf.frozen(checkpoint := scratch / "rocksdb"))
                for path in checkpoint.iterdir():
                    self._tables[path.name] = _OpenFile(LocalFileReader(path), path.stat().st_size)
            if "commitlog" in engines:
                store.role.log.locked(lambda: self._open_segments(store.role.log))

    def entries(self, earlier: Inventory) -> Iterator[Entry]:
        """What turns the earlier backup into this snapshot. Indexes are left out, as the store rebuilds them."""
        yield Entry("append", TOPICS_FILE, self._topics)
        for name, table in self._tables.items():
            path = f"rocksdb/{name}"
            is_kept = name.endswith(".sst") and _matching_bytes(table, 0, earlier.get(path)) == table.size_bytes
            yield from [Entry("keep", path)] if is_kept else _copy(table, 0, path)
        for start, segment in self._segments.items():
            yield from _segment_entries(start, segment, earlier)
        if self._segments:
            end = max(start + segment.size_bytes for start, segment in self._segments.items())
            yield Entry("append", f"{_LOG_FOLDER}/flushed", metadata.pack(end.to_bytes(8, "little")))
        yield Entry("end")

    def _open_segments(self, log: CommitLog) -> None:
        for start, end in log.segments.ranges():
            if start <= log.log_state.position:  # A follower may hold more, which does not count yet.
                self._segments[start] = _OpenFile(
                    log.segments.reader(start)[0], min(end, log.log_state.position) - start
                )


def _segment_entries(start: int, segment: _OpenFile, earlier: Inventory) -> Iterator[Entry]:
    """What a segment has gained becomes a segment of its own, so no file of the earlier backup is written to."""

    def path(at: int) -> str:
        return f"{_LOG_FOLDER}/{start + at:020}.log"

    done = 0
    while size_bytes := _matching_bytes(segment, done, earlier.get(path(done))):
        yield Entry("keep", path(done))
        done += size_bytes
    if done < segment.size_bytes or not done:
        yield from _copy(segment, done, path(done))


def _matching_bytes(file: _OpenFile, start: int, earlier: tuple[int, bytes] | None) -> int:
    """The size of the earlier file if this one has the same bytes from `start` on, or else 0."""
    if earlier is None or (end := start + earlier[0]) > file.size_bytes:
        return 0
    return earlier[0] if tail_digest(file.reader, start, end) == earlier[1] else 0


def _copy(file: _OpenFile, start: int, path: str) -> Iterator[Entry]:
    for at in range(start, file.size_bytes, _CHUNK_BYTES) or [start]:
        yield Entry("append", path, _read(file.reader, at, min(at + _CHUNK_BYTES, file.size_bytes)))


def _read(reader: FileReader, start: int, end: int) -> bytes:
    buffer = bytearray(end - start)
    reader.read(start, [memoryview(buffer)])
    return bytes(buffer)
