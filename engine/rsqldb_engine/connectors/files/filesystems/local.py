"""Files on this machine."""

import fcntl
import glob
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_ISREG

from rsqldb_engine.connectors.files.filesystems.protocol import FileInfo, FileSystem, is_hidden
from rsqldb_engine.formats.protocols import FormatError
from rsqldb_storage.common.disk import LocalDisk


class LocalFileSystem(FileSystem):
    is_local = True

    def __init__(self, path: Path, within: str | None) -> None:
        self._within = within
        self.path = str(path)
        self._path = path
        self._disk = LocalDisk()

    def is_glob(self) -> bool:
        return _is_glob(self._path)

    def files(self) -> dict[str, FileInfo]:
        files = list_files(self._path)
        for name in files:
            self.require_within(name)
        return files

    def require_within(self, name: str) -> None:
        if self._within and not is_within(name, self._within):
            raise FormatError(f"{name} leads out of this server's files folder.")

    def require_files(self, *, may_be_none: bool = False) -> None:
        path = self._path
        where = "" if path.is_absolute() else f" in {Path.cwd()}"
        if self.is_glob():
            if not may_be_none and not self.files():
                raise FormatError(f"No file matches {path}{where}.")
        elif not path.exists():
            raise FormatError(f"There is no file or folder {path}{where}.")
        elif not path.is_dir() and not path.is_file():
            raise FormatError(f"{path} is a pipe or a device, which cannot be read twice; `rsqldb produce` takes one.")

    def info(self, name: str) -> FileInfo:
        status = Path(name).stat()
        return FileInfo(name, status.st_size, status.st_mtime_ns)

    def read(self, file: FileInfo, offset: int, count: int) -> bytes:
        with Path(file.name).open("rb") as opened:
            opened.seek(offset)
            return opened.read(count)

    def make_folder(self, folder: str) -> None:
        self.require_within(folder)
        self._disk.make_folder(Path(folder))

    def names_in(self, folder: str) -> list[str]:
        try:
            return [entry.name for entry in os.scandir(folder) if entry.is_file()]
        except FileNotFoundError:
            return []

    def put(self, name: str, data: memoryview, *, durable: bool) -> None:
        target = Path(name)
        self.make_folder(str(target.parent))
        unfinished = target.with_name(f".{target.name}.unfinished")
        self.require_within(str(unfinished))
        with unfinished.open("wb") as file:
            file.write(data)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        unfinished.replace(target)
        if durable:
            self._disk.sync_folder(target.parent)

    def delete(self, name: str) -> None:
        Path(name).unlink(missing_ok=True)

    @contextmanager
    def lock(self, folder: str) -> Iterator[None]:
        self.make_folder(folder)
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)


def path_of(options: Mapping[str, str]) -> Path:
    text = options.get("path", "").removeprefix("file://")
    if not text or "\0" in text:
        raise FormatError("A filesystem table needs 'path': a file, a folder or a glob.")
    if "://" in text:
        raise FormatError(f"'path' is '{text}', but must be a file, a folder or a glob on this machine or in s3://.")
    return Path(os.path.expanduser(text))  # noqa: PTH111  Path's own raises for an unknown user.


def list_files(path: Path) -> dict[str, FileInfo]:
    matches = sorted(map(Path, glob.glob(str(path), recursive=True))) if _is_glob(path) else [path]  # noqa: PTH207
    found = {}
    for file in (file for match in matches for file in _files_in(match)):
        with suppress(FileNotFoundError, NotADirectoryError):
            if S_ISREG((status := file.stat()).st_mode):
                found[str(file)] = FileInfo(str(file), status.st_size, status.st_mtime_ns)
    return found


def is_within(path: Path | str, folder: str) -> bool:
    """Whether the path is in the folder once links are followed."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def _is_glob(path: Path) -> bool:
    return glob.has_magic(str(path)) and not path.exists()


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    children = sorted(child for child in path.iterdir() if not is_hidden(child.name))
    return [file for child in children if not (child.is_symlink() and child.is_dir()) for file in _files_in(child)]
