"""Restarts the bounded jobs that gave up while no follower confirmed their writes."""

from rsqldb.session.database import Database
from rsqldb_server.clients.sessions import ClientSession
from rsqldb_server.errors import log
from rsqldb_storage.errors import Error, NoFollowerError


def restart_stalled_jobs(database: Database) -> None:
    """Leaves out INSERT ... VALUES, whose sender may have sent it again."""
    jobs = database.jobs
    for name in jobs.records.keys() - jobs.running().keys():
        record, report = jobs.records.get(name), jobs.report(name)
        if record is None or record.is_insert_values or record.state not in ("active", "failed"):
            continue
        if report.status == "failed" and isinstance(report.error, NoFollowerError):
            try:
                ClientSession(database, None, {}).session.wake_job(record, background=True)
            except Error as error:
                log.warning("%s could not be resumed: %s", record.label, error)
