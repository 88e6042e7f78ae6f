"""Builds a table's definition from CREATE TABLE and ALTER TABLE."""

import re
from collections.abc import Iterable
from dataclasses import replace

from rsqldb.common import types
from rsqldb.common.errors import SourceLocation, SqlError, SqlText, near_miss
from rsqldb.common.names import match_name
from rsqldb.sql.ir import table_options
from rsqldb.sql.ir.connector_descriptor import DATABASE_METADATA, METADATA, connector_name, descriptor_of
from rsqldb.sql.ir.relations import FORMAT_METADATA, Table, TableColumn, Watermark
from rsqldb.sql.parser import statements as s
from rsqldb.sql.parser.type_names import parse_type
from rsqldb.sql.planner import QueryShape
from rsqldb_engine.core.batch import WEIGHT
from rsqldb_engine.formats import registry
from rsqldb_engine.formats.protocols import UNSTATED_PRECISION

MAX_COLUMNS = 2_000

_METADATA_NAMES = {"timestamp": "time", "op_ts": "time", "partition": "shard", "tags": "tag"}
_READ_ONLY_METADATA = ("shard", "offset", "topic", *DATABASE_METADATA)
_TIME_TYPE = re.compile(r"\b(?:TIME|TIMESTAMP\w*|DATETIME|INTERVAL)\b(?:\s*\(\s*([0-9])\s*\))?", re.IGNORECASE)
_LIKE_PARTS = ("ALL", "CONSTRAINTS", "GENERATED", "METADATA", "OPTIONS", "WATERMARKS")


def created(statement: s.CreateTable, like: Table | None, shape: QueryShape | None, *, is_view: bool = False) -> Table:
    name = statement.creation.name
    table = Table(name.text, ())
    if like and statement.like:
        table = replace(_inherited(like, statement.like.rules), name=name.text)
    if shape:
        table = _with_query_columns(table, shape)
    for element in sorted(statement.elements, key=lambda element: not isinstance(element, s.Column)):
        table = _put(table, element, modify=_overwrites(statement, element, table, shape))
    table = table_options.configured(replace(table, comment=statement.creation.comment), statement.options, name.start)
    if shape and shape.updating:
        table = _able_to_update(table, shape, name.start, is_view=is_view)
    if shape and table_options.topic_of(table):
        table = replace(table, time_columns=shape.time_columns)
    return _checked(table, name.start)


def materialized(statement: s.CreateMaterializedView, shape: QueryShape) -> Table:
    names = dict(zip(shape.columns, [column.text for column in statement.columns] or shape.columns, strict=True))
    key = tuple(names[name] for name in shape.key or ())
    times = tuple(replace(time, column=names[time.column], anchor=names[time.anchor]) for time in shape.time_columns)
    columns = {names[name]: type_ for name, type_ in shape.columns.items()}
    shape = replace(shape, columns=columns, key=key, time_columns=times)
    return replace(
        created(s.CreateTable(statement.creation, (), (), None, None), None, shape, is_view=True), view_key=key
    )


def altered(table: Table, change: s.Change, place: SourceLocation) -> Table:
    given: s.Pairs = ()
    match change:
        case s.RenameTable(name):
            options = {**table.options, **descriptor_of(table).options_on_rename(table)}
            table = replace(table, name=name.text, options=options)
        case s.RenameColumn(old, new):
            table = _renamed(table, _column(table, old).name, new)
        case s.PutElements(elements, modify):
            for element in elements:
                table = _put(table, element, modify)
        case s.DropElements():
            table = _dropped(table, change, place)
        case s.ChangeOptions(given, removed):
            for key in removed:
                if table_options.key_of(key.text) not in table.options:
                    advice = near_miss(key.text, table.options)
                    raise SqlError(f"{table.name} does not set '{key.text}'{advice}", key.start)
            gone = {table_options.key_of(key.text) for key in removed}
            table = replace(table, options={key: value for key, value in table.options.items() if key not in gone})
    return _checked(table_options.configured(table, given, place), place)


def check_column_names(names: Iterable[str], place: SourceLocation) -> None:
    if WEIGHT in names:
        raise SqlError(f"the column name {WEIGHT} belongs to the engine; choose another", place)


