"""Tables whose columns are inferred: `FROM 'orders.csv'`, and `CREATE TABLE` with no columns."""

from dataclasses import replace
from typing import TYPE_CHECKING

from rsqldb.catalog.describing import type_text
from rsqldb.common.errors import SourceLocation, SqlError, SqlText
from rsqldb.connectors.spi import connector_of
from rsqldb.sql.ir import table_options
from rsqldb.sql.ir.connector_descriptor import descriptor_of
from rsqldb.sql.ir.relations import Table, TableColumn
from rsqldb.sql.parser import statements as s
from rsqldb_engine.formats.protocols import FormatError
from rsqldb_storage.errors import SettingError

if TYPE_CHECKING:
    from rsqldb.session.prepared_script import PreparedScript

_INFERRED_OPTIONS = {
    "format",
    "csv.header",
    "csv.field-delimiter",
    "csv.decimal-separator",
    "csv.null-literal",
    "date.order",
}


def with_inferred_columns(prepared: "PreparedScript", table: Table, place: SourceLocation) -> Table:
    """A table that has options and no columns, with the columns that its input shows now."""
    context = prepared.database.connector_factory(prepared.settings, prepared.session.files).context
    try:
        connector_of(table).check_access(table, context)
    except (SqlError, FormatError, SettingError) as error:
        raise SqlError(str(error), place) from None
    try:
        inferred = prepared.database.infer_columns(table, context)
    except (SqlError, FormatError) as error:
        if declared := _declared_for_path(prepared, table):
            return declared
        cause = str(error).removesuffix(".")
        raise SqlError(f"the columns of {table.name} cannot be inferred: {cause}", place) from None
    for remark in inferred.remarks:
        prepared.note(f"{table.name}: {remark}")
    for warning in inferred.warnings:
        prepared.warn(f"{table.name}: {warning}")
    columns = tuple(TableColumn(name, type_) for name, type_ in inferred.columns.items())
    return table_options.with_options(
        replace(table, columns=columns, primary_key=inferred.primary_key), inferred.options, place
    )


def with_columns(prepared: "PreparedScript", statement: s.CreateTable) -> s.CreateTable:
    """A statement that lists no columns, with those that are inferred and the options that they need."""
    creation, place = statement.creation, statement.creation.name.start
    if statement.like or statement.select or any(isinstance(each, s.Column) for each in statement.elements):
        return statement
    bare = table_options.configured(Table(creation.name.text, ()), statement.options, place)
    table = _created_before(prepared, creation, bare) or with_inferred_columns(prepared, bare, place)
    columns = [
        s.Column(SqlText(column.name, place), SqlText(type_text(column.type), place))
        for column in table.columns
        if column.type and not column.metadata
    ]
    has_key = any(isinstance(each, s.PrimaryKey) for each in statement.elements)
    names = tuple(SqlText(name, place) for name in table.primary_key)
    key = [s.PrimaryKey(names)] if names and not has_key and not descriptor_of(table).has_format else []
    given = {table_options.key_of(key.text) for key, _ in statement.options}
    added = [(SqlText(key, place), SqlText(value, place)) for key, value in table.options.items() if key not in given]
    return replace(statement, elements=(*columns, *key, *statement.elements), options=(*statement.options, *added))


def _created_before(prepared: "PreparedScript", creation: s.Creation, bare: Table) -> Table | None:
    """A script that runs again keeps the columns that it got the first time, unless it says OR REPLACE."""
    entry = (prepared.catalog.temporary if creation.temporary else prepared.catalog.lasting).get(bare.name.casefold())
    if entry is None or creation.replace or not isinstance(old := entry.created_as or entry.relation, Table):
        return None
    is_same = (
        bare.options.items() <= old.options.items() and old.options.keys() - bare.options.keys() <= _INFERRED_OPTIONS
    )
    return old if is_same or creation.if_absent else None


def _declared_for_path(prepared: "PreparedScript", table: Table) -> Table | None:
    """A script is checked whole before it runs, so a file that it will write has only its table to go by."""
    for entry in prepared.catalog.entries().values():
        other = entry.relation
        if isinstance(other, Table) and "path" in table.options and other.options.get("path") == table.options["path"]:
            columns = tuple(TableColumn(c.name, c.type) for c in other.columns if c.type and not c.metadata)
            return replace(
                table, columns=columns, options={**other.options, **table.options}, changelog=other.changelog
            )
    return None
