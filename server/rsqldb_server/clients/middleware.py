"""The middleware that checks every request: its user, its origin and its size."""

import ipaddress
import os
import re
from contextlib import AsyncExitStack
from dataclasses import dataclass
from urllib.parse import unquote, unquote_to_bytes

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rsqldb.client.http.wire import FOLDER_HEADER
from rsqldb.connectors.file_access import FileAccess
from rsqldb_server.auth import Right, Rights, Users
from rsqldb_server.clients.request_bodies import RequestBodies
from rsqldb_server.config import ServerSettings
from rsqldb_server.errors import HttpError, RetriableHttpError, error_reply

_NEEDS_TOKEN = re.compile(r"/(api/|rsqldb/|metrics)")
_READERS_MAY_SEND = re.compile(r"/api/v1/(scripts|validate|explain|query|streams|sessions|store)\b|/rsqldb/query")
"""These routes inspect the request before they refuse a read-only user."""
_HEALTH = re.compile(r"/health(/live|/ready)?")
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
        self._bodies = RequestBodies(settings)
        self._requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, holding_body = False, AsyncExitStack()

        async def send_marked(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started, message["headers"] = True, [*message.get("headers", ()), *_HEADERS]
                scope["body"] = b""  # A client that reads slowly must not keep others' bodies waiting.
                unread.clear()
                await holding_body.aclose()
            await send(message)

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        # A slash in a name stays encoded until the route has been chosen.
        scope["path"] = unquote(re.sub("(?i)%(2F|25)", r"%25\1", scope["raw_path"].decode(errors="replace")))
        headers = Headers(scope=scope)
        unread: list[Message] = []
        self._requests += 1
        try:
            if self._requests > (most := self._settings.max_connections) and not _HEALTH.fullmatch(scope["path"]):
                raise RetriableHttpError(f"{most:,} requests are being answered (max_connections); try again")
            scope["caller"] = self._caller(scope, headers)
            scope["body"] = await holding_body.enter_async_context(self._bodies.received(headers, receive))
            unread.append({"type": "http.request", "body": scope["body"]})
            await self._app(scope, receive_again, send_marked)
        except Exception as error:
            if started:
                raise
            await error_reply(scope["path"], error)(scope, receive, send_marked)
        finally:
            self._requests -= 1
            await holding_body.aclose()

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


def _without_port(host: str) -> str:
    return re.sub(r":\d+$", "", host.lower()).strip("[]")
