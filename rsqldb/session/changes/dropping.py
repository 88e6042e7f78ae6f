"""Dropping a table or a view, with its own job and, under CASCADE, all that needs it."""

from collections.abc import Callable
from functools import partial

from rsqldb.catalog.catalog import Relation, kind_of
from rsqldb.common.errors import SourceLocation, SqlError
from rsqldb.jobs import lineage
from rsqldb.jobs.record import JobRecord
from rsqldb.session.changes import matching, planning
from rsqldb.session.cleanup import internal_topics
from rsqldb.session.prepared_script import PreparedScript
from rsqldb.sql.ir.relations import Table
from rsqldb.sql.ir.table_options import topic_of


def drop(prepared: PreparedScript, relation: Relation, place: SourceLocation, *, cascade: bool) -> None:
    key, database = relation.name.casefold(), prepared.database
    prepared.define({key: None}, key in prepared.catalog.temporary)
    if isinstance(relation, Table):
        if owner := matching.owner_of(prepared, relation):
            prepared.drop_job(owner.name)
        if relation.view_key is not None:
            prepared.defer(
                partial(database.queries.evict, str(topic_of(relation)), f"the view {relation.name} was dropped")
            )
        if topics := internal_topics(relation):
            prepared.defer(partial(database.cleanup.collect, topics))
    for job in list(prepared.jobs.values()):
        if job.name in prepared.jobs and not job.is_insert_values and _needs(job, relation):
            if cascade:
                _drop_dependant(prepared, job, place)
            elif job.state != "finished" or (job.view and _reads_view(job, relation)):
                raise SqlError(
                    f"job {job.name} needs {relation.name}; {planning.removal_of(job)} first, or add CASCADE", place
                )
    views = prepared.catalog.views_over(key)
    if views and not cascade:
        prepared.warn(f"{relation.name} is dropped, but is still read by the view {', '.join(views)}")
    for name in views if cascade else ():
        if view := prepared.catalog.find(name):
            _drop_too(prepared, view, place)


def refuse_if_needed(
    prepared: PreparedScript, what: str, needs: Callable[[JobRecord], bool], place: SourceLocation
) -> None:
    for job in prepared.jobs.values():
        if job.state != "finished" and not job.is_insert_values and needs(job):
            raise SqlError(f"job {job.name} needs {what}; {planning.removal_of(job)} first", place)


def _needs(job: JobRecord, relation: Relation) -> bool:
    return relation.name.casefold() in job.relations or _reads_view(job, relation)


def _reads_view(job: JobRecord, relation: Relation) -> bool:
    """Under whatever name it had then."""
    return isinstance(relation, Table) and relation.view_key is not None and topic_of(relation) in job.topics


def _drop_dependant(prepared: PreparedScript, job: JobRecord, place: SourceLocation) -> None:
    tables = (entry.relation for entry in prepared.catalog.entries().values() if isinstance(entry.relation, Table))
    names = {sink.name for sink in lineage.tables_of(job).writes} if job.owns_sink else set()
    own = (
        table
        for table in tables
        if (table.name in names or table.storage) and matching.owner_of(prepared, table) is job
    )
    if table := next(own, None):
        _drop_too(prepared, table, place)
    else:
        prepared.drop_job(job.name)
        prepared.note(f"job {job.name} is dropped too; what it wrote stays")


def _drop_too(prepared: PreparedScript, relation: Relation, place: SourceLocation) -> None:
    prepared.note(f"the {kind_of(relation)} {relation.name} is dropped too")
    drop(prepared, relation, place, cascade=True)
