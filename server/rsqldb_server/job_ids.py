"""The job or table that each id of the Java RSQLDB's routes stands for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rsqldb.common.redaction import hide_secrets
from rsqldb.common.serde import stored
from rsqldb.session.job_ids import statement_digest
from rsqldb.session.script import PlannedJob
from rsqldb.sql.parser import statements as s


@stored("Submitted")
@dataclass(frozen=True)
class JobIdEntry:
    """The stored record of one statement that has an id."""

    sql: str
    job: str | None = None
    relation: str | None = None
    """The table or view that it creates."""
    stopped: bool = False
    """For a statement that is no job, where it means nothing more."""


def submitted(
    statements: Sequence[s.Statement], ids: Mapping[int, str], jobs: Sequence[PlannedJob], stopped: bool
) -> dict[str, JobIdEntry]:
    """In the script's order. A statement with no id goes by its job's name, or else by a digest."""
    names = {job.statement: job.name for job in jobs}
    entries = {}
    for at, statement in enumerate(statements):
        creation = getattr(statement.body, "creation", None)
        entry = JobIdEntry(hide_secrets(statement.text.text), names.get(at), creation and creation.name.text, stopped)
        entries[ids.get(at) or names.get(at) or statement_digest(statement)] = entry
    return entries
