"""Files as sources and sinks."""

from rsqldb_engine.connectors.files.sink import FileSink
from rsqldb_engine.connectors.files.source import MONITOR_OPTION, FileSource

__all__ = ["OPTIONS", "FileSink", "FileSource"]

OPTIONS = frozenset({"path", MONITOR_OPTION})
