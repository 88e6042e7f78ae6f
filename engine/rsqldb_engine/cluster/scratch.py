"""A worker's temporary folder for state. Workers are often killed, so each clears away what dead ones have left."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from rsqldb_storage.common.disk import LocalDisk
from rsqldb_storage.errors import Error

_PREFIX = "rsqldb-worker-"
_GRACE_S = 10
"""A newer folder may be about to be locked."""


@contextmanager
def scratch_folder() -> Iterator[Path]:
    disk = LocalDisk()
    for old in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(Error, OSError):
            if not old.is_symlink() and time.time() - old.stat().st_mtime > _GRACE_S:
                with closing(disk.lock(old / "lock")):
                    shutil.rmtree(old)
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as folder, closing(disk.lock(Path(folder, "lock"))):
        yield Path(folder, "state")
