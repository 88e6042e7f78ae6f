"""Which stored job a statement means."""

import re
from collections.abc import Sequence
from itertools import count

from rsqldb.common.errors import SqlText
from rsqldb.common.redaction import hide_secrets
from rsqldb.jobs import lineage
from rsqldb.jobs.record import JobRecord
from rsqldb.session.prepared_script import PreparedScript
from rsqldb.sql.ir.connector_descriptor import descriptor_of
from rsqldb.sql.ir.relations import Table
from rsqldb.sql.parser.lexer import fingerprint


def sinks_name(sinks: Sequence[Table]) -> str:
    return "+".join(dict.fromkeys(table.name for table in sinks))[:150]


def job_name(prepared: PreparedScript, sinks: Sequence[Table], sql: SqlText) -> str:
    """The name of the job that the statement goes on with or changes, or else a new one.

    Its candidates are the jobs called `x`, `x-2` and so on, after its `pipeline.name` or else its sinks. Among those
    it takes the one with the same SQL. If there is none, it takes the one in its own place, or the first, that no other
    statement of the script has the SQL of.
    """
    base = prepared.settings["pipeline.name"] or prepared.job_id(sql) or sinks_name(sinks)
    prepared.lock("job", base)
    pattern = re.compile(rf"{re.escape(base)}(?:-([1-9]\d*))?")
    numbered = {int(found[1] or 1): job for job in prepared.jobs.values() if (found := pattern.fullmatch(job.name))}
    family, taken = [job for _, job in sorted(numbered.items())], prepared.matched_jobs.setdefault(base, [])
    free = {job.name: fingerprint(job.sql) for job in family if job.name not in taken}
    own = fingerprint(hide_secrets(sql.text)) if free else ""
    unclaimed = [name for name, text in free.items() if text not in prepared.fingerprints]
    in_its_place = [job.name for job in family[len(taken) :][:1] if job.name in unclaimed]
    names = (base if number == 1 else f"{base}-{number}" for number in count(1))
    new = next(name for name in names if name not in prepared.jobs and name not in taken)
    taken.append([*(name for name, text in free.items() if text == own), *in_its_place, *unclaimed, new][0])
    return taken[-1]


def owner_of(prepared: PreparedScript, table: Table) -> JobRecord | None:
    """The job of a materialized view or of a `CREATE TABLE AS`."""

    def is_the_table(sink: Table) -> bool:
        if sink.name.casefold() == table.name.casefold():
            return table.view_key is not None or table.storage == sink.storage or None in (table.storage, sink.storage)
        location = descriptor_of(table).location(table)
        return table.storage is not None and (sink.storage, descriptor_of(sink).location(sink)) == (
            table.storage,
            location,
        )

    owners = (job for job in prepared.jobs.values() if job.owns_sink and job.view == (table.view_key is not None))
    return next((job for job in owners if any(map(is_the_table, lineage.tables_of(job).writes))), None)
