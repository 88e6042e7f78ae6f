"""The interface of a file system, as sources and sinks use it."""

import io
import zlib
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class FileInfo:
    name: str
    """The whole path or URL."""
    size: int
    changed_ns: int
    etag: str = ""

    @property
    def version(self) -> int:
        """A number above 0 that changes when the file does."""
        return 1 << 32 | zlib.crc32(f"{self.size} {self.changed_ns} {self.etag}".encode())


class FileSystem(Protocol):
    """The files at a table's path. Failures are `OSError`s, or `UnavailableError` where a retry may help."""

    path: str
    is_local: bool

    def is_glob(self) -> bool: ...

    def files(self) -> dict[str, FileInfo]:
        """By name, in order. Hidden files, and those such as `_SUCCESS` that tools leave beside data, are left out."""

    def require_files(self, *, may_be_none: bool = False) -> None:
        """Raise `FormatError` if the path names nothing."""

    def require_within(self, name: str) -> None:
        """Raise `FormatError` if links lead this name out of the folder to which the file system is confined."""
        return

    def info(self, name: str) -> FileInfo: ...

    def read(self, file: FileInfo, offset: int, count: int) -> bytes: ...

    def make_folder(self, folder: str) -> None: ...

    def names_in(self, folder: str) -> list[str]:
        """The base names of the files directly in a folder, hidden ones too. The folder may be missing."""

    def put(self, name: str, data: memoryview, *, durable: bool) -> None:
        """Write a file, which appears whole or not at all."""

    def delete(self, name: str) -> None: ...

    def lock(self, folder: str) -> AbstractContextManager[object]:
        """Exclude other processes that lock this folder, if the file system has locks."""


def is_hidden(name: str) -> bool:
    """A partition folder is not hidden, even if its column's name starts with an underscore."""
    return name.startswith((".", "~$")) or (name.startswith("_") and "=" not in name)


class FileReader(io.RawIOBase):
    """A file as a Python file object. It holds no descriptor or connection between reads."""

    def __init__(self, filesystem: FileSystem, file: FileInfo) -> None:
        self._filesystem, self._file, self._position = filesystem, file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._file.size - self._position)
        data = self._filesystem.read(self._file, self._position, count) if count > 0 else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
