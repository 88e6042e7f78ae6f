"""Infers the types of a statement's parameters from where they stand, and writes their values as literals."""

from collections.abc import Mapping, Sequence
from typing import Any

from rsqldb.catalog.describing import type_text
from rsqldb.catalog.postgres.types import BY_NAME, BY_OID, PgType, pg_type_of
from rsqldb.common.types import SqlType
from rsqldb.sql.parser.values import literal_of
from rsqldb_server.protocols.postgres.dialect.casts import read_type
from rsqldb_server.protocols.postgres.dialect.rendering import joined, sql, string, template
from rsqldb_server.protocols.postgres.dialect.tokens import Token, Tokens, at, keys, split, walk
from rsqldb_server.protocols.postgres.dialect.translation import ARITHMETIC, COMPARISONS

Columns = Mapping[str, SqlType]

COUNTS = ("limit", "offset", "first", "next")
"""The words after which a number of rows stands."""

_OPERATORS = (*COMPARISONS, *ARITHMETIC, "between", "in")
_RESULTS = {"count": "int8", "avg": "float8", "now": "timestamptz", "current_timestamp": "timestamptz"}
_RESULTS |= {"current_date": "date", "extract": "int8", "length": "int4", "char_length": "int4"}


def count_parameters(tokens: Tokens) -> int:
    return max((int(token.text[1:]) for token in walk(tokens) if token.kind == "parameter"), default=0)


def infer_types(tokens: Tokens, relations: Mapping[str, Columns]) -> dict[int, PgType]:
    """By each parameter's number, from 0. `relations` has the columns of tables and views, by their folded names.

    A parameter takes the type of its cast, of the column that it is inserted into, or of what it is compared with.
    """
    names = (token.text.casefold() for token in walk(tokens) if token.is_name)
    named = [relations[name] for name in dict.fromkeys(names) if name in relations]
    columns = {name.casefold(): type_ for each in reversed(named) for name, type_ in each.items()}
    found: dict[int, PgType] = {}
    _infer(tokens, columns, None, found)
    if keys(tokens, 0, 2) == "insert into" and named:
        found = _inserted(tokens, named[0]) | found
    return found


def literal(value: Any, pg: PgType, *, is_count: bool = False) -> list[Token]:
    """With its type, where the value alone would not tell it."""
    if is_count:
        return sql(literal_of(0 if value is None else value))
    if isinstance(value, str) and type(value) is str:
        return string(value)
    if isinstance(value, list):
        return template("ARRAY[$1]", joined([literal(item, pg.element or pg) for item in value]))
    text = literal_of(value)
    if value is None or pg.name in ("int8", "float4", "timestamptz"):
        return sql(f"CAST({text} AS {type_text(pg.type)})")
    return sql(f"({text})" if text.startswith("-") else text)


def counting_parameters(tokens: Tokens) -> set[int]:
    """The numbers, from 0, of those that stand after LIMIT or OFFSET."""
    found = {
        int(t.text[1:]) - 1 for i, t in enumerate(tokens) if t.kind == "parameter" and at(tokens, i - 1).key in COUNTS
    }
    return found.union(*(counting_parameters(token.items) for token in tokens if token.items))


def _inserted(tokens: Tokens, table: Columns) -> dict[int, PgType]:
    values = next((index for index, token in enumerate(tokens) if token.key == "values"), None)
    if values is None:
        return {}
    targets: Sequence[SqlType | None] = list(table.values())
    if (listed := tokens[values - 1]).key == "(":
        folded = {name.casefold(): type_ for name, type_ in table.items()}
        targets = [folded.get(at(item, 0).text.casefold()) for item in split(listed.items, ",")]
    return {
        int(cell[0].text[1:]) - 1: pg_type_of(type_)
        for row in tokens[values + 1 :]
        for cell, type_ in zip(split(row.items, ","), targets, strict=False)
        if type_ and [token.kind for token in cell] == ["parameter"]
    }


def _infer(tokens: Tokens, columns: Columns, expected: PgType | None, found: dict[int, PgType]) -> None:
    for index, token in enumerate(tokens):
        before = at(tokens, index - 1).key
        if token.kind == "parameter":
            if pg := _from_context(tokens, index, columns) or expected:
                found.setdefault(int(token.text[1:]) - 1, pg)
        elif before in ("any", "some", "all") and token.items:
            element = _compared(tokens, index - 1, columns)
            _infer(token.items, columns, element and BY_OID.get(element.array_oid), found)
        elif token.items:
            is_alike = before in (*_OPERATORS, "coalesce", "least", "greatest")
            within = _type_of(tokens, index, columns) if before.isalpha() and before != "in" else None
            _infer(token.items, columns, (within or _compared(tokens, index, columns)) if is_alike else None, found)


def _from_context(tokens: Tokens, index: int, columns: Columns) -> PgType | None:
    following = at(tokens, index + 1).key
    if following == "::" or (following == "as" and not index):
        return read_type(tokens, index + 2).pg
    if at(tokens, index - 1).key in COUNTS:
        return BY_NAME["int8"]
    if (pg := _compared(tokens, index, columns)) or following not in _OPERATORS:
        return pg
    end = index + 2
    while at(tokens, end + 1).key in (".", "("):
        end += 2 if tokens[end + 1].key == "." else 1
    return _type_of(tokens, end, columns)


def _compared(tokens: Tokens, index: int, columns: Columns) -> PgType | None:
    """The type of the operand before the operator that stands before this index."""
    if at(tokens, index - 1).key == "and" and at(tokens, index - 3).key == "between":
        index -= 2
    operator = at(tokens, index - 1).key
    if operator not in _OPERATORS or operator == "||":
        return None
    pg = _type_of(tokens, index - 2 - (at(tokens, index - 2).key == "not"), columns)
    return BY_NAME["interval"] if pg and pg.category == "D" and operator in ARITHMETIC else pg


def _type_of(tokens: Tokens, end: int, columns: Columns) -> PgType | None:
    """Of the operand whose last token is at `end`. A call has the type of its first column, unless it is known."""
    token = at(tokens, end)
    if token.kind == "number":
        return BY_NAME["int8" if token.text.isdigit() else "numeric"]
    if known := _RESULTS.get(at(tokens, end - 1).key if token.key == "(" else token.key):
        return BY_NAME[known]
    if at(tokens, end - 1).key == "::":
        return read_type(tokens, end).pg
    names = (each.text.casefold() for each in walk([token]) if each.is_name)
    return next((pg_type_of(columns[name]) for name in names if name in columns), None)
