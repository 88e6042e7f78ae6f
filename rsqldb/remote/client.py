"""Requests to a server, with its refusals and the network's faults as our own errors."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx

from rsqldb.errors import Place, SqlError
from rsqldb.redaction import hide_secrets
from rsqldb.remote.address import Address, short_name
from rsqldb.remote.wire import FOLDER_HEADER
from rsqldb_storage.errors import Error, UnavailableError

_TIMEOUT = httpx.Timeout(None, connect=10)
"""A script takes as long as its jobs do."""


class NotFoundError(Error):
    """The server has no such job, topic or session."""


class Client:
    def __init__(self, address: Address) -> None:
        self._name = hide_secrets(address.url) if address.socket is None else str(address.socket.parents[1])
        self._opened = ExitStack()
        if address.token and not (address.token.isascii() and address.token.isprintable()):
            raise Error("a token holds only printable ASCII characters")
        headers = {"Authorization": f"Bearer {address.token.strip()}"} if address.token else {}
        transport = None
        if address.socket:
            transport = httpx.HTTPTransport(uds=self._opened.enter_context(short_name(address.socket)), verify=False)
            headers[FOLDER_HEADER] = quote(os.fsencode(Path.cwd()))
        with self.reporting():
            self._http = httpx.Client(
                base_url=f"{address.url.rstrip('/')}/api/v1",
                headers=headers,
                timeout=_TIMEOUT,
                transport=transport,
                limits=httpx.Limits(max_connections=None),
                verify=address.url.lower().startswith("https"),  # Loading the certificates takes a while.
            )

    def request(self, method: str, path: str, *, stream: bool = False, **parts: Any) -> httpx.Response:
        with self.reporting():
            response = self._http.send(self._http.build_request(method, path, **parts), stream=stream)
            if response.is_success:
                return response
            response.read()
        try:
            fault = fault_from(response.json()["error"])
        except (ValueError, KeyError, TypeError):
            status = f"{response.status_code} {response.reason_phrase}"
            fault = Error(f"{self._name} answered {status}; is it an RSQLDB server of this version?")
        raise fault

    @contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except (httpx.InvalidURL, httpx.UnsupportedProtocol) as fault:
            raise Error(f"{self._name} is not a server's URL, such as http://127.0.0.1:8080: {fault}") from None
        except UnicodeEncodeError as fault:
            raise Error(f"text to be sent is not valid Unicode: {fault.reason}") from None
        except (httpx.ConnectError, httpx.ConnectTimeout) as fault:
            raise UnavailableError(f"cannot reach the server at {self._name}: {fault}") from None
        except httpx.TransportError as fault:
            raise UnavailableError(f"the connection to the server at {self._name} broke: {fault}") from None

    def close(self) -> None:
        with self._opened:
            self._http.close()


def fault_from(fault: Mapping[str, Any]) -> Error:
    if fault["kind"] == "sql" and fault.get("line"):
        lines_before = fault["line"] - 1
        script = "\n" * lines_before + fault["source"]
        return SqlError(fault["reason"], Place(fault["file"], script, lines_before + fault["column"] - 1))
    kinds: dict[str, type[Error]] = {"sql": SqlError, "not-found": NotFoundError, "unavailable": UnavailableError}
    return kinds.get(fault["kind"], Error)(fault["message"])


def segment(name: str) -> str:
    """A name as one part of a path."""
    return quote(name, safe="", errors="replace").replace(".", "%2E")


def pairs(values: Mapping[str, str] | None) -> list[str]:
    return [f"{name}={value}" for name, value in (values or {}).items()]
