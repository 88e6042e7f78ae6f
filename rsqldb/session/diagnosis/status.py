"""The checks for a job that is not running."""

from collections import Counter
from collections.abc import Iterator

from rsqldb.catalog.describing import quoted_text
from rsqldb.session.diagnosis.evidence import Evidence
from rsqldb.session.diagnosis.model import Finding
from rsqldb_engine.jobs.handle import counted


def not_running(evidence: Evidence) -> Iterator[Finding]:
    record, resume = evidence.record, f"RESUME JOB {quoted_text(evidence.record.name)}"
    if evidence.status == "running":
        return
    unread = _unread(evidence)
    waits = f" It has yet to read {unread}." if unread else ""
    match evidence.status:
        case "retrying":
            error = evidence.database.jobs.report(record.name).error
            yield Finding("retrying", None, f"The job waits to try again: {error}", "It continues once that is fixed.")
        case "failed":
            advice = (
                f"Put that right, then {resume}. Or {evidence.start_again('fix the table or the query', 'rebuild')}"
            )
            yield Finding("failed", None, f"The job has failed: {record.error}", advice)
        case "paused":
            advice = (
                f"{evidence.start_again('Fix the table or the query', 'rebuild')} Or SET a higher ratio and {resume}."
            )
            yield Finding("paused", None, f"The job is paused: {record.error}{waits}", advice)
        case "stopped":
            yield Finding("stopped", None, f"The job was told to stop.{waits}", f"{resume} lets it continue.")
        case _ if unread:
            advice = f"Run its script again, or {resume}. With --follow or in a server, it keeps running."
            yield Finding("not-running", None, f"No process runs the job.{waits}", advice)


def broker_down(status: str, cause: str) -> Finding:
    problem = (
        "The job waits for its broker" if status in ("running", "retrying") else "The job's broker is out of reach"
    )
    advice = "Check the broker and its address. Once it answers, the job continues with no row lost or repeated."
    return Finding("broker-down", None, f"{problem}: {cause}.", advice)


def remote_down(status: str, cause: str) -> Finding:
    advice = "Check that system and its address. Once it answers, the job continues with no row lost."
    return Finding("remote-down", None, f"The job waits for an outside system: {cause}.", advice)


def _unread(evidence: Evidence) -> str:
    amounts: Counter[str] = Counter()
    for each in evidence.inputs:
        amounts[each.node.source.unit] += sum(each.unread.values())
    return " and ".join(counted(count, unit.removesuffix("s")) for unit, count in amounts.items() if count)
