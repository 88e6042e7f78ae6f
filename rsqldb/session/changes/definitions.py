"""The definition of a table that is made of a query, and the plan of the job that fills it."""

from dataclasses import dataclass, replace

from rsqldb.catalog import tables
from rsqldb.catalog.catalog import CatalogEntry, detached
from rsqldb.common.errors import SourceLocation, SqlError, SqlText
from rsqldb.common.redaction import MASK
from rsqldb.common.types import TypeKind
from rsqldb.jobs import lineage
from rsqldb.jobs.record import JobRecord
from rsqldb.session.changes import matching, planning
from rsqldb.session.prepared_script import PreparedScript
from rsqldb.sql import planner
from rsqldb.sql.ir.relations import Table
from rsqldb.sql.parser import statements as s
from rsqldb.sql.parser.script import parse_script


@dataclass(frozen=True)
class Definition:
    """A table that is made of a query."""

    entry: CatalogEntry
    select: s.Select
    columns: tuple[str, ...]
    """The table's columns that the query fills, in the query's order."""
    sql: SqlText
    """The statement that creates it."""
    temporary: bool = False

    @property
    def table(self) -> Table:
        assert isinstance(self.entry.relation, Table)
        return self.entry.relation


def query_text(select: s.Select, name: str) -> SqlText:
    return SqlText.of(select.query.text + "\nEMIT CHANGES" * select.emit_changes, f"view {name}")


def plan_with(prepared: PreparedScript, definition: Definition, table: Table) -> planner.Plan:
    """Put the table in the catalog, and plan its job."""
    entry = replace(definition.entry, relation=detached(table))
    prepared.define({table.name.casefold(): entry}, definition.temporary)
    return plan_fill(prepared, definition)


def plan_fill(prepared: PreparedScript, definition: Definition) -> planner.Plan:
    place = definition.sql.start
    columns = tuple(SqlText(column, place) for column in definition.columns)
    fill = s.InsertInto(SqlText(definition.table.name, place), (), columns, (None,) * len(columns), definition.select)
    return planning.plan_of(prepared, s.Inserts((fill,)), fills_view=True)


def with_stored_types(
    prepared: PreparedScript, creation: s.Creation, select: s.Select, shape: planner.QueryShape, sql: SqlText
) -> planner.QueryShape:
    """The shape with the DECIMAL types of the stored table, if that was made of the same SQL by other type rules."""
    entry = prepared.scope(creation.temporary).get(creation.name.text.casefold())
    if entry is None or not isinstance(old := entry.relation, Table) or len(old.columns) < len(shape.columns):
        return shape
    filled = dict(zip(shape.columns, old.columns[-len(shape.columns) :], strict=True))
    stored = {name: column.type for name, column in filled.items() if column.type not in (None, shape.columns[name])}
    kinds = {type_.kind for name, kept in stored.items() for type_ in (kept, shape.columns[name]) if type_}
    if kinds != {TypeKind.DECIMAL} or not (job := matching.owner_of(prepared, old)):
        return shape
    definition = Definition(entry, select, tuple(column.name for column in filled.values()), sql, creation.temporary)
    if not planner.same_meaning(planner.unpack(job.plan), plan_fill(prepared, definition)):
        return shape
    return replace(shape, columns={name: stored.get(name) or type_ for name, type_ in shape.columns.items()})


def definition_of(prepared: PreparedScript, job: JobRecord, place: SourceLocation) -> Definition:
    """That of a stored view or `CREATE TABLE AS`, over the catalog as it is now."""
    sink = lineage.tables_of(job).writes[0]
    entry = prepared.catalog.lasting.get(sink.name.casefold())
    if entry is None or not isinstance(old := entry.relation, Table):
        raise SqlError(f"its table {sink.name} is gone, or was temporary", place)
    if not entry.query and MASK in job.sql:
        raise SqlError("its SQL was stored with secrets hidden; create it again", place)
    (creating,) = parse_stored(job.sql.replace(MASK, "x"))
    select = parse_stored(entry.query.text)[0].body if entry.query else getattr(creating.body, "select", creating.body)
    assert isinstance(select, s.Select)
    use: planner.Use = "view" if job.view else "job"
    shape = planner.shape_of(
        select.query, prepared.catalog, prepared.plan_settings, emit_changes=select.emit_changes, use=use
    )
    creation = s.Creation(SqlText(old.name, place), False, False, False, old.comment)
    if isinstance(body := creating.body, s.CreateMaterializedView):
        table = tables.materialized(s.CreateMaterializedView(creation, body.columns, select), shape)
        columns, needs = tuple(column.name for column in table.columns), shape.relations
    else:
        columns, needs = tuple(shape.columns), frozenset()
        elements = body.elements if isinstance(body, s.CreateTable) else ()
        declared = {key: text for key, text in old.options.items() if key != "format" or _declares_format(body)}
        options = tuple((SqlText(key, place), SqlText(text, place)) for key, text in declared.items())
        table = tables.created(s.CreateTable(creation, elements, options, None, select), None, shape)
    entry = replace(entry, relation=table, needs=frozenset(name.casefold() for name in needs))
    return Definition(entry, select, columns, SqlText(job.sql, place))


def _declares_format(body: s.Body) -> bool:
    """Otherwise the format follows from whether the query's rows change."""
    return isinstance(body, s.CreateTable) and any("format" in key.text.lower() for key, _ in body.options)


def parse_stored(stored_sql: str) -> list[s.Statement]:
    return parse_script(stored_sql.replace("${", "${dollar}{"), variables={"dollar": "$"})
