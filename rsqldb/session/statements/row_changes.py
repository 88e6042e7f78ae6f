"""DELETE, UPDATE and TRUNCATE. Each finds its rows with a query, and writes them back as retractions or upserts."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial

import polars as pl

from rsqldb.catalog.catalog import kind_of
from rsqldb.catalog.describing import quoted_name, type_text
from rsqldb.common.errors import SqlError, SqlText, near_miss
from rsqldb.common.names import match_name
from rsqldb.common.settings import Settings
from rsqldb.jobs import lineage
from rsqldb.results.stream import ResultStream
from rsqldb.session.changes import matching, planning, view_jobs
from rsqldb.session.database import Database
from rsqldb.session.prepared_script import PreparedScript
from rsqldb.sql import planner
from rsqldb.sql.connector_factory import SinkSpec
from rsqldb.sql.ir import table_options
from rsqldb.sql.ir.connector_descriptor import descriptor_of
from rsqldb.sql.ir.relations import Table
from rsqldb.sql.parser import statements as s
from rsqldb_engine.core.batch import WEIGHT
from rsqldb_engine.core.errors import JobError
from rsqldb_engine.core.step import Step
from rsqldb_engine.jobs.handle import counted
from rsqldb_engine.runtime.report import JobReport


def change_rows(prepared: PreparedScript, statement: s.ChangeRows) -> None:
    table = _target(prepared, statement.table)
    if not table.primary_key and statement.verb == "TRUNCATE":
        _truncate_topic(prepared, table, statement.table)
        return
    if not table.primary_key:
        raise SqlError(
            f"{statement.verb} needs a table with a PRIMARY KEY, and {table.name} has none", statement.table.start
        )
    types = {
        c.name: c.type
        for c in table.columns
        if c.type and not c.virtual and c.metadata in (None, "key", "tag", "headers")
    }
    given: dict[str, str] = {}
    for name, value in statement.assignments:
        if (column := match_name(name.text, types)) is None:
            raise SqlError(f"{table.name} has no column {name.text} to set{near_miss(name.text, types)}", name.start)
        if column in given:
            raise SqlError(f"the column {column} is set twice", name.start)
        given[column] = f"CAST(({value.text}\n) AS {type_text(types[column])})"
    outputs = [*map(quoted_name, types), *(given.get(name, quoted_name(name)) for name in types if given)]
    query = f"SELECT {', '.join(f'{text} AS c{at}' for at, text in enumerate(outputs))} FROM {quoted_name(table.name)}"
    query += f" WHERE ({statement.condition.text}\n)" if statement.condition else ""
    try:
        plan = planning.plan_of(prepared, s.Select(SqlText.of(query)))
    except SqlError as error:
        raise SqlError(error.reason, statement.table.start) from None
    write = SinkSpec(table, types, True, table.primary_key, plan.settings.zone)
    found: list[pl.DataFrame] = []
    prepared.wait_before(partial(_find_rows, prepared, plan, prepared.settings, statement, found))
    prepared.defer(partial(_write_rows, prepared, write, statement, found))


def _target(prepared: PreparedScript, name: SqlText) -> Table:
    table = prepared.catalog.table(name)
    prepared.lock("table", table.name, temporary=table.name.casefold() in prepared.catalog.temporary)
    if table.view_key is not None or matching.owner_of(prepared, table):
        raise SqlError(
            f"the {kind_of(table)} {table.name} holds the rows of its query, which only its job changes", name.start
        )
    if not table_options.is_writable(table) or descriptor_of(table).updates != "keyed":
        raise SqlError(f"the rows of {table.name} cannot be changed", name.start)
    return table


def _find_rows(
    prepared: PreparedScript, plan: planner.Plan, settings: Settings, statement: s.ChangeRows, found: list[pl.DataFrame]
) -> None:
    """A row for which the condition or a new value fails would be passed over in silence, so it refuses all."""

    def keep(stream: ResultStream) -> None:
        found.extend(stream.result())
        reports.append(stream.report())

    session, reports = prepared.session, list[JobReport]()
    view_jobs.bring_up_to_date(session, plan.tables)
    prepared.database.jobs.catch_up(plan.tables)
    label = f"the {statement.verb} of {statement.table.text}"
    session.run_query(plan, settings, label, keep, None, (), lambda: None, label)
    if any(node.rejected for node in reports[0].nodes if node.kind != "source"):
        raise SqlError(f"nothing was changed, as a row fails: {reports[0].reject_reasons[-1]}", statement.table.start)


def _write_rows(prepared: PreparedScript, write: SinkSpec, statement: s.ChangeRows, found: list[pl.DataFrame]) -> None:
    rows = pl.concat(found) if found else pl.DataFrame()
    if rows.height:
        changes = pl.concat(_changes(rows, write, statement))
        sink, step = (
            prepared.database.connector_factory(prepared.settings, prepared.session.files).sink(write),
            Step(1, 0),
        )
        with closing(sink):
            sink.open(None)
            encoded = sink.encode(changes, step)
            if step.rejected:
                raise JobError(f"nothing was changed, as {statement.table.text} refuses one of the new rows")
            sink.write(encoded, step.number)
            sink.flush()
    prepared.changed_rows += rows.height
    verb = "updated" if statement.assignments else "deleted"
    prepared.session.listener.on_notice(f"{verb} {counted(rows.height, 'row')} of {statement.table.text}")


def _changes(rows: pl.DataFrame, write: SinkSpec, statement: s.ChangeRows) -> Iterator[pl.DataFrame]:
    """`rows` has the old columns and, for an UPDATE, then the new ones."""
    names, columns = list(write.columns), rows.get_columns()
    assert write.table is not None
    for weight, part in ((-1, columns[: len(names)]), (1, columns[len(names) :])):
        if part:
            frame = pl.DataFrame([column.alias(name) for column, name in zip(part, names, strict=True)])
            if weight > 0:
                _check_new_rows(frame, write.table, statement.table)
            yield frame.with_columns(pl.lit(weight, pl.Int8).alias(WEIGHT))


def _check_new_rows(rows: pl.DataFrame, table: Table, name: SqlText) -> None:
    for column in table.columns:
        is_required = column.not_null or column.name in table.primary_key
        if is_required and column.name in rows.columns and rows[column.name].has_nulls():
            raise SqlError(f"nothing was changed, as the column {column.name} cannot be NULL", name.start)
    if pl.DataFrame([rows[column] for column in table.primary_key]).is_duplicated().any():
        raise SqlError("nothing was changed, as two rows would get the same primary key", name.start)


def _truncate_topic(prepared: PreparedScript, table: Table, name: SqlText) -> None:
    """Rows without a key cannot be retracted from the jobs that have read them."""
    topic = table_options.topic_of(table)
    if topic is None or "tag" in table.options:
        raise SqlError(f"{table.name} has no PRIMARY KEY, and no topic of this database to itself", name.start)
    prepared.lock("topic", topic)
    for job in prepared.jobs.values():
        if job.state != "finished" and any(
            table_options.topic_of(each) == topic for each in lineage.tables_of(job).reads
        ):
            reason = f"{job.label} has read rows of {table.name}, which has no PRIMARY KEY by which to take them back"
            raise SqlError(f"{reason}; {planning.removal_of(job)} first", name.start)
    prepared.defer(partial(_trim, prepared.database, topic))


def _trim(database: Database, topic: str) -> None:
    database.queries.evict(topic, f"the topic {topic} was truncated")
    for shard, (_, end) in enumerate(database.store.shard_bounds(topic) if database.store.has_topic(topic) else ()):
        database.store.trim(topic, shard, end)
