"""INSERT and EXPLAIN, and which job an INSERT is."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from rsqldb.catalog.describing import quoted_text
from rsqldb.common.errors import SourceLocation, SqlError, SqlText, near_miss
from rsqldb.common.names import match_name
from rsqldb.common.redaction import hide_secrets
from rsqldb.common.types import STRING
from rsqldb.jobs import lineage
from rsqldb.jobs.parallelism import check_scaling
from rsqldb.jobs.record import JobRecord
from rsqldb.session.prepared_script import PreparedScript
from rsqldb.session.session import Session
from rsqldb.session.statements import stored_results, view_jobs
from rsqldb.sql import planner
from rsqldb.sql.ir import table_options
from rsqldb.sql.ir.connector_descriptor import descriptor_of
from rsqldb.sql.ir.relations import Table
from rsqldb.sql.parser import statements as s
from rsqldb.sql.parser.lexer import fingerprint
from rsqldb.sql.parser.type_names import parse_type
from rsqldb.sql.udf.linking import functions_of
from rsqldb_engine.connectors.topic.subtopics import root_of
from rsqldb_engine.jobs import upgrade_policy
from rsqldb_engine.jobs.handle import JobHandle
from rsqldb_engine.runtime.options import Mode
from rsqldb_storage.settings import TopicConfig


def explain(prepared: PreparedScript, statement: s.Explain) -> None:
    plan = plan_of(prepared, statement.work)
    for warning in plan.warnings:
        prepared.warn(warning)
    prepared.show(
        {"plan": STRING},
        [[planner.explain(plan, prepared.settings["parallelism"] if isinstance(statement.work, s.Inserts) else 0)]],
        verbatim=True,
    )


def insert(
    prepared: PreparedScript,
    statement: s.Inserts,
    sql: SqlText,
    only_if_known: bool = False,
    renew_view: Callable[[], None] | None = None,
) -> None:
    """With `only_if_known`, it can go on with a job, but starts no new one.

    The INSERT that fills a materialized view has `renew_view`, which is called if its job is new or has changed.
    """
    plan = plan_of(prepared, statement, fills_view=renew_view is not None)
    record = _record(prepared, plan, sql)
    if record.view and record.is_insert_values:
        raise SqlError("a materialized view must read a table; for constants, use CREATE VIEW", sql.start)
    if not record.is_insert_values:
        check_scaling(prepared.settings, sql.start, trusted=prepared.session.trusted)
    old = prepared.jobs.get(record.name)
    if only_if_known and not (old and prepared.database.jobs.has_history(old)):
        return
    warn_of_plan(prepared, plan, prepared.session.mode == "follow")
    prepared.wait_before(partial(view_jobs.bring_up_to_date, prepared.session, plan.tables))
    prepared.defer(partial(tell_of_missing_topics, prepared.session, plan.tables))
    for write in plan.writes:
        if write.table and (topic := table_options.topic_of(write.table)):
            prepared.topics.setdefault(topic, TopicConfig())
            if topic in map(table_options.topic_of, plan.tables):
                prepared.warn(
                    f"{record.label} reads the topic {topic}, which it writes, so it will read its own output"
                )
    if old and not prepared.database.jobs.has_history(old) and old.state != "active":
        old = None
    if record.is_insert_values and not (prepared.database.kept and prepared.script.repeatable):
        prepared.defer(partial(prepared.session.insert_values, record, plan))
        return
    prepared.lock("job", record.name)
    is_same = old and (record.is_insert_values or planner.same_meaning(planner.unpack(old.plan), plan))
    prepared.plan_job(record, "unchanged" if is_same else "changed" if old else "new", sql)
    if old and old.is_insert_values and old.state == "finished":
        prepared.note(f"{sql.start}: skipped, as these values were inserted into {', '.join(old.writes)} before")
        return
    if not is_same:
        stored_results.declare(prepared, record, plan, sql.start)
    if old and is_same:
        if prepared.script.start is False:
            return
        if old.state == "stopped" and not prepared.script.start:
            prepared.note(f"job {old.name} is stopped, and stays so until RESUME JOB {quoted_text(old.name)}")
            return
        prepared.jobs[old.name] = replace(old, state="finished" if old.bounded else "active", pending=None)
        schedule_run(prepared, old, sql.start, partial(prepared.session.resume_job, old.name, settings=record.settings))
        return
    if renew_view:
        renew_view()
    elif old:
        record = _changed(prepared, old, record, plan, sql)
    elif record.name not in prepared.database.jobs.records:
        record = prepared.database.checkpoint_storage.adopt(record, prepared.settings["pipeline.on-change"], sql.start)
    if prepared.script.start is False:
        prepared.jobs[record.name] = stopped = replace(record, state="stopped")
        prepared.defer(partial(prepared.database.jobs.store, stopped))
        return
    prepared.jobs[record.name] = replace(record, state="finished" if record.bounded else "active", pending=None)
    schedule_run(prepared, record, sql.start, partial(prepared.session.start_job, record))


def schedule_run(
    prepared: PreparedScript, record: JobRecord, place: SourceLocation, start: Callable[[Mode], JobHandle | None]
) -> None:
    """Have the present statement start a job, and wait for it."""
    session, background = prepared.session, in_background(prepared, record, place)
    mode = session.mode_for(record, background=background)
    if mode == "drain":
        prepared.wait_before(partial(prepared.database.jobs.catch_up, lineage.tables_of(record).reads))
    prepared.defer(partial(start, mode), then_wait=partial(_await_job, session, record, mode, background))


def in_background(prepared: PreparedScript, record: JobRecord, place: SourceLocation) -> bool:
    """Only the job of a script's last statement, as a later one may count on its work."""
    last = prepared.statements[-1].text.start
    is_last = place.file == last.file and place.offset >= last.offset
    may_go_on = prepared.session.mode == "follow" and not record.is_insert_values
    return may_go_on and is_last and not prepared.settings["table.dml-sync"]


