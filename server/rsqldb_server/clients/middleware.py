"""The middleware that checks every request: its user, its origin and its size."""

import asyncio
import ipaddress
import os
import re
from dataclasses import dataclass
from urllib.parse import unquote, unquote_to_bytes

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rsqldb.client.http.wire import FOLDER_HEADER
from rsqldb.connectors.file_access import FileAccess
from rsqldb_server.auth import Right, Rights, Users
from rsqldb_server.config import ServerSettings
from rsqldb_server.errors import HttpError, error_reply

_NEEDS_TOKEN = re.compile(r"/(api/|rsqldb/|metrics)")
_READERS_MAY_SEND = re.compile(r"/api/v1/(scripts|validate|explain|query|streams|sessions|store)\b|/rsqldb/query")
"""These routes inspect the request before they refuse a read-only user."""
_ONE_TOPIC = re.compile(r"/api/v1/topics/([^/]+)/(messages|search)")
_POLICY = "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
    (b"cache-control", b"no-cache"),
]


@dataclass(frozen=True)
class Principal:
    """The authenticated caller of a request."""

    user: str | None
    may_write: bool
    files: FileAccess
    rights: Rights | None = None
    """None where there is nothing to check topic by topic."""

    def require_write(self) -> None:
        if not self.may_write:
            raise HttpError(403, "this token may only read")

    def require(self, right: Right, topic: str) -> None:
        if self.rights and not self.rights.may(right, topic):
            raise HttpError(403, f"this token may not {str(right.name).lower()} the topic {topic}")


class AuthMiddleware:
    """Authenticates a request, and puts the `caller` and the whole `body` into its scope.

    With `owner`, every caller is trusted, as the socket's permissions have kept others out.
    """

    def __init__(self, app: ASGIApp, settings: ServerSettings, *, owner: bool) -> None:
        self._app = app
        self._settings = settings
        self._owner = owner
        self._users = Users(settings.users)
        self._files = FileAccess(str(settings.files.resolve()) if settings.files else None, confined=True)
        self._allowed_hosts = {host.lower() for host in settings.allowed_hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def send_marked(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started, message["headers"] = True, [*message.get("headers", ()), *_HEADERS]
            await send(message)

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        # A slash in a name stays encoded until the route has been chosen.
        scope["path"] = unquote(re.sub("(?i)%(2F|25)", r"%25\1", scope["raw_path"].decode(errors="replace")))
        headers = Headers(scope=scope)
        try:
            scope["caller"] = self._caller(scope, headers)
            scope["body"] = await self._body(headers, receive)
            unread: list[Message] = [{"type": "http.request", "body": scope["body"]}]
            await self._app(scope, receive_again, send_marked)
        except Exception as error:
            if started:
                raise
            await error_reply(scope["path"], error)(scope, receive, send_marked)

    def _caller(self, scope: Scope, headers: Headers) -> Principal:
        if self._owner:
            folder = os.fsdecode(unquote_to_bytes(headers.get(FOLDER_HEADER, "")))
            return Principal(None, True, FileAccess(folder or None))
        self._check_host(headers.get("host", ""))
        if not _NEEDS_TOKEN.match(scope["path"]):
            return Principal(None, False, self._files)
        self._check_page(headers)
        rights = self._users.anonymous or self._authenticate(headers)
        caller = Principal(rights.name, rights.is_admin, self._files, None if rights.is_admin else rights)
        if route := _ONE_TOPIC.fullmatch(scope["path"]):
            topic = rights.stored(unquote(route[1]))
            caller.require(Right.READ if scope["method"] in ("GET", "HEAD") else Right.WRITE, topic)
            scope["path"] = f"/api/v1/topics/{topic.replace('%', '%25').replace('/', '%2F')}/{route[2]}"
        elif not rights.reads_all:
            raise HttpError(
                403, "this token is limited to some topics: over HTTP it can only produce, read and search them"
            )
        elif scope["method"] not in ("GET", "HEAD") and not _READERS_MAY_SEND.match(scope["path"]):
            caller.require_write()
        return caller

    def _check_host(self, host: str) -> None:
        """Guards against DNS rebinding: a foreign name can be made to resolve to this server, but its pages have no
        token.
        """
        name = _without_port(host)
        if self._settings.users or name in ("localhost", self._settings.host.lower(), *self._allowed_hosts):
            return
        try:
            ipaddress.ip_address(name)
        except ValueError:
            raise HttpError(403, f"this server is not known as {name!r}; add that to allowed_hosts") from None

    def _check_page(self, headers: Headers) -> None:
        if origin := headers.get("origin"):
            host = origin.partition("://")[2].lower()
            foreign = host != headers.get("host", "").lower() and _without_port(host) not in self._allowed_hosts
        else:
            foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if foreign:
            raise HttpError(403, "a page of another site may not use this server")

    def _authenticate(self, headers: Headers) -> Rights:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise HttpError(401, "this server needs a token: set RSQLDB_TOKEN, or send 'Authorization: Bearer' with it")
        if rights := self._users.with_token(token.strip().encode()):
            return rights
        raise HttpError(401, "this server does not know that token")

    async def _body(self, headers: Headers, receive: Receive) -> bytes:
        limit_bytes, size_bytes, more = self._settings.max_body_bytes, 0, True
        chunks: list[bytes] = []
        while max(size_bytes, int(headers.get("content-length", 0))) <= limit_bytes:
            if not more:
                return b"".join(chunks)
            try:
                async with asyncio.timeout(self._settings.stall_timeout_s):
                    message = await receive()
            except TimeoutError:
                raise HttpError(408, "the rest of the body did not come") from None
            if message["type"] == "http.disconnect":
                raise HttpError(400, "the body broke off")
            chunks.append(message["body"])
            size_bytes, more = size_bytes + len(message["body"]), message.get("more_body", False)
        raise HttpError(413, f"a body may have at most {limit_bytes:,} bytes (max_body_bytes); send it in parts")


def _without_port(host: str) -> str:
    return re.sub(r":\d+$", "", host.lower()).strip("[]")