def _find(table: Table, name: str) -> TableColumn | None:
    columns = {column.name: column for column in table.columns}
    return columns.get(match_name(name, columns) or "")


def _column(table: Table, name: SqlText) -> TableColumn:
    if found := _find(table, name.text):
        return found
    advice = near_miss(name.text, [column.name for column in table.columns])
    raise SqlError(f"{table.name} has no column {name.text}{advice}", name.start)


def _put(table: Table, element: s.Element, modify: bool) -> Table:
    match element:
        case s.PrimaryKey(names):
            if table.primary_key and not modify:
                raise SqlError(f"{table.name} has a primary key already", names[0].start)
            return replace(table, primary_key=_key(table, names))
        case s.WatermarkFor(name, expression):
            if table.watermark and not modify:
                raise SqlError(f"{table.name} has a WATERMARK already", name.start)
            return replace(table, watermark=Watermark(_column(table, name).name, expression))
    table = _put_column(table, element, modify)
    return _put(table, s.PrimaryKey((element.name,)), modify) if element.primary_key else table


def _key(table: Table, names: Iterable[SqlText]) -> tuple[str, ...]:
    key: list[str] = []
    for name in names:
        column = _column(table, name)
        if column.name in key or column.computed or column.metadata:
            raise SqlError("a primary key is made of physical columns, each named once", name.start)
        key.append(column.name)
    return tuple(key)


def _put_column(table: Table, declared: s.Column, modify: bool) -> Table:
    columns, column = list(table.columns), _declared(declared)
    at = len(columns)
    if modify:
        at = columns.index(_column(table, declared.name))
        column = replace(column, name=columns.pop(at).name)
    elif any(other.name == column.name for other in columns):
        raise SqlError(f"{table.name} has a column {column.name} already", declared.name.start)
    elif at >= MAX_COLUMNS:
        raise SqlError(f"a table has at most {MAX_COLUMNS:,} columns", declared.name.start)
    if declared.after:
        at = columns.index(_column(replace(table, columns=tuple(columns)), declared.after)) + 1
    columns.insert(0 if declared.first else at, column)
    return replace(table, columns=tuple(columns))


def _declared(column: s.Column) -> TableColumn:
    if not column.name.text:
        raise SqlError("a column needs a name", column.name.start)
    metadata = None
    if column.metadata:
        metadata = _METADATA_NAMES.get(column.metadata.text.lower(), column.metadata.text.lower())
        if (key := metadata.removeprefix(FORMAT_METADATA)) in registry.METADATA_KEYS:
            metadata = FORMAT_METADATA + key
        elif metadata not in METADATA:
            advice = near_miss(key, [*METADATA, *registry.METADATA_KEYS]) or f"; there are {', '.join(METADATA)}"
            raise SqlError(f"there is no metadata '{column.metadata.text}'{advice}", column.metadata.start)
    type_ = parse_type(column.type) if column.type else None
    precision = _time_precision(column.type.text) if column.type else None
    declared = TableColumn(column.name.text, type_, column.computed, metadata, False, column.not_null, column.comment)
    virtual = column.virtual or metadata in _READ_ONLY_METADATA or declared.format_metadata is not None
    return replace(declared, virtual=virtual, precision=precision)


def _time_precision(type_text: str) -> int | None:
    """The greatest, where a nested type has several times."""
    return max((int(digits or UNSTATED_PRECISION) for digits in _TIME_TYPE.findall(type_text)), default=None)


def _renamed(table: Table, old: str, new: SqlText) -> Table:
    if (taken := _find(table, new.text)) and taken.name == new.text != old:
        raise SqlError(f"{table.name} has a column {taken.name} already", new.start)
    columns = tuple(replace(column, name=new.text) if column.name == old else column for column in table.columns)
    key = tuple(new.text if name == old else name for name in table.primary_key)
    return replace(table, columns=columns, primary_key=key)


def _dropped(table: Table, drop: s.DropElements, place: SourceLocation) -> Table:
    if (drop.primary_key and not table.primary_key) or (drop.watermark and not table.watermark):
        raise SqlError(f"{table.name} has no {'WATERMARK' if drop.watermark else 'primary key'}", place)
    gone = [_column(table, name) for name in drop.columns]
    return replace(
        table,
        columns=tuple(column for column in table.columns if column not in gone),
        primary_key=() if drop.primary_key else table.primary_key,
        watermark=None if drop.watermark else table.watermark,
    )


