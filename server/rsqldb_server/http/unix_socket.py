"""The Unix socket by which commands reach the process that has a data folder open. HTTP loads at the first request."""

from __future__ import annotations

import logging
import select
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from rsqldb.client.http.address import short_name, socket_path

if TYPE_CHECKING:
    from rsqldb.session.database import Database
    from rsqldb_server.service import Service


def reachable(database: Database) -> AbstractContextManager[None]:
    """Serves the socket in a process that is not a server."""

    def service() -> Service:
        from rsqldb_server.config import ServerSettings
        from rsqldb_server.service import Service

        return Service(database, ServerSettings())

    if database.folder is not None and database.store.keeps_jobs:
        ready = service()  # Its records are on the broker, which may be down by the time that somebody asks why.
        return answering_owner(database.folder, lambda: ready)
    return nullcontext() if database.folder is None else answering_owner(database.folder, service)


@contextmanager
def answering_owner(folder: Path, get_service: Callable[[], Service]) -> Iterator[None]:
    """The caller must have the folder open. Leaving stops the service."""
    path = socket_path(folder)
    with ExitStack() as opened:
        try:
            listener = opened.enter_context(_bound(path))
        except OSError as error:
            logging.getLogger("rsqldb.server").warning("other commands cannot reach this process: %s", error)
        else:
            opened.enter_context(_answered(listener, get_service))
            opened.callback(path.unlink, missing_ok=True)
        yield


@contextmanager
def _bound(path: Path) -> Iterator[socket.socket]:
    path.parent.mkdir(0o700, exist_ok=True)
    path.parent.chmod(0o700)
    path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        with short_name(path) as name:
            listener.bind(name)
        path.chmod(0o600)
        listener.listen()
        yield listener


@contextmanager
def _answered(listener: socket.socket, get_service: Callable[[], Service]) -> Iterator[None]:
    ending, ended = socket.socketpair()

    def answer() -> None:
        waiting = select.poll()
        waiting.register(listener, select.POLLIN)
        waiting.register(ended, select.POLLIN)
        if ended.fileno() not in dict(waiting.poll()):
            from rsqldb_server.http.listening import answering

            with listener:  # After an error too, or those who come would wait in its queue for ever.
                service = get_service()
                with answering(service, listener, owner=True):
                    ended.recv(1)
                    service.stop()

    thread = threading.Thread(target=answer, name="rsqldb socket", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ending.close()
        thread.join()
        ended.close()
