"""SHOW and DESCRIBE."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from rsqldb import options, planner
from rsqldb.catalog import describing, system
from rsqldb.catalog.catalog import Relation, kind_of
from rsqldb.execution import function_commands
from rsqldb.execution.rehearsal import Rehearsal
from rsqldb.relations import View
from rsqldb.results.feed import Feed
from rsqldb.settings import SETTINGS
from rsqldb.syntax import statements as s
from rsqldb.types import STRING, SqlType

Rows = Sequence[Sequence[object]]


def show(rehearsal: Rehearsal, statement: s.Show) -> None:
    def deliver(columns: Mapping[str, SqlType], rows: Rows) -> None:
        chosen = [row[: len(columns)] for row in rows if _matches(str(row[0]), statement.pattern)]
        rehearsal.request.show(Feed.of(columns, chosen))

    if table := system.TABLES.get(f"sys.{statement.listing.lower()}"):
        columns = {name: type_ for name, type_ in system.columns_of(table).items() if name != "sql"}
        rehearsal.later(lambda: deliver(columns, rehearsal.database.system_rows(table)))
    else:
        names, rows = _listing(rehearsal, statement.listing)
        rehearsal.later(lambda: deliver(dict.fromkeys(names, STRING), rows))


def describe(rehearsal: Rehearsal, statement: s.Describe) -> None:
    relation = rehearsal.catalog.relation(statement.name)
    if statement.as_sql:
        entry = rehearsal.catalog.entries().get(relation.name.casefold())
        text = describing.create_statement(relation, entry.query if entry else None)
        rehearsal.show({"statement": STRING}, [[text]], verbatim=True)
        return
    if isinstance(relation, View):
        types = planner.shape_of(relation.query, rehearsal.catalog, rehearsal.plan_settings).columns
    else:
        types = planner.column_types(relation, rehearsal.plan_settings)
    rehearsal.show(describing.COLUMNS, describing.described(relation, types))


def _listing(rehearsal: Rehearsal, listing: str) -> tuple[Sequence[str], Rows]:
    if listing == "SETTINGS":
        return ("key", "value"), [(key, rehearsal.settings.text(key)) for key in SETTINGS]
    if listing == "FUNCTIONS":
        return ("name", "signature", "description"), function_commands.listed(rehearsal)
    relations = [entry.relation for _, entry in sorted(rehearsal.catalog.entries().items())]
    if listing == "VIEWS":
        return ("name",), [(relation.name,) for relation in relations if kind_of(relation) != "table"]
    return ("name", "kind", "location"), [(each.name, *_kind_and_location(each)) for each in relations]


def _kind_and_location(relation: Relation) -> tuple[str, str | None]:
    if isinstance(relation, View) or relation.view_key is not None:
        return kind_of(relation), None
    return options.connector_of(relation), options.location_of(relation)


def _matches(name: str, pattern: str | None) -> bool:
    """As LIKE, in any letter case."""
    if pattern is None:
        return True
    glob = re.sub(r"[*?[]", r"[\g<0>]", pattern).replace("%", "*").replace("_", "?")
    return fnmatchcase(name.casefold(), glob.casefold())
