"""The request parameters and dependencies that several routes share."""

from typing import Annotated, Any
from urllib.parse import quote, unquote

from fastapi import Depends, Query, Request
from starlette.convertors import Convertor, register_url_convertor
from starlette.datastructures import UploadFile

from rsqldb_server.clients.middleware import Principal
from rsqldb_server.errors import HttpError
from rsqldb_server.service import Service

LARGEST_NUMBER = 2**62


class _Name(Convertor[str]):
    """One segment of a path, in which the middleware has left slashes encoded."""

    regex = "[^/]+"

    def convert(self, value: str) -> str:
        return unquote(value)

    def to_string(self, value: str) -> str:
        return quote(value, safe="")


register_url_convertor("name", _Name())


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _caller(request: Request) -> Principal:
    caller: Principal = request.scope["caller"]
    return caller


async def _payload(request: Request) -> bytes:
    """The body under any content type, or the one file of a form."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return bytes(request.scope["body"])
    async with request.form(max_files=1, max_fields=1) as form:
        parts = [part for _, part in form.multi_items()]
        if len(parts) != 1:
            raise HttpError(400, "a form must hold one file, and nothing else")
        return await parts[0].read() if isinstance(parts[0], UploadFile) else parts[0].encode(errors="replace")


async def _sql(payload: Annotated[bytes, Depends(_payload)]) -> str:
    try:
        return payload.decode()
    except UnicodeDecodeError as error:
        line = payload.count(b"\n", 0, error.start) + 1
        raise HttpError(400, f"line {line} of the script is not UTF-8; save it in that encoding") from None


def pairs(given: list[str] | None, parameter: str) -> dict[str, str]:
    if not all("=" in text for text in given or ()):
        raise HttpError(400, f"each `{parameter}` is a name, an equals sign and a value")
    return dict(text.split("=", 1) for text in given or ())


def body_of(*media_types: str, example: str) -> dict[str, Any]:
    """For OpenAPI, which cannot see a body that is read raw."""
    form = {"type": "object", "properties": {"file": {"type": "string", "format": "binary"}}, "required": ["file"]}
    content: dict[str, Any] = {kind: {"schema": {"type": "string", "format": "binary"}} for kind in media_types}
    content["text/plain"] = {"schema": {"type": "string"}, "example": example}
    return {"requestBody": {"required": True, "content": content | {"multipart/form-data": {"schema": form}}}}


def replies_as(*media_types: str) -> dict[int | str, dict[str, Any]]:
    return {200: {"content": {kind: {} for kind in media_types}}}


SQL_BODY = body_of(example="SELECT 1 AS one")

TheService = Annotated[Service, Depends(_service)]
TheCaller = Annotated[Principal, Depends(_caller)]
Payload = Annotated[bytes, Depends(_payload)]
Sql = Annotated[str, Depends(_sql)]
Settings = Annotated[list[str] | None, Query(alias="set", description="KEY=VALUE, as SET does.")]
Shard = Annotated[int | None, Query(ge=0, le=LARGEST_NUMBER)]