def _inherited(like: Table, rules: s.Pairs) -> Table:
    kept = set(_LIKE_PARTS)
    for rule, part in rules:
        if part.text.upper() not in _LIKE_PARTS:
            raise SqlError(f"LIKE knows {', '.join(_LIKE_PARTS)}, but not {part.text}", part.start)
        parts = set(_LIKE_PARTS) if part.text.upper() == "ALL" else {part.text.upper()}
        kept = kept - parts if rule.text == "EXCLUDING" else kept | parts
    return Table(
        like.name,
        tuple(
            c
            for c in like.columns
            if (not c.computed or "GENERATED" in kept) and (not c.metadata or "METADATA" in kept)
        ),
        like.primary_key if "CONSTRAINTS" in kept else (),
        like.watermark if "WATERMARKS" in kept else None,
        like.options if "OPTIONS" in kept and not table_options.is_system(like) else {},
    )


def _overwrites(statement: s.CreateTable, element: s.Element, table: Table, shape: QueryShape | None) -> bool:
    """Whether a declared element takes the place of one that LIKE or the query has brought."""
    rules = statement.like.rules if statement.like else ()
    allowed = {part.text.upper() for rule, part in rules if rule.text == "OVERWRITING"}
    if not isinstance(element, s.Column):
        return bool(allowed & {"ALL", "WATERMARKS" if isinstance(element, s.WatermarkFor) else "CONSTRAINTS"})
    if not (old := _find(table, element.name.text)):
        return False
    part = "GENERATED" if old.computed else "METADATA" if old.metadata else None
    return bool(shape and old.name in shape.columns) or bool(part and allowed & {"ALL", part})


def _with_query_columns(table: Table, shape: QueryShape) -> Table:
    # Where precision chooses a format's unit, the format's default stands.
    keeps_precision = not registry.uses_precision(table.options)
    columns = (
        TableColumn(
            name,
            types.STRING if type_ == types.NULL else type_,
            precision=type_.most_second_digits if keeps_precision else None,
        )
        for name, type_ in shape.columns.items()
    )
    return replace(table, columns=(*table.columns, *columns))


def _able_to_update(table: Table, shape: QueryShape, place: SourceLocation, *, is_view: bool) -> Table:
    """A topic made from an updating query must read back as that query's result."""
    support = table_options.update_support(table)
    if table.primary_key or support in ("any", "none"):
        return table
    if shape.key or support == "primary-key":
        return replace(table, primary_key=shape.key or ())
    if shape.revises_windows and table_options.topic_of(table) and not is_view:
        return table  # Its messages get the key of their window.
    if "format" in table.options:
        reason = "this query's rows change and have no key; declare a PRIMARY KEY, or use 'format' = 'debezium-json'"
        raise SqlError(reason, place)
    return table_options.with_options(table, {"format": "debezium-json"}, place)


def _checked(table: Table, place: SourceLocation) -> Table:
    if not table.columns:
        raise SqlError(f"{table.name} needs at least one column", place)
    check_column_names([column.name for column in table.columns], place)
    needed = dict.fromkeys(table.primary_key, "primary key")
    needed |= {table.watermark.column: "WATERMARK"} if table.watermark else {}
    for name, user in needed.items():
        if not any(column.name == name for column in table.columns):
            raise SqlError(f"the {user} of {table.name} needs the column {name}", place)
    connector = connector_name(table)
    offered = descriptor_of(table).metadata
    for column in table.columns:
        if not table_options.is_readable(table):
            break
        if key := column.format_metadata:
            if key not in (keys := registry.metadata_keys(table.options)):
                advice = f"; it has {', '.join(keys)}" if keys else ""
                name = registry.format_name(table.options)
                raise SqlError(f"{column.name}: the format '{name}' has no metadata '{key}'{advice}", place)
        elif column.metadata and column.metadata not in offered:
            raise SqlError(f"{column.name}: the connector '{connector}' has no metadata '{column.metadata}'", place)
    return table
