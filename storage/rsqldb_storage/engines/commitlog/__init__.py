"""The default engine: one log on disk for all topics, with a queue index and a key index that can be rebuilt."""

from __future__ import annotations

from rsqldb_storage.adapter import Adapter, EngineContext
from rsqldb_storage.engines.commitlog.log import CommitLog
from rsqldb_storage.engines.shelf_adapter import ShelfAdapter
from rsqldb_storage.errors import SettingError
from rsqldb_storage.settings import check_number


def open_engine(context: EngineContext, *, segment_bytes: int | None = None) -> Adapter:
    if context.folder is None:
        raise SettingError("the commitlog engine needs a data folder")
    if segment_bytes is None:
        # Freeing a segment first copies its live records, so it must fit in what a full disk has in reserve.
        disk_bytes = sum(context.disk.usage(context.folder.parent))
        segment_bytes = min(max(disk_bytes // 256, 16 << 10), 1 << 30)
    check_number("segment_bytes", segment_bytes, 1024)
    return ShelfAdapter(CommitLog(context.disk, context.folder, segment_bytes), context.clock)
