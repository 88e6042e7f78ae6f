"""Builds the FastAPI application from the routes."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.routing import Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from rsqldb_server.clients.middleware import AuthMiddleware
from rsqldb_server.errors import HttpError, error_reply
from rsqldb_server.http import models
from rsqldb_server.http.routes import (
    backup,
    console,
    health,
    java,
    jobs,
    messages,
    replication,
    sql,
    store,
    subscriptions,
    topics,
)
from rsqldb_server.replication.forwarding import Forward, Forwarder
from rsqldb_server.replication.routing import steer
from rsqldb_server.service import Service
from rsqldb_storage.errors import Error, UnknownTopicError

_CONSOLE = Path(__file__).with_name("console") / "static"
_REFUSALS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": models.Refusal, "description": "Refused, with the reason."},
    "503": {"model": models.Refusal, "description": "A transient error."},
}


def create_app(service: Service, *, owner: bool = False) -> ASGIApp:
    """With `owner`, every caller is trusted."""
    app = FastAPI(
        title="RSQLDB",
        version=version("rsqldb"),
        openapi_url="/api/v1/openapi.json",
        docs_url=None,  # Both pages load scripts from other sites.
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.service = service
    steered = [Depends(steer)]
    for routes in (messages, sql, subscriptions, jobs, topics, store, backup, console):
        app.include_router(routes.router, prefix="/api/v1", responses=_REFUSALS, dependencies=steered)
    app.include_router(replication.router, prefix="/api/v1", responses=_REFUSALS)
    app.include_router(java.router, prefix="/rsqldb", responses={"4XX": {"model": java.Reply}}, dependencies=steered)
    app.include_router(health.router, responses=_REFUSALS)
    _add_console(app)
    for kind in (Error, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _refuse)
    app.exception_handler(Forward)(Forwarder(service, owner=owner).forward)
    return AuthMiddleware(app, service.settings, owner=owner)


def _add_console(app: FastAPI) -> None:
    """Adds the console file by file, so that an unknown path or method of the API still gets its own error."""
    files = StaticFiles(directory=_CONSOLE, html=True, check_dir=False)
    names = (file.relative_to(_CONSOLE).as_posix() for file in _CONSOLE.rglob("*") if file.is_file())
    app.router.routes.extend(Route(f"/{name}", files, methods=["GET"]) for name in ("", *names))


async def _refuse(request: Request, fault: Exception) -> Response:
    headers = {}
    if isinstance(fault, RequestValidationError):
        first = fault.errors()[0]
        fault = HttpError(400, f"{' '.join(map(str, first['loc']))}: {first['msg']}")
    elif isinstance(fault, HTTPException):
        headers = dict(fault.headers or {})
        fault = HttpError(fault.status_code, f"{request.method} {request.scope['path']}: {fault.detail}")
    elif isinstance(fault, UnknownTopicError) and (rights := request.scope["caller"].rights):
        fault = UnknownTopicError(rights.told(fault))
    reply = error_reply(request.scope["path"], fault)
    reply.headers.update(headers)
    return reply
