"""The warnings of what a query's tables lack, on account of the jobs that fill them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from rsqldb.catalog.describing import quoted_text
from rsqldb.jobs import lineage
from rsqldb.jobs.record import JobRecord
from rsqldb.session.changes import view_jobs
from rsqldb.session.database import Database
from rsqldb.session.progress import rejected_rows
from rsqldb.sql.ir.connector_descriptor import descriptor_of
from rsqldb.sql.ir.relations import Table
from rsqldb_engine.jobs.handle import counted
from rsqldb_storage.errors import Error


def gaps(database: Database, tables: Sequence[Table]) -> Iterator[str]:
    """What the tables lack, on account of the jobs that fill them."""
    records = database.jobs.records
    stored = [table for table in tables if descriptor_of(table).writable]
    for view in {table.name: table for table in tables if table.view_key is not None}.values():
        if not view_jobs.job_of(records, view):
            yield f"the view {view.name} may be out of date, as its job is gone; CREATE it again"
    for job in lineage.upstream((job for job in records.values() if not job.is_insert_values), stored):
        yield from _gaps_of(database, job)


def _gaps_of(database: Database, job: JobRecord) -> Iterator[str]:
    status, name = database.jobs.status(job), quoted_text(job.name)
    if job.view and status in ("stopped", "failed", "paused", "retrying"):
        yield f"the view {job.writes[0]} may be out of date, as its job is {status}; see EXPLAIN JOB {name}"
    elif status in ("failed", "paused", "retrying") or (job.owns_sink and (status == "stopped" or job.pending)):
        yield f"{', '.join(job.writes)} may be out of date, as {job.label} is {status}; see EXPLAIN JOB {name}"
    with suppress(Error):  # The job's broker is down, or its plan cannot be built.
        if rejected := rejected_rows(database, job):
            yield (
                f"{', '.join(job.writes)} lacks {counted(rejected, 'row')} that {job.label} rejected; "
                f"see SELECT * FROM sys.rejects WHERE job = {name}"
            )
