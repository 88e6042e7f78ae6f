"""Turns errors into HTTP replies."""

import logging
from typing import Any

from starlette.responses import JSONResponse

from rsqldb.client.http.wire import UNTOUCHED_HEADER
from rsqldb.common.errors import SqlError
from rsqldb.common.redaction import hide_secrets
from rsqldb.session.locks import LockTimeoutError
from rsqldb_storage.errors import Error, UnavailableError, UnknownTopicError

log = logging.getLogger("rsqldb.server")

_KINDS = {401: "unauthorized", 403: "forbidden", 404: "not-found", 413: "too-large", 500: "internal"}
_KINDS |= dict.fromkeys((429, 503), "unavailable")
_JAVA_STATUSES = {
    200: ("SUCCESS", "Success"),
    400: ("CLIENT_EXCEPTION", "Bad request"),
    500: ("RSQLDB_SERVER_EXCEPTION", "Internal Server Error"),
}


class HttpError(Error):
    """An error with its HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class RetriableHttpError(HttpError):
    """A transient error that came before anything was done, so that any request may be sent again, here or
    elsewhere.
    """

    def __init__(self, message: str) -> None:
        super().__init__(503, message)


def status_of(fault: BaseException) -> int:
    if isinstance(fault, HttpError):
        return fault.status
    statuses = ((UnknownTopicError, 404), (LockTimeoutError, 409), (UnavailableError, 503), (Error, 400))
    return next((status for kind, status in statuses if isinstance(fault, kind)), 500)


def described(fault: BaseException) -> dict[str, Any]:
    """As `models.Fault`."""
    if not isinstance(fault, Error):
        log.error("a request met a bug", exc_info=fault)
        return {"kind": "internal", "message": "the server had an internal error; see its log"}
    if not isinstance(fault, SqlError):
        return {"kind": _KINDS.get(status_of(fault), "request"), "message": _valid(hide_secrets(str(fault)))}
    told: dict[str, Any] = {"kind": "sql", "message": _valid(str(fault)), "reason": _valid(fault.told_reason)}
    if place := fault.place:
        line, column = place.line_and_column()
        told |= {"file": place.file, "line": line, "column": column, "source": _valid(place.source_line())}
    return told


def java_reply(code: int, data: object) -> dict[str, Any]:
    status, message = _JAVA_STATUSES[code]
    return {"code": code, "status": status, "message": message, "data": data, "success": code == 200}


def error_reply(path: str, fault: BaseException) -> JSONResponse:
    status, told = status_of(fault), described(fault)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
    if isinstance(fault, RetriableHttpError):
        headers = {UNTOUCHED_HEADER: "1"}
    if not path.startswith("/rsqldb/"):
        return JSONResponse({"error": told}, status, headers)
    # The Java RSQLDB answers 200, and tells a failure in the body.
    body = java_reply(500 if status >= 500 else 400, told["message"])
    return JSONResponse(body, status if status in (401, 403, 405, 413) else 200, headers)


def _valid(text: str) -> str:
    return text.encode(errors="replace").decode()
