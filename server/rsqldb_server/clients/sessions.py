"""The sessions of HTTP clients, and the delivery of their notices and warnings."""

import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from rsqldb.common.listener import SessionListener
from rsqldb.connectors.file_access import FileAccess
from rsqldb.session.database import Database
from rsqldb.session.session import Session
from rsqldb_server.clients.middleware import Principal
from rsqldb_server.config import ServerSettings
from rsqldb_server.errors import HttpError, log

Listener = Callable[[str, str], None]
"""Takes `note` or `warning`, and the text. It must not wait, as jobs call it."""

_MAX_UNHEARD = 100


class NoticeBuffer(SessionListener):
    """Sends each notice to the log, and to the client's running script, or else keeps it for the next."""

    def __init__(self) -> None:
        self._listeners: dict[int, Listener] = {}
        self._unheard: deque[tuple[str, str]] = deque(maxlen=_MAX_UNHEARD)
        self._lock = threading.Lock()

    @property
    def is_heard(self) -> bool:
        return bool(self._listeners)

    def on_notice(self, text: str) -> None:
        self._tell("note", text)

    def on_warning(self, text: str) -> None:
        self._tell("warning", text)

    @contextmanager
    def heard_by(self, listener: Listener) -> Iterator[None]:
        with self._lock:
            self._listeners[threading.get_ident()] = listener
            while self._unheard:
                listener(*self._unheard.popleft())
        try:
            yield
        finally:
            with self._lock:
                del self._listeners[threading.get_ident()]

    def _tell(self, kind: str, text: str) -> None:
        log.log(logging.INFO if kind == "note" else logging.WARNING, "%s", text)
        with self._lock:
            latest = next(reversed(self._listeners.values()), None)
            if listener := self._listeners.get(threading.get_ident(), latest):
                listener(kind, text)
            else:
                self._unheard.append((kind, text))


class ClientSession:
    """A client's session. Unless it is `lasting`, it serves one script, which goes on past a job that fails."""

    def __init__(
        self, database: Database, files: FileAccess | None, settings: Mapping[str, str], *, lasting: bool = False
    ) -> None:
        self.notices = NoticeBuffer()
        self.session = Session(database, self.notices, "follow", settings, side_by_side=not lasting, files=files)
        self.session.trusted = not (files and files.confined)
        self.used_s = time.monotonic()


class ClientSessions:
    """The open sessions, by name."""

    def __init__(self, database: Database, settings: ServerSettings) -> None:
        self._database = database
        self._settings = settings
        self._sessions: dict[tuple[str | None, str], ClientSession] = {}

    def open(self, caller: Principal, settings: Mapping[str, str]) -> str:
        """At the limit, the session that has been idle longest makes room, as clients may vanish."""
        client_session, name = (
            ClientSession(self._database, caller.files, settings, lasting=True),
            secrets.token_hex(16),
        )
        if len(self._sessions) >= self._settings.max_sessions:
            if not (idle := self._idle()):
                raise HttpError(429, f"all {self._settings.max_sessions} sessions are busy (max_sessions)")
            self._end(min(idle, key=idle.__getitem__))
        self._sessions[caller.user, name] = client_session
        return name

    def find(self, caller: Principal, name: str | None, settings: Mapping[str, str] | None = None) -> ClientSession:
        """The session of this name or, with no name, a new one for a single script."""
        if name is None:
            return ClientSession(self._database, caller.files, settings or {})
        if settings:
            raise HttpError(400, "a session takes `set` when it is opened; after that, use SET")
        if (client_session := self._sessions.get((caller.user, name))) is None:
            raise HttpError(
                404, "there is no such session: it was closed or idle too long, or the server has restarted"
            )
        client_session.used_s = time.monotonic()
        return client_session

    def close(self, caller: Principal, name: str) -> None:
        self.find(caller, name)
        self._end((caller.user, name))

    def expire(self) -> None:
        for key, used_s in self._idle().items():
            if time.monotonic() - used_s > self._settings.session_timeout_s:
                self._end(key)

    def _idle(self) -> dict[tuple[str | None, str], float]:
        return {
            key: client_session.used_s
            for key, client_session in self._sessions.copy().items()
            if not client_session.notices.is_heard
        }

    def _end(self, key: tuple[str | None, str]) -> None:
        if client_session := self._sessions.pop(key, None):
            client_session.session.close()
