"""SHOW and DESCRIBE."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from rsqldb.catalog import describing, system
from rsqldb.catalog.catalog import Relation, kind_of
from rsqldb.common.settings import SETTINGS
from rsqldb.common.types import STRING, SqlType
from rsqldb.results.stream import ResultStream
from rsqldb.session.prepared_script import PreparedScript
from rsqldb.session.statements import functions
from rsqldb.sql import planner
from rsqldb.sql.ir.connector_descriptor import connector_name, descriptor_of
from rsqldb.sql.ir.relations import View
from rsqldb.sql.parser import statements as s

Rows = Sequence[Sequence[object]]


def show(prepared: PreparedScript, statement: s.Show) -> None:
    def deliver(columns: Mapping[str, SqlType], rows: Rows) -> None:
        chosen = [row[: len(columns)] for row in rows if _matches(str(row[0]), statement.pattern)]
        prepared.deliver(ResultStream.of(columns, chosen))

    if statement.listing.upper() == "TOPICS":  # Without the database's own, which sys.topics has.
        prepared.wait_after(
            lambda: deliver(system.columns_of(system.TOPICS), system.topic_rows(prepared.database.store))
        )
    elif table := system.TABLES.get(f"sys.{statement.listing.lower()}"):
        columns = {name: type_ for name, type_ in system.columns_of(table).items() if name != "sql"}
        prepared.wait_after(lambda: deliver(columns, prepared.database.system_rows(table)))
    else:
        names, rows = _listing(prepared, statement.listing)
        prepared.wait_after(lambda: deliver(dict.fromkeys(names, STRING), rows))


def describe(prepared: PreparedScript, statement: s.Describe) -> None:
    relation = prepared.catalog.relation(statement.name)
    if statement.as_sql:
        entry = prepared.catalog.entries().get(relation.name.casefold())
        text = describing.create_statement(relation, entry.query if entry and kind_of(relation) != "table" else None)
        prepared.show({"statement": STRING}, [[text]], verbatim=True)
        return
    if isinstance(relation, View):
        types = planner.shape_of(relation.query, prepared.catalog, prepared.plan_settings).columns
    else:
        types = planner.column_types(relation, prepared.plan_settings)
    prepared.show(describing.COLUMNS, describing.described(relation, types))


def _listing(prepared: PreparedScript, listing: str) -> tuple[Sequence[str], Rows]:
    if listing == "SETTINGS":
        return ("key", "value"), [(key, prepared.settings.text(key)) for key in SETTINGS]
    if listing == "FUNCTIONS":
        return ("name", "signature", "description"), functions.listed(prepared)
    relations = [entry.relation for _, entry in sorted(prepared.catalog.entries().items())]
    if listing == "VIEWS":
        return ("name",), [(relation.name,) for relation in relations if kind_of(relation) != "table"]
    return ("name", "kind", "location"), [(each.name, *_kind_and_location(each)) for each in relations]


def _kind_and_location(relation: Relation) -> tuple[str, str | None]:
    if isinstance(relation, View) or relation.view_key is not None:
        return kind_of(relation), None
    return connector_name(relation), descriptor_of(relation).location(relation)


def _matches(name: str, pattern: str | None) -> bool:
    """As LIKE, in any letter case."""
    if pattern is None:
        return True
    glob = re.sub(r"[*?[]", r"[\g<0>]", pattern).replace("%", "*").replace("_", "?")
    return fnmatchcase(name.casefold(), glob.casefold())