def _await_job(session: Session, record: JobRecord, mode: Mode, background: bool, run: JobHandle | None) -> None:
    """Say why it wrote nothing, unless it merely has no new input, or has just begun to wait for some."""
    session.await_job(run, mode, background=background)
    database = session.database
    report = database.jobs.report(record.name)
    is_busy = background and any(source.backlog for source in report.sources)
    if record.is_insert_values or report.rows_written or report.error or is_busy:
        return
    has_read = any(source.done for source in report.sources)
    never_fed = all(at.origin == at.position for offsets in report.cursors for at in offsets.shards.values())
    if has_read or (never_fed and report.status == "finished" and not record.view):
        from rsqldb.session.diagnosis import diagnose  # A job that writes does not even wait for this to load.

        if (stored := database.jobs.records.get(record.name)) and (diagnosis := diagnose(database, stored)).findings:
            session.listener.on_notice(diagnosis.text())


def plan_of(prepared: PreparedScript, work: s.Select | s.Inserts, fills_view: bool = False) -> planner.Plan:
    plan = _planned(prepared, work, fills_view)
    files = prepared.session.files
    # So that a path or a broker out of bounds refuses the whole script.
    for table in (*plan.tables, *(write.table for write in plan.writes if write.table)):
        prepared.database.check_reach(table, files)
        prepared.rely_on([table.name])
        if topic := table_options.topic_of(table):
            prepared.lock("topic", topic, exclusive=False)
    prepared.rely_on(plan.relations)
    for function in functions_of(plan.outputs):
        prepared.lock("function", function.name, exclusive=False)
    return plan


def _planned(prepared: PreparedScript, work: s.Select | s.Inserts, fills_view: bool) -> planner.Plan:
    catalog, settings = prepared.catalog, prepared.plan_settings
    if isinstance(work, s.Select):
        use: planner.Use = "job" if prepared.script.follows(work) else "answer"
        return planner.plan_select(work.query, catalog, settings, emit_changes=work.emit_changes, use=use)
    inserts = [
        planner.Insert(_target(prepared, each, fills_view), each.columns, each.select.query, each.select.emit_changes)
        for each in work.inserts
    ]
    return planner.plan_inserts(inserts, catalog, settings)


def _target(prepared: PreparedScript, statement: s.InsertInto, fills_view: bool) -> Table:
    table = prepared.catalog.table(statement.table)
    if table.view_key is not None and not fills_view:
        raise SqlError(f"{table.name} is a materialized view, which only its own job writes", statement.table.start)
    if not table_options.is_writable(table):
        raise SqlError(f"{table.name} can only be read", statement.table.start)
    declared = {column.name: column.type for column in table.columns}
    for name, written in zip(statement.columns, statement.column_types, strict=True):
        if written and (type_ := declared.get(match_name(name.text, declared) or "")) and parse_type(written) != type_:
            raise SqlError(f"the column {name.text} of {table.name} is of type {type_}", written.start)
    return table_options.configured(table, statement.hint, statement.table.start) if statement.hint else table


