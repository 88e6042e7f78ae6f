"""Describes tables and views for DESCRIBE and SHOW CREATE."""

import re
from collections.abc import Mapping

from rsqldb.common.errors import SqlText
from rsqldb.common.redaction import hide_secrets
from rsqldb.common.types import BOOLEAN, STRING, SqlType
from rsqldb.sql.ir.relations import Table, TableColumn, View
from rsqldb_engine.formats import registry
from rsqldb_engine.formats.protocols import UNSTATED_PRECISION

COLUMNS = {
    "name": STRING,
    "type": STRING,
    "null": BOOLEAN,
    "key": STRING,
    "extras": STRING,
    "watermark": STRING,
    "comment": STRING,
}


def described(relation: Table | View, types: Mapping[str, SqlType]) -> list[tuple[object, ...]]:
    """Rows of `COLUMNS`."""
    if isinstance(relation, View):
        names = relation.column_names or types
        return [
            (name, str(type_), True, None, None, None, None) for name, type_ in zip(names, types.values(), strict=True)
        ]
    mark = relation.watermark
    return [
        (
            column.name,
            str(types[column.name]),
            not column.not_null,
            "PRIMARY" if column.name in relation.primary_key else None,
            _extras(column) or None,
            mark.expression.text if mark and mark.column == column.name else None,
            column.comment,
        )
        for column in relation.columns
    ]


def create_statement(relation: Table | View, query: SqlText | None = None) -> str:
    """`query` is that of a materialized view."""
    head = quoted_name(relation.name)
    comment = "" if relation.comment is None else f" COMMENT {quoted_text(relation.comment)}"
    if isinstance(relation, View):
        columns = f" ({', '.join(map(quoted_name, relation.column_names))})" if relation.column_names else ""
        return hide_secrets(f"CREATE VIEW {head}{columns}{comment} AS\n{relation.query.text}")
    if query:
        columns = ", ".join(quoted_name(column.name) for column in relation.columns)
        return hide_secrets(f"CREATE MATERIALIZED VIEW {head} ({columns}){comment} AS\n{query.text}")
    elements = [_declaration(column, registry.uses_precision(relation.options)) for column in relation.columns]
    if relation.watermark:
        elements.append(
            f"WATERMARK FOR {quoted_name(relation.watermark.column)} AS {relation.watermark.expression.text}"
        )
    if relation.primary_key:
        elements.append(f"PRIMARY KEY ({', '.join(map(quoted_name, relation.primary_key))}) NOT ENFORCED")
    given = dict(relation.options)
    if keys := given.pop("partition.keys", None):
        comment += f" PARTITIONED BY ({', '.join(quoted_name(key.strip()) for key in keys.split(','))})"
    options = [hide_secrets(f"{quoted_text(key)} = {quoted_text(value)}") for key, value in given.items()]
    return f"CREATE TABLE {head} {_block(elements)}{comment}{f' WITH {_block(options)}' if options else ''}"


def type_text(type_: SqlType) -> str:
    """A type as it can be declared."""
    if not type_.members:
        return str(type_)
    names = [f"{quoted_name(name)} " for name in type_.names] or [""] * len(type_.members)
    return f"{type_.kind}<{', '.join(name + type_text(each) for name, each in zip(names, type_.members, strict=True))}>"


def quoted_name(name: str) -> str:
    return (
        name
        if re.fullmatch(r"(?!like$|constraint$)[A-Za-z_]\w*", name, re.IGNORECASE)
        else f"`{name.replace('`', '``')}`"
    )


def quoted_text(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _block(lines: list[str]) -> str:
    return "(\n  " + ",\n  ".join(lines) + "\n)"


def _extras(column: TableColumn) -> str:
    if column.computed:
        return f"AS {column.computed.text}"
    return f"METADATA FROM '{column.metadata}'{' VIRTUAL' if column.virtual else ''}" if column.metadata else ""


def _declaration(column: TableColumn, with_precision: bool) -> str:
    type_ = type_text(column.type) if column.type else ""
    if with_precision and column.precision not in (None, UNSTATED_PRECISION):
        type_ = re.sub(r"\b(TIME|TIMESTAMP|TIMESTAMP_LTZ)(?=$|[,>])", rf"\1({column.precision})", type_)
    comment = "" if column.comment is None else f"COMMENT {quoted_text(column.comment)}"
    parts = (quoted_name(column.name), type_, "NOT NULL" * column.not_null, _extras(column), comment)
    return " ".join(part for part in parts if part)
