"""The JSON form of a request's SQL, which carries parameters: `{"sql": "SELECT ?", "parameters": [1]}`."""

from dataclasses import replace
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from rsqldb.catalog.describing import type_text
from rsqldb.common.errors import SqlText
from rsqldb.session.script import Script
from rsqldb.sql.parser.type_names import parse_type
from rsqldb.sql.parser.values import literal_of
from rsqldb_server.errors import HttpError


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid")
    sql: str
    parameters: list[Any] = []
    literals: dict[str, str] | None = None
    """From our own client: see `Script.literals`."""


def with_parameters(script: Script) -> Script:
    """The script that is meant by one whose text is such a body. No SQL starts with a brace."""
    try:
        body = _Body.model_validate_json(script.text)
    except ValidationError as errors:
        error = errors.errors()[0]
        place = "".join(f"{part}: " for part in error["loc"])
        raise HttpError(400, f'a JSON body has "sql" and "parameters"; {place}{error["msg"]}') from None
    return replace(script, text=body.sql, parameters=tuple(map(_literal, body.parameters)), literals=body.literals)


def _literal(value: object) -> str:
    match value:
        case {"type": str(type_), "value": given}:
            return f"CAST({literal_of(given)} AS {type_text(parse_type(SqlText.of(type_, '<parameter>')))})"
        case {"sql": str(literal)}:  # From our own client.
            return literal
        case dict():
            raise HttpError(400, 'a parameter that is an object has a "type" and a "value"')
    return literal_of(value)
