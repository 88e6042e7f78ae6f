"""The files that a table's path names."""

import glob
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from stat import S_ISREG

from rsqldb_engine.formats.protocols import FormatError


def path_of(options: Mapping[str, str]) -> Path:
    text = options.get("path", "").removeprefix("file://")
    if not text or "\0" in text:
        raise FormatError("A filesystem table needs 'path': a file, a folder or a glob.")
    if "://" in text:
        raise FormatError(f"'path' is '{text}', but must be on this machine: a file, a folder or a glob.")
    return Path(os.path.expanduser(text))  # noqa: PTH111  Path's own raises for an unknown user.


def is_glob(path: Path) -> bool:
    return glob.has_magic(str(path)) and not path.exists()


def list_files(path: Path) -> dict[str, os.stat_result]:
    """In order of name. Hidden files, and those such as `_SUCCESS` that tools leave beside data, are left out."""
    matches = sorted(map(Path, glob.glob(str(path), recursive=True))) if is_glob(path) else [path]  # noqa: PTH207
    found = {}
    for file in (file for match in matches for file in _files_in(match)):
        with suppress(FileNotFoundError, NotADirectoryError):
            if S_ISREG((status := file.stat()).st_mode):
                found[str(file)] = status
    return found


def is_within(path: Path | str, folder: str) -> bool:
    """Once links are followed."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def require_files(path: Path, *, may_be_none: bool = False) -> None:
    where = "" if path.is_absolute() else f" in {Path.cwd()}"
    if is_glob(path):
        if not may_be_none and not list_files(path):
            raise FormatError(f"No file matches {path}{where}.")
    elif not path.exists():
        raise FormatError(f"There is no file or folder {path}{where}.")
    elif not path.is_dir() and not path.is_file():
        raise FormatError(f"{path} is a pipe or a device, which cannot be read twice; `rsqldb produce` takes one.")


def poll(look: Callable[[], object], wake: Callable[[], None], interval_seconds: float) -> Callable[[], None]:
    """Wake whenever `look` gives something new. Returns the call that ends this."""
    stopped = threading.Event()

    def run() -> None:
        seen = None
        while not stopped.wait(interval_seconds):
            try:
                now = look()
            except FormatError as error:
                now = str(error)  # The job will meet it when it looks for itself.
            if now != seen:
                seen = now
                wake()

    threading.Thread(target=run, name="rsqldb-files", daemon=True).start()
    return stopped.set


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    children = sorted(child for child in path.iterdir() if not child.name.startswith((".", "_", "~$")))
    return [file for child in children if not (child.is_symlink() and child.is_dir()) for file in _files_in(child)]
