"""Checks a whole script, then runs it."""

from rsqldb.errors import SqlError
from rsqldb.execution import definitions, function_commands, job_commands, listings, materialized, topic_commands, work
from rsqldb.execution.rehearsal import Rehearsal, Request
from rsqldb.execution.session import Session
from rsqldb.settings import Settings, no_effect, setting_key
from rsqldb.syntax import statements as s


def execute(session: Session, request: Request) -> None:
    for action in rehearse(session, request).actions:
        action()


def rehearse(session: Session, request: Request) -> Rehearsal:
    """Changes nothing."""
    rehearsal = Rehearsal(session, request)
    for statement in request.statements:
        try:
            _rehearse(rehearsal, statement)
        except SqlError as fault:
            raise fault if fault.place else SqlError(fault.reason, statement.text.start) from None
    return rehearsal


def _rehearse(rehearsal: Rehearsal, statement: s.Statement) -> None:
    match body := statement.body:
        case s.Select():
            work.select(rehearsal, body)
        case s.Inserts():
            work.insert(rehearsal, body, statement.text)
        case s.Explain():
            work.explain(rehearsal, body)
        case s.CreateTable():
            definitions.create_table(rehearsal, body, statement.text)
        case s.CreateView():
            definitions.create_view(rehearsal, body)
        case s.CreateMaterializedView():
            materialized.create(rehearsal, body, statement.text)
        case s.DropRelation(kind="materialized view"):
            materialized.drop(rehearsal, body)
        case s.AlterTable():
            definitions.alter_table(rehearsal, body)
        case s.DropRelation():
            definitions.drop(rehearsal, body)
        case s.CreateFunction():
            function_commands.create(rehearsal, body)
        case s.DropFunction():
            function_commands.drop(rehearsal, body)
        case s.Show():
            listings.show(rehearsal, body)
        case s.Describe():
            listings.describe(rehearsal, body)
        case s.CreateTopic() | s.AlterTopic() | s.DropTopic() | s.DescribeTopic():
            topic_commands.rehearse(rehearsal, body)
        case _ if isinstance(body, s.JobCommand):
            job_commands.rehearse(rehearsal, body)
        case s.Set() | s.Reset():
            rehearsal.settings = settings = _changed_settings(rehearsal, body)
            rehearsal.later(lambda: setattr(rehearsal.session, "settings", settings))


def _changed_settings(rehearsal: Rehearsal, change: s.Set | s.Reset) -> Settings:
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
