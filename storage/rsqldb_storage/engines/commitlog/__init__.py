"""The default engine: one log on disk for all topics, with a queue index and a key index that can be rebuilt."""

from __future__ import annotations

from rsqldb_storage.adapter import Adapter, EngineContext
from rsqldb_storage.engines.commitlog.log import CommitLog
from rsqldb_storage.engines.shelf_adapter import ShelfAdapter
from rsqldb_storage.errors import SettingError
from rsqldb_storage.settings import check_number


def open_engine(context: EngineContext, *, segment_bytes: int = 1 << 30) -> Adapter:
    if context.folder is None:
        raise SettingError("the commitlog engine needs a data folder")
    check_number("segment_bytes", segment_bytes, 1024)
    return ShelfAdapter(CommitLog(context.disk, context.folder, segment_bytes), context.clock)
