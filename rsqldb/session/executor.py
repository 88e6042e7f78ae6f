"""Checks a whole script, then runs it."""

from rsqldb.common.errors import SqlError
from rsqldb.common.settings import Settings, no_effect, setting_key
from rsqldb.session.prepared_script import PreparedScript, ScriptRequest
from rsqldb.session.session import Session
from rsqldb.session.statements import ddl, dml, functions, jobs, show, topics, views
from rsqldb.sql.parser import statements as s


def execute(session: Session, request: ScriptRequest) -> None:
    for action in prepare(session, request).actions:
        action()


def prepare(session: Session, request: ScriptRequest) -> PreparedScript:
    """Changes nothing."""
    prepared = PreparedScript(session, request)
    for statement in request.statements:
        try:
            _prepare(prepared, statement)
        except SqlError as fault:
            raise fault if fault.place else SqlError(fault.reason, statement.text.start) from None
    return prepared


def _prepare(prepared: PreparedScript, statement: s.Statement) -> None:
    match body := statement.body:
        case s.Select():
            dml.select(prepared, body)
        case s.Inserts():
            dml.insert(prepared, body, statement.text)
        case s.Explain():
            dml.explain(prepared, body)
        case s.CreateTable():
            ddl.create_table(prepared, body, statement.text)
        case s.CreateView():
            ddl.create_view(prepared, body)
        case s.CreateMaterializedView():
            views.create(prepared, body, statement.text)
        case s.DropRelation(kind="materialized view"):
            views.drop(prepared, body)
        case s.AlterTable():
            ddl.alter_table(prepared, body)
        case s.DropRelation():
            ddl.drop(prepared, body)
        case s.CreateFunction():
            functions.create(prepared, body)
        case s.DropFunction():
            functions.drop(prepared, body)
        case s.Show():
            show.show(prepared, body)
        case s.Describe():
            show.describe(prepared, body)
        case s.CreateTopic() | s.AlterTopic() | s.DropTopic() | s.DescribeTopic():
            topics.prepare(prepared, body)
        case _ if isinstance(body, s.JobCommand):
            jobs.prepare(prepared, body)
        case s.Set() | s.Reset():
            prepared.settings = settings = _changed_settings(prepared, body)
            prepared.defer(lambda: setattr(prepared.session, "settings", settings))


def _changed_settings(prepared: PreparedScript, change: s.Set | s.Reset) -> Settings:
    """RESET goes back to what the session began with."""
    first = prepared.session.first_settings
    if change.key is None:
        return first
    key = setting_key(change.key.text, change.key.start)
    if key is None:
        prepared.note(no_effect(change.key.text))
        return prepared.settings
    if isinstance(change, s.Reset):
        return prepared.settings.changed(key, first.given.get(key))
    return prepared.settings.changed(key, change.value.text, change.value.start)
