"""DELETE REJECTS, and the retention of rejects."""

from functools import partial

from rsqldb.catalog import system, topics
from rsqldb.common.errors import SqlError
from rsqldb.session.prepared_script import PreparedScript
from rsqldb.session.session import Session
from rsqldb.sql.parser import statements as s
from rsqldb_engine.jobs.handle import counted
from rsqldb_engine.runtime.rejects import ledger
from rsqldb_engine.runtime.rejects.rejects import TOPIC_CONFIG


def set_retention(prepared: PreparedScript, command: s.AlterTopic) -> None:
    given, store, name = topics.read_options(command.options, altering=True), prepared.database.store, command.name.text
    if not given.keys() <= {"retention_ms", "retention_bytes"}:
        raise SqlError(f"only the retention of {name} can be changed", command.name.start)
    prepared.lock("topic", name)
    prepared.defer(partial(store.create_topic, name, TOPIC_CONFIG, exist_ok=True))
    prepared.defer(partial(store.alter_topic, name, **given))


def delete(prepared: PreparedScript, command: s.DeleteRejects) -> None:
    """The job need not exist any more."""
    given = command.name.text
    alike = (name for name in prepared.jobs if name.casefold() == given.casefold())
    name = given if given in prepared.jobs else next(alike, given)
    prepared.lock("job", name)
    prepared.wait_before(lambda: (run := prepared.database.jobs.running().get(name)) and run.catch_up())
    prepared.defer(partial(_delete, prepared.session, name))


def _delete(session: Session, job: str) -> None:
    database = session.database
    count = ledger.delete(database.rejects, job)
    may_be_read = any(system.REJECTS.name in record.relations for record in database.jobs.records.values())
    if not (may_be_read or database.queries.of()):
        ledger.trim_deleted(database.rejects)
    session.listener.on_notice(f"deleted the rejects of job {job}: {counted(count, 'open one')}, and its history")
