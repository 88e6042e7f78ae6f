"""What a prepared script would change, and how much its jobs would read and write, for a dry run."""

from collections import Counter
from contextlib import closing, suppress
from typing import NamedTuple

from rsqldb.catalog.catalog import kind_of
from rsqldb.jobs.record import JobRecord
from rsqldb.session.prepared_script import PreparedScript
from rsqldb.session.progress import job_counters
from rsqldb.session.script import PlannedJob
from rsqldb_engine.topology import SourceNode
from rsqldb_storage.errors import Error


class Work(NamedTuple):
    to_read: dict[str, int]
    """By unit, such as messages or bytes: the input that the job will read from its start."""
    to_rewrite: int
    """The rows that it has written so far, if it will compute its output again. A keyed sink gets only differences."""


def changed_relations(prepared: PreparedScript) -> list[tuple[str, str, str]]:
    """The kind and name of each table or view that the script defines anew, with `new` or `changed`."""
    stored = prepared.database.catalog.records
    return [
        (kind_of(entry.relation), entry.relation.name, "changed" if key in stored else "new")
        for key, entry in prepared.catalog.lasting.items()
        if entry != stored.get(key)
    ]


def work_of(prepared: PreparedScript, job: PlannedJob) -> Work:
    database, record = prepared.database, prepared.jobs.get(job.name)
    old = database.jobs.records.get(job.name)
    to_read = _input_of(prepared, record) if record and job.rereads else {}
    return Work(to_read, job_counters(database, old).rows_written if old and job.rewrites else 0)


def _input_of(prepared: PreparedScript, record: JobRecord) -> dict[str, int]:
    """Input that cannot be reached yet counts as none."""
    amounts: Counter[str] = Counter()
    with suppress(Error):
        for node in prepared.database.jobs.topology(record).nodes:
            if isinstance(node, SourceNode):
                with closing(node.source) as source:
                    starts, ends = source.start_offsets(), source.end_offsets()
                    amounts[source.unit] += sum(source.backlog(at, starts[at], ends[at]) for at in starts.keys() & ends)
    return dict(+amounts)
