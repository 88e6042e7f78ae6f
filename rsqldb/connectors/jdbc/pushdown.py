"""Which of a query's conditions an outside database can test. It may let more rows through, but never fewer."""

from collections.abc import Iterator, Sequence
from typing import cast

import polars as pl

from rsqldb.common import types
from rsqldb.common.types import SqlType, TypeKind
from rsqldb.connectors.databases import text_rows
from rsqldb.connectors.databases.client import Comparison, Operator
from rsqldb.connectors.databases.schema import RemoteColumn, RemoteTable
from rsqldb.connectors.spi import ScanSpec
from rsqldb.sql.functions import literals
from rsqldb.sql.ir.expressions import Call, Column, Expression, Literal
from rsqldb.sql.optimizer.point_lookup import is_value_of

_MIRRORED = {"=": "=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_ORDERED_KINDS = (TypeKind.DATE, TypeKind.TIMESTAMP, TypeKind.TIMESTAMP_LTZ)
_TEXT_TYPES = ("text", "character varying", "bpchar", "char", "varchar", "tinytext", "mediumtext", "longtext")
_UUID = r"^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"


def comparisons(scan: ScanSpec, remote: RemoteTable) -> Iterator[Comparison]:
    """For the conditions that compare a column with constants."""
    for condition in scan.conditions:
        match condition:
            case Call(operator, (Literal() as constant, value)) if operator in _MIRRORED:
                operator, constants = _MIRRORED[operator], cast(Sequence[Expression], [constant])
            case Call(operator, (value, *constants)) if operator in (*_MIRRORED, "in"):
                pass
            case _:
                continue
        column = value.arguments[0] if isinstance(value, Call) and value.function == "cast" else value
        given = [each for each in constants if isinstance(each, Literal) and each.type == value.type]
        if not (isinstance(column, Column) and is_value_of(value, column) and len(given) == len(constants)):
            continue
        (found,) = remote.columns_named([scan.columns[column.name].name])
        values = literals.to_series([each.value for each in given], value.type).to_frame()
        is_equality = operator in ("=", "in")
        if not can_compare(found, column.type, is_equality) or (found.type.is_integer and not value.type.is_integer):
            continue
        if pushed := comparison([found], "in" if is_equality else cast(Operator, operator), values):
            yield pushed


def can_compare(column: RemoteColumn, declared: SqlType, is_equality: bool) -> bool:
    """Whether we read the column's values unchanged, and the database compares them as we do."""
    source = column.type
    if source.is_integer:
        return declared.is_integer
    if source.kind == TypeKind.DECIMAL:
        return declared.kind == TypeKind.DECIMAL and declared.scale >= source.scale and "(" in column.native
    if source.kind in _ORDERED_KINDS:
        return declared == source
    # Text sorts by a collation, and is equal under each wherever its bytes are. MySQL's BOOLEAN is any number.
    is_boolean = source == types.BOOLEAN and column.base == "boolean"
    return is_equality and declared == source and (source == types.STRING or is_boolean)


def comparison(columns: Sequence[RemoteColumn], operator: Operator, values: pl.DataFrame) -> Comparison | None:
    """Less the rows of values that no row of the table can have. None if that leaves none."""
    texts, possible, as_text = [], [pl.all().is_not_null()], set()
    for place, (column, dtype) in enumerate(zip(columns, values.dtypes, strict=True)):
        texts.append(text_rows.encode(pl.nth(place), dtype, column.type, "UTC").alias(str(place)))
        if column.base == "uuid":
            possible.append(pl.nth(place).str.contains(_UUID))
        elif dtype == pl.String:
            is_other_charset = column.charset not in (None, "utf8mb4")
            if column.base not in _TEXT_TYPES or (
                is_other_charset and values[:, place].str.contains(r"[^\x00-\x7f]").any()
            ):
                as_text.add(column.name)
            if column.charset is None:  # PostgreSQL's text has no NUL.
                possible.append(~pl.nth(place).str.contains("\0", literal=True))
    kept = values.select(texts).filter(pl.all_horizontal(possible))
    return Comparison(tuple(columns), operator, kept, frozenset(as_text)) if kept.height else None
