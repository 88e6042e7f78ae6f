"""Checks a whole script, then runs it."""

from rsqldb.common.errors import SqlError
from rsqldb.common.settings import Settings, no_effect, setting_key
from rsqldb.session.prepared_script import PreparedScript, ScriptRequest
from rsqldb.session.session import Session
from rsqldb.session.statements import ddl, dml, functions, jobs, show, topics, views
from rsqldb.sql.parser import statements as s


def execute(session: Session, request: ScriptRequest) -> None:
    for action in rehearse(session, request).actions:
        action()


def rehearse(session: Session, request: ScriptRequest) -> PreparedScript:
    """Changes nothing."""
    rehearsal = PreparedScript(session, request)
    for statement in request.statements:
        try:
            _rehearse(rehearsal, statement)
        except SqlError as fault:
            raise fault if fault.place else SqlError(fault.reason, statement.text.start) from None
    return rehearsal


def _rehearse(rehearsal: PreparedScript, statement: s.Statement) -> None:
    match body := statement.body:
        case s.Select():
            dml.select(rehearsal, body)
        case s.Inserts():
            dml.insert(rehearsal, body, statement.text)
        case s.Explain():
            dml.explain(rehearsal, body)
        case s.CreateTable():
            ddl.create_table(rehearsal, body, statement.text)
        case s.CreateView():
            ddl.create_view(rehearsal, body)
        case s.CreateMaterializedView():
            views.create(rehearsal, body, statement.text)
        case s.DropRelation(kind="materialized view"):
            views.drop(rehearsal, body)
        case s.AlterTable():
            ddl.alter_table(rehearsal, body)
        case s.DropRelation():
            ddl.drop(rehearsal, body)
        case s.CreateFunction():
            functions.create(rehearsal, body)
        case s.DropFunction():
            functions.drop(rehearsal, body)
        case s.Show():
            show.show(rehearsal, body)
        case s.Describe():
            show.describe(rehearsal, body)
        case s.CreateTopic() | s.AlterTopic() | s.DropTopic() | s.DescribeTopic():
            topics.rehearse(rehearsal, body)
        case _ if isinstance(body, s.JobCommand):
            jobs.rehearse(rehearsal, body)
        case s.Set() | s.Reset():
            rehearsal.settings = settings = _changed_settings(rehearsal, body)
            rehearsal.later(lambda: setattr(rehearsal.session, "settings", settings))


def _changed_settings(rehearsal: PreparedScript, change: s.Set | s.Reset) -> Settings:
    """RESET goes back to what the session began with."""
    first = rehearsal.session.first_settings
    if change.key is None:
        return first
    key = setting_key(change.key.text, change.key.start)
    if key is None:
        rehearsal.note(no_effect(change.key.text))
        return rehearsal.settings
    if isinstance(change, s.Reset):
        return rehearsal.settings.changed(key, first.given.get(key))
    return rehearsal.settings.changed(key, change.value.text, change.value.start)