def warn_of_plan(prepared: PreparedScript, plan: planner.Plan, follow: bool) -> None:
    for warning in plan.warnings:
        prepared.warn(warning)
    for table in plan.tables:
        if descriptor_of(table).rate_limited and not table_options.is_bounded(table) and not follow:
            prepared.note(
                f"{table.name} has no 'number-of-rows', so only its first rows are read unless it is followed"
            )


def tell_of_missing_topics(session: Session, tables: Sequence[Table]) -> None:
    store = session.database.store
    for topic in sorted({topic for table in tables if (topic := table_options.topic_of(table))}):
        if not store.has_topic(topic):
            advice = near_miss(topic, [other.name for other in store.topics()])
            if store.has_topic(root_of(topic)):
                advice = f"; to read what MQTT clients publish under that name, use 'topic' = '{topic}/#'"
            session.listener.on_notice(f"nothing has been written to the topic {topic} yet{advice}")


def _record(prepared: PreparedScript, plan: planner.Plan, sql: SqlText) -> JobRecord:
    sinks = [write.table for write in plan.writes if write.table]
    tables = [*plan.tables, *sinks]
    view = sinks[0].view_key is not None
    return JobRecord(
        name=sinks[0].name if view else _name(prepared, plan, sinks, sql),
        sql=hide_secrets(sql.text),
        plan=planner.pack(plan),
        reads=tuple(dict.fromkeys(table.name for table in plan.tables)),
        writes=tuple(dict.fromkeys(table.name for table in sinks)),
        relations=frozenset(name.casefold() for name in (*plan.relations, *(table.name for table in tables))),
        topics=frozenset(topic for table in tables if (topic := table_options.topic_of(table))),
        bounded=all(prepared.topics_end or table_options.is_bounded(table) for table in plan.tables),
        rate_limited=any(descriptor_of(table).rate_limited for table in plan.tables),
        settings=prepared.settings.for_a_job(),
        pending="afresh",
        files=prepared.session.files,
        view=view,
        on_brokers=any(descriptor_of(table).broker_topic(table) for table in tables),
    )


def _name(prepared: PreparedScript, plan: planner.Plan, sinks: Sequence[Table], sql: SqlText) -> str:
    """Values are known by what they are and where they go, and leave the places of other writers alone."""
    name = "+".join(dict.fromkeys(table.name for table in sinks))[:150]
    if plan.tables:
        name = prepared.settings["pipeline.name"] or prepared.job_id(sql) or name
    else:
        locations = [descriptor_of(table).location(table) for table in sinks]
        locations += filter(None, [prepared.job_id(sql)])
        digest = hashlib.sha256(repr([fingerprint(sql.text), locations]).encode(errors="replace")).hexdigest()[:16]
        name = f"{name}:{digest}"
    prepared.writers[name] += 1
    return name if prepared.writers[name] == 1 else f"{name}-{prepared.writers[name]}"


def _changed(prepared: PreparedScript, old: JobRecord, new: JobRecord, plan: planner.Plan, sql: SqlText) -> JobRecord:
    if old.view:
        raise SqlError(f"job {old.name} keeps a materialized view; give this one another 'pipeline.name'", sql.start)
    can_keep = planner.same_state(planner.unpack(old.plan), plan)
    if (choice := upgrade_policy.choose(prepared.settings["pipeline.on-change"], can_keep=can_keep)) is None:
        raise SqlError(
            f"job {old.name} was started with other SQL, tables, views or settings.\n"
            "Choose what becomes of it with SET 'pipeline.on-change':\n"
            f"{upgrade_policy.describe_choices(can_keep=can_keep)}\n"
            "If this is another job, give it its own name with SET 'pipeline.name'",
            sql.start,
        )
    if choice != "afresh" and not prepared.database.checkpoint_storage.is_same(old, new):
        reason = f"job {old.name} would keep its state on another broker than before, so it can only start 'afresh'"
        raise SqlError(reason, sql.start)
    jobs = prepared.database.jobs
    prepared.defer(
        partial(
            {"keep": jobs.replay_step_log, "rebuild": jobs.release_sources, "afresh": jobs.remove}[choice], old.name
        )
    )
    prepared.note(f"job {old.name} has changed, and goes on as '{choice}' says")
    return replace(new, pending=(old.pending or choice) if choice == "keep" else choice)
