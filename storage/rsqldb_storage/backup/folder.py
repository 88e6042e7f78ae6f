"""The destination of a backup: a data folder whose store is built beside the earlier one, and then replaces it."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Iterable
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from rsqldb_storage.backup.snapshot import TOPICS_FILE, Entry, Inventory, tail_digest
from rsqldb_storage.common.disk import LocalDisk, LocalFileReader
from rsqldb_storage.errors import StorageError, UnavailableError
from rsqldb_storage.format import metadata

MARKER = "backup"
"""An empty file that marks a data folder as a backup, which a later backup may replace."""
_PATH = re.compile(r"topics|commitlog/log/(\d{20}\.log|flushed)|rocksdb/\w[\w.-]*")


class BackupSize(NamedTuple):
    copied_bytes: int
    kept_bytes: int
    """Those that the earlier backup had already."""


def write_backup(folder: Path, entries_for: Callable[[Inventory], Iterable[Entry]]) -> BackupSize:
    """One that is interrupted leaves the earlier backup whole."""
    disk, store, new, old = LocalDisk(), folder / "store", folder / "store.new", folder / "store.old"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if not (folder / MARKER).is_file() and any(folder.iterdir()):
        raise StorageError(f"{folder} is neither empty nor an earlier backup; choose another folder")
    (folder / MARKER).touch()
    with closing(disk.lock(folder / "lock")):
        if old.exists() and not store.exists():  # Killed between the two renames below.
            new.rename(store)
        _remove(new, old)
        try:
            size = _build(new, store, entries_for(_inventory(store)))
        except BaseException:
            _remove(new)
            raise
        _remove(folder / "state")  # From a time when the backup was opened. It belongs to the earlier store.
        if store.exists():
            store.rename(old)
        new.rename(store)
        disk.sync_folder(folder)
        _remove(old)
    return size


def _inventory(store: Path) -> Inventory:
    sizes = {
        path: path.stat().st_size
        for pattern in ("commitlog/log/*.log", "rocksdb/*.sst")
        for path in store.glob(pattern)
    }
    return {
        path.relative_to(store).as_posix(): (size, tail_digest(LocalFileReader(path), 0, size))
        for path, size in sizes.items()
    }


def _build(new: Path, earlier: Path, entries: Iterable[Entry]) -> BackupSize:
    copied_bytes = kept_bytes = 0
    for (kind, name), group in groupby(entries, lambda entry: (entry.kind, entry.path)):
        if kind == "end":
            for made, _, _ in os.walk(new):
                LocalDisk().sync_folder(Path(made))
            return BackupSize(copied_bytes, kept_bytes)
        if not _PATH.fullmatch(name):
            raise StorageError(f"the database sent the file {name!r}, which this release does not know; upgrade rsqldb")
        path = new / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if kind == "keep":
            path.hardlink_to(earlier / name)
            kept_bytes += path.stat().st_size
            continue
        with path.open("xb") as file:
            copied_bytes += sum(file.write(entry.data) for entry in group)
            file.flush()
            os.fsync(file.fileno())
        if name == TOPICS_FILE:
            _check_same_database(earlier, new)
    raise UnavailableError("the database stopped before the backup was complete")


def _check_same_database(earlier: Path, new: Path) -> None:
    """A scheduled backup of a server that has lost its data must not replace the only copy of that data."""
    if (earlier / TOPICS_FILE).exists() and (ids := _topic_ids(earlier)) and not ids & _topic_ids(new):
        raise StorageError(f"{earlier.parent} is a backup of another database; choose another folder, or delete it")


def _topic_ids(store: Path) -> set[str]:
    path = store / TOPICS_FILE
    return {topic["id"] for topic in metadata.unpack(path.read_bytes(), path)["topics"]}


def _remove(*folders: Path) -> None:
    for folder in filter(Path.exists, folders):
        shutil.rmtree(folder)
