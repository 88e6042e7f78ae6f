"""The engine on an embedded RocksDB. Keys: `s/SHARD` (state), `p/SHARD/END` (span) and `r/SHARD/END` (record)."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from rocksdict import Checkpoint, DBCompressionType, Options, Rdict, WriteBatch

from rsqldb_storage.adapter import Adapter, EngineContext, ShardState
from rsqldb_storage.engines.shelf import Shelf
from rsqldb_storage.engines.shelf_adapter import ShelfAdapter
from rsqldb_storage.errors import CorruptionError, SettingError, StorageError, UnavailableError
from rsqldb_storage.format import metadata
from rsqldb_storage.format.records import Checked, Record, Span, check


def open_engine(context: EngineContext) -> Adapter:
    if context.folder is None:
        raise SettingError("the rocksdb engine needs a data folder")
    context.disk.make_folder(context.folder)
    return ShelfAdapter(RocksShelf(context.folder), context.clock)


class RocksShelf(Shelf):
    is_local = True

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._has_deleted = True
        self._lock = threading.RLock()
        self._options = options = Options(raw_mode=True)
        options.create_if_missing(True)
        options.set_compression_type(DBCompressionType.none())  # Records are compressed as their topic says.
        options.set_keep_log_file_num(2)
        self._db: Any = None
        self._is_closed = False
        self.flush()  # Opens it.

    def shards(self) -> list[str]:
        with self._opened():
            return [key[2:].decode() for key, _ in self._items(b"s/", b"s/")]

    def load(self, shard: str) -> ShardState | None:
        with self._opened():
            data = self._db.get(f"s/{shard}".encode())
        return None if data is None else ShardState.unpack(data, f"a shard's state in {self._folder}")

    def save(self, shard: str, state: ShardState, records: list[Record]) -> None:
        before = self.load(shard) or ShardState()
        replaced = [record.span[:2] for record in records if record.span.start < before.next_offset]
        if state.first_offset > before.first_offset:
            replaced.append((before.first_offset, state.first_offset))
        batch = WriteBatch(raw_mode=True)
        with self._opened():
            for start, end in replaced:
                self._delete_between(batch, shard, start, end)
            for record in records:
                batch.put(_key("p", shard, record.span.end), record.span.packed())
                batch.put(_key("r", shard, record.span.end), record.joined())
            batch.put(f"s/{shard}".encode(), metadata.pack(state))
            self._db.write(batch)

    def delete(self, shard: str) -> None:
        batch = WriteBatch(raw_mode=True)
        with self._opened():
            self._delete_between(batch, shard, 0, 2**63)
            batch.delete(f"s/{shard}".encode())
            self._db.write(batch)

    def spans(self, shard: str, offset: int, limit: int) -> list[Span]:
        with self._opened():
            return list(islice(self._spans(shard, offset), limit))

    def records(self, shard: str, offset: int, limit: int) -> Iterator[Checked]:
        for span in self.spans(shard, offset, limit):
            with self._opened():
                record = self._db.get(_key("r", shard, span.end))
            yield check(record or b"", f"offset {span.start} in {self._folder}")

    def reclaim(self, thorough: bool) -> None:
        if thorough and self._has_deleted:
            self._has_deleted = False
            with self._opened():
                self._db.compact_range(None, None)

    def flush(self) -> None:
        with self._opened():
            self._db.flush_wal(True)

    @contextmanager
    def frozen(self, checkpoint: Path) -> Iterator[None]:
        """Writes a RocksDB checkpoint into a new folder, and holds up all changes until the context ends."""
        with self._opened():
            Checkpoint(self._db).create_checkpoint(str(checkpoint))
            yield

    def close(self) -> None:
        self.flush()
        with self._opened():
            self._is_closed = True
            self._db.close()

    def _delete_between(self, batch: WriteBatch, shard: str, start: int, end: int) -> None:
        for span in takewhile(lambda span: span.end <= end, self._spans(shard, start)):
            batch.delete(_key("p", shard, span.end))
            batch.delete(_key("r", shard, span.end))
            self._has_deleted = True

    def _spans(self, shard: str, offset: int) -> Iterator[Span]:
        return (Span.unpack(value) for _, value in self._items(f"p/{shard}/".encode(), _key("p", shard, offset + 1)))

    def _items(self, prefix: bytes, first_key: bytes) -> Iterator[tuple[bytes, bytes]]:
        cursor = self._db.iter()
        cursor.seek(first_key)
        while cursor.valid() and cursor.key().startswith(prefix):
            yield cursor.key(), cursor.value()
            cursor.next()
        cursor.status()

    @contextmanager
    def _opened(self) -> Iterator[None]:
        """After an I/O error, RocksDB can refuse writes until it is opened anew, so the next call does that."""
        with self._lock:
            if self._is_closed:
                raise StorageError("the store is closed")
            try:
                if self._db is None:
                    self._db = Rdict(str(self._folder), self._options)
                yield
            except Exception as error:
                if type(error) is not Exception:  # rocksdict has no exception class of its own.
                    raise
                text = f"RocksDB in {self._folder}: {error}"
                if "IO error" not in text:
                    raise (CorruptionError if "Corruption" in text else StorageError)(text) from error
                failed, self._db = self._db, None
                with suppress(Exception):
                    failed.close()
                del failed  # Its lock on the folder goes with it, and a traceback would keep it.
                raise UnavailableError(text) from error


def _key(kind: str, shard: str, end: int) -> bytes:
    return f"{kind}/{shard}/".encode() + end.to_bytes(8, "big")
