"""Files as sources and sinks."""

from rsqldb_engine.connectors.files import partitions, rolling
from rsqldb_engine.connectors.files.filesystems import s3
from rsqldb_engine.connectors.files.sink import FileSink
from rsqldb_engine.connectors.files.source import MONITOR_OPTION, FileSource

__all__ = ["OPTIONS", "FileSink", "FileSource"]

OPTIONS = s3.OPTIONS | {
    "path",
    MONITOR_OPTION,
    partitions.KEYS_OPTION,
    partitions.NULL_OPTION,
    rolling.SIZE_OPTION,
    rolling.INTERVAL_OPTION,
}
