"""The file systems of file tables: this machine's, and S3."""

from collections.abc import Mapping

from rsqldb_engine.connectors.files.filesystems import s3
from rsqldb_engine.connectors.files.filesystems.local import LocalFileSystem, path_of
from rsqldb_engine.connectors.files.filesystems.protocol import FileSystem


def filesystem_of(options: Mapping[str, str], within: str | None = None) -> FileSystem:
    """It checks the options, and touches nothing outside.

    With `within`, no file of this machine outside that folder is listed or written, wherever links come to lead.
    """
    if s3.is_s3(options.get("path", "")):
        return s3.S3FileSystem(options)
    return LocalFileSystem(path_of(options), within)
