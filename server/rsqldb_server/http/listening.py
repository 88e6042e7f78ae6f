"""Binds the server's sockets, and runs the threads that serve HTTP on them."""

import logging
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import uvicorn

from rsqldb_server.config import ServerSettings
from rsqldb_server.http.app import create_app
from rsqldb_server.http.connections import HttpConnection
from rsqldb_server.service import Service
from rsqldb_storage.errors import Error

_GRACE_S = 3
_KEEP_ALIVE_S = 75
"""Longer than clients and proxies keep a connection, so that none sends into one that is closing."""


def bind(settings: ServerSettings, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, port), family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise Error(f"cannot listen on {settings.host}, port {port}: {reason}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Its connections inherit this.
    return listener


def url_of(listener: socket.socket, settings: ServerSettings) -> str:
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    return f"{'https' if settings.tls_cert else 'http'}://{host}:{listener.getsockname()[1]}"


def check_tls(settings: ServerSettings) -> None:
    if settings.tls_cert:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.tls_cert, settings.tls_key, password="")
        except OSError as error:
            files = " and ".join(str(file) for file in (settings.tls_cert, settings.tls_key) if file)
            raise Error(f"{files}: not a PEM certificate with its unencrypted key ({error.strerror})") from None


@contextmanager
def answering(service: Service, listener: socket.socket, *, owner: bool = False) -> Iterator[None]:
    """Stop the service before leaving, or replies that never end will be cut off."""
    settings = service.settings
    config = uvicorn.Config(
        create_app(service, owner=owner),
        http=partial(HttpConnection, settings),  # type: ignore[arg-type]
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,  # Addresses can hold variables.
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_GRACE_S,
        ssl_certfile=None if owner else settings.tls_cert,
        ssl_keyfile=None if owner else settings.tls_key,
    )
    config.load()
    logging.getLogger("uvicorn.error").setLevel(logging.CRITICAL)  # Errors are logged where they are met.
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=[[listener]], name="rsqldb http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
