"""The routes that the console needs beyond the rest of the API: its user's rights, and uploading a file."""

import tempfile
from pathlib import Path
from typing import Annotated

import polars as pl
from fastapi import APIRouter, Query

from rsqldb.catalog import frames
from rsqldb.catalog.describing import quoted_name, type_text
from rsqldb.common.errors import SqlText
from rsqldb.common.types import SqlType
from rsqldb.connectors.file_access import FileAccess
from rsqldb.results.stream import ResultStream, frame_of, gather_frames
from rsqldb.session import executor
from rsqldb.session.script import Script
from rsqldb.sql.parser.script import parse_statements
from rsqldb_server.clients.sessions import ClientSession
from rsqldb_server.errors import HttpError
from rsqldb_server.http import models
from rsqldb_server.http.routes.inputs import Payload, TheCaller, TheService, body_of
from rsqldb_server.service import Service

router = APIRouter(tags=["sql"])

_UPLOADED = "uploaded rows"


@router.get("/user")
def describe_user(caller: TheCaller) -> models.User:
    """Whom the server takes the caller for."""
    return models.User(name=caller.user, may_write=caller.may_write)


@router.post("/tables/{table:name}", status_code=201, openapi_extra=body_of("text/csv", example="k,n\na,1\n"))
def upload_table(
    service: TheService,
    table: str,
    payload: Payload,
    ending: Annotated[str, Query(description="That of the file's name.", pattern=r"^[a-zA-Z]{1,8}(\.[a-z]{1,4})?$")],
) -> models.Uploaded:
    """Create a table with the inferred columns and the rows of a file, which is the body."""
    if table.casefold() in service.database.catalog.records or service.database.store.has_topic(table):
        raise HttpError(409, f"there is a table or topic {table} already; give the new one another name")
    columns, rows, warnings = _read(service, f"upload.{ending}", payload)
    session = ClientSession(service.database, None, {}).session
    frames.register(session.temporary, _UPLOADED, rows)
    listed = ", ".join(f"{quoted_name(name)} {type_text(type_)}" for name, type_ in columns.items())
    name = quoted_name(table)
    sql = f"CREATE TABLE {name} ({listed}); INSERT INTO {name} SELECT * FROM {quoted_name(_UPLOADED)}"
    # Names that look like variables must stay as they are.
    script = Script("", "<upload>", repeatable=False).with_statements(parse_statements(SqlText.of(sql, "<upload>")))
    service.scripts.run(service.scripts.accept(session, script, executor.discard))
    return models.Uploaded(table=table, rows=rows.height, warnings=warnings)


def _read(service: Service, file: str, content: bytes) -> tuple[dict[str, SqlType], pl.DataFrame, list[str]]:
    columns: dict[str, SqlType] = {}
    parts: list[pl.DataFrame] = []
    warnings: list[str] = []

    def gather(result: ResultStream) -> None:
        columns.update(result.shape.columns)
        parts.extend(gather_frames(result.result(), "the file's rows"))

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, file).write_bytes(content)
        client = ClientSession(service.database, FileAccess(str(Path(folder).resolve()), confined=True), {})
        with client.notices.heard_by(lambda _, text: warnings.append(text)):
            executor.execute(client.session, Script(f"SELECT * FROM '{file}'", "<upload>", follow="none"), gather)
    return columns, pl.concat(parts) if parts else frame_of(columns, []), warnings
