"""The address of another process: a URL, or the Unix socket in the data folder that it has open."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

TOKEN_VARIABLE = "RSQLDB_TOKEN"
_LONGEST_SOCKET_PATH_BYTES = 100


@dataclass(frozen=True)
class Address:
    url: str = "http://localhost"
    token: str | None = field(default=None, repr=False)
    socket: Path | None = None

    @classmethod
    def of(cls, url: str, token: str | None = None) -> "Address":
        """Several URLs, of the servers of one database, have commas between them."""
        parts = [part.strip() for part in url.split(",") if part.strip()] or [url]
        urls = (part if "://" in part else f"http://{part}" for part in parts)
        return cls(",".join(urls), token or os.environ.get(TOKEN_VARIABLE))

    @property
    def urls(self) -> list[str]:
        return [url.rstrip("/") for url in self.url.split(",")]


def locate(data: Path | None, url: str | None) -> Address | None:
    """None where no other process is meant, or has the folder open."""
    if url is not None:
        return Address.of(url)
    if data is None:
        return None
    path = socket_path(data)
    try:
        with short_name(path) as name, socket.socket(socket.AF_UNIX) as probe:
            probe.connect(name)
    except OSError:  # There is none, or a killed process left it, or it is another user's.
        return None
    return Address(socket=path)


def socket_path(data: Path) -> Path:
    """Only the owner may enter its folder."""
    return data / "run" / "socket"


@contextmanager
def short_name(path: Path) -> Iterator[str]:
    """A name for a socket, whose own may be longer than the system allows."""
    if len(os.fsencode(path.absolute())) <= _LONGEST_SOCKET_PATH_BYTES:
        yield str(path.absolute())
        return
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)
