"""Which files a user's SQL reaches."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from rsqldb.errors import SqlError
from rsqldb.relations import Table
from rsqldb_engine.connectors.files.listing import list_files, path_of


@dataclass(frozen=True)
class FileAccess:
    folder: str | None = None
    """Where relative paths start, if not in this process's working folder."""
    confined: bool = False
    """To that folder. With none, no file is reached."""

    def resolved(self, table: Table) -> Table:
        """The table with its path as this process must open it."""
        if table.options.get("connector") != "filesystem" or self == FileAccess():
            return table
        if self.folder is None:
            raise SqlError(f"{table.name} is a file table, and this server has no files folder; start it with --files")
        path = self.folder / path_of(table.options)
        if self.confined and not _stays_inside(path, Path(self.folder)):
            raise SqlError(f"the path of {table.name} leads out of this server's files folder")
        ending = "/" if table.options["path"].endswith("/") else ""
        return replace(table, options={**table.options, "path": f"{path}{ending}"})


def _stays_inside(path: Path, folder: Path) -> bool:
    """Links are followed, also those among the files that a folder or a glob holds."""

    def is_inside(name: Path | str) -> bool:
        return Path(os.path.realpath(name)).is_relative_to(os.path.realpath(folder))

    try:
        return ".." not in path.parts and is_inside(path) and all(map(is_inside, list_files(path)))
    except OSError as fault:
        raise SqlError(f"the path cannot be used: {fault.strerror}") from None
