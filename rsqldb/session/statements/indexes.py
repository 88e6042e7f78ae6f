"""CREATE INDEX and DROP INDEX. The catalog keeps an index's definition; its contents live in the row cache."""

from dataclasses import replace

from rsqldb.catalog.catalog import CatalogEntry, Index
from rsqldb.common.errors import SqlError, near_miss
from rsqldb.common.names import match_name
from rsqldb.session.prepared_script import PreparedScript
from rsqldb.session.reads.cached_scans import is_cacheable
from rsqldb.session.statements import ddl
from rsqldb.sql.parser import statements as s


def create(prepared: PreparedScript, statement: s.CreateIndex) -> None:
    table, key = prepared.catalog.table(statement.table), statement.table.text.casefold()
    if key in prepared.catalog.temporary or key not in prepared.catalog.lasting or not is_cacheable(table):
        raise SqlError(
            f"an index on {table.name} is not supported: it needs a materialized view whose rows have a key or only "
            "append, or a table with a primary key over a topic of JSON",
            statement.table.start,
        )
    stored = {column.name: column.type for column in table.columns if column.type and not column.type.members}
    columns = []
    for name in statement.columns:
        if (column := match_name(name.text, stored)) is None:
            raise SqlError(f"{table.name} has no column {name.text} to index{near_miss(name.text, stored)}", name.start)
        columns.append(column)
    if statement.name:
        ddl.check_name(statement.name)
    index = Index(statement.name.text if statement.name else f"{table.name}_{'_'.join(columns)}_idx", tuple(columns))
    prepared.lock("index", index.name)
    prepared.rely_on([table.name])
    if not (found := _find(prepared, index.name)):
        entry = prepared.catalog.lasting[key]
        prepared.define({key: replace(entry, indexes=(*entry.indexes, index))})
    elif (found[0], found[2].columns) != (key, index.columns) and not statement.if_absent:
        raise SqlError(f"there is another index {index.name} already", (statement.name or statement.table).start)


def drop(prepared: PreparedScript, statement: s.DropIndex) -> None:
    prepared.lock("index", statement.name.text)
    if found := _find(prepared, statement.name.text):
        key, entry, index = found
        prepared.define({key: replace(entry, indexes=tuple(each for each in entry.indexes if each != index))})
    elif not statement.if_present:
        raise SqlError(f"there is no index {statement.name.text}", statement.name.start)


def _find(prepared: PreparedScript, name: str) -> tuple[str, CatalogEntry, Index] | None:
    every = ((key, entry, index) for key, entry in prepared.catalog.lasting.items() for index in entry.indexes)
    return next((found for found in every if found[2].name.casefold() == name.casefold()), None)
