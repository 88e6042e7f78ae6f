"""A marker file on a follower: the tail of its log is stored, but must not be applied until more has arrived."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from rsqldb_storage.common.disk import Disk, write_file
from rsqldb_storage.format import metadata

_FILE_NAME = "unapplied"


class Unapplied(NamedTuple):
    """The contents of the marker."""

    start: int
    whole_from: int  # The position that the log has to reach.


def load(disk: Disk, folder: Path) -> Unapplied | None:
    path = folder / _FILE_NAME
    try:
        return Unapplied(*metadata.unpack(disk.map(path), path))
    except FileNotFoundError:
        return None


def save(disk: Disk, folder: Path, mark: Unapplied | None) -> None:
    if mark is not None:
        write_file(disk, folder / _FILE_NAME, [metadata.pack(mark)])
        return
    if _FILE_NAME in disk.names(folder):
        disk.remove(folder / _FILE_NAME)
    disk.sync_folder(folder)
