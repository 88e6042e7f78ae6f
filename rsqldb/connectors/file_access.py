"""Restricts which files a user's SQL can reach."""

from dataclasses import dataclass, replace
from pathlib import Path

from rsqldb.common.errors import SqlError
from rsqldb.common.serde import stored
from rsqldb.sql.ir.relations import Table
from rsqldb_engine.connectors.files.filesystems.local import is_within, list_files, path_of


@stored("FileAccess")
@dataclass(frozen=True)
class FileAccess:
    folder: str | None = None
    """Where relative paths start, if not in this process's working folder."""
    confined: bool = False
    """To that folder. With none, no file is reached."""

    def resolved(self, table: Table) -> Table:
        """A file table, with its path as this process must open it."""
        if self == FileAccess():
            return table
        if self.folder is None:
            raise SqlError(f"{table.name} is a file table, and this server has no files folder; start it with --files")
        path = self.folder / path_of(table.options)
        if self.confined and not _stays_inside(path, self.folder):
            raise SqlError(f"the path of {table.name} leads out of this server's files folder")
        ending = "/" if table.options["path"].endswith("/") else ""
        return replace(table, options={**table.options, "path": f"{path}{ending}"})


def _stays_inside(path: Path, folder: str) -> bool:
    """Links are followed, also those among the files that a folder or a glob holds."""
    try:
        return (
            ".." not in path.parts
            and is_within(path, folder)
            and all(is_within(name, folder) for name in list_files(path))
        )
    except OSError as error:
        raise SqlError(f"the path cannot be used: {error.strerror}") from None
