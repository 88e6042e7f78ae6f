"""Counts how often the process has died in a job's step, so that one bad step cannot keep a server down."""

import hashlib
import mmap
import struct
import threading
from pathlib import Path
from typing import NamedTuple

from rsqldb_engine.core.errors import JobError

MAX_CRASHES = 3

VERSION = 1
_HEADER = struct.Struct("<Q")
_SLOT = struct.Struct("<16sQI?3x")
_SLOTS = 1024
"""A job has a slot only while it is in a step, or has yet to get past one in which the process died."""
_FREE = bytes(16)
_TURN_TIMEOUT_S = 30.0


class _Entry(NamedTuple):
    slot: int
    step: int
    crashes: int


class CrashCounter:
    """A small file that says which jobs are in a step. Thread-safe.

    The file is mapped into memory: marking a step costs no system call, and the mark outlives the process.
    """

    def __init__(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        size = _HEADER.size + _SLOTS * _SLOT.size
        if not file.exists() or file.stat().st_size < size:
            file.write_bytes(_HEADER.pack(VERSION).ljust(size, b"\0"))
        with file.open("r+b") as opened:
            self._table = mmap.mmap(opened.fileno(), size)
        if (version := _HEADER.unpack_from(self._table)[0]) > VERSION:
            raise JobError(f"{file} has format {version}, from a newer release. Upgrade RSQLDB.")
        self._lock = threading.Lock()
        self._last_attempt = threading.Lock()
        self._attempting: str | None = None
        self._entries: dict[bytes, _Entry] = {}
        self._free: list[int] = []
        for slot, (key, step, crashes, was_running) in enumerate(_SLOT.iter_unpack(self._table[_HEADER.size :])):
            if key == _FREE:
                self._free.append(slot)
            else:
                self._store(key, _Entry(slot, step, crashes + was_running), is_running=False)

    def crashes(self, job: str) -> int:
        """How often the process has died in a step of the job since the job last made progress."""
        entry = self._entries.get(_key(job))
        return entry.crashes if entry else 0

    def enter(self, job: str, step: int) -> None:
        """Jobs on their last attempt take turns, so that one which only ran beside the culprit is not blamed."""
        is_last_attempt = self.crashes(job) == MAX_CRASHES - 1 and self._attempting != job
        if is_last_attempt and self._last_attempt.acquire(timeout=_TURN_TIMEOUT_S):
            self._attempting = job
        with self._lock:
            entry = self._entries.get(key := _key(job))
            if entry is not None:
                self._store(key, entry._replace(step=entry.step if entry.crashes else step), is_running=True)
            elif self._free:
                self._store(key, _Entry(self._free.pop(), step, 0), is_running=True)

    def passed(self, job: str, step: int) -> None:
        """The output of this step is written. Crashes in it, or before it, no longer count."""
        entry = self._entries.get(key := _key(job))
        if entry is not None and entry.crashes and step >= entry.step:
            with self._lock:
                self._store(key, entry._replace(crashes=0), is_running=True)
            self._end_turn(job)

    def leave(self, job: str, *, forget: bool = False) -> None:
        """The job is in no step. With `forget`, its crashes no longer count."""
        with self._lock:
            entry = self._entries.get(key := _key(job))
            if entry is not None and entry.crashes and not forget:
                self._store(key, entry, is_running=False)
            elif entry is not None:
                _SLOT.pack_into(self._table, _HEADER.size + entry.slot * _SLOT.size, _FREE, 0, 0, False)
                self._free.append(self._entries.pop(key).slot)
        self._end_turn(job)

    def close(self) -> None:
        """A job that was abandoned may still be in its step. It must not mark the file of a later process."""
        for key, entry in list(self._entries.items()):
            with self._lock:
                self._store(key, entry, is_running=False)
        with self._lock:
            table, self._table = self._table, mmap.mmap(-1, len(self._table))
            table.close()

    def _end_turn(self, job: str) -> None:
        if self._attempting == job:
            self._attempting = None
            self._last_attempt.release()

    def _store(self, key: bytes, entry: _Entry, *, is_running: bool) -> None:
        _SLOT.pack_into(self._table, _HEADER.size + entry.slot * _SLOT.size, key, entry.step, entry.crashes, is_running)
        self._entries[key] = entry


def _key(job: str) -> bytes:
    return hashlib.blake2b(job.encode(errors="surrogatepass"), digest_size=16).digest()
