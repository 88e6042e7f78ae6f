"""Describes a script that was run or tried, for the routes: its jobs, its definitions and what is left over."""

from rsqldb.session.deployment.plan import changed_relations, work_of
from rsqldb.session.prepared_script import PreparedScript
from rsqldb.session.script import PlannedJob
from rsqldb_server.http import models
from rsqldb_server.service import Service


def catch_up(prepared: PreparedScript) -> None:
    """Waits until the script's jobs have handled the input so far, or have failed."""
    jobs = prepared.database.jobs
    for job in prepared.planned:
        if run := jobs.running().get(job.name):
            run.catch_up()


def of_run(service: Service, prepared: PreparedScript, done: bool) -> models.Submission:
    jobs = [_job(service, job) for job in prepared.planned if not job.once]
    left_over = [] if prepared.script.prune else _left_over(service, prepared)
    return models.Submission(done=done, jobs=jobs, left_over=left_over, notes=[], warnings=[], results=[])


def of_dry_run(service: Service, prepared: PreparedScript, refusal: str | None) -> models.Submission:
    jobs = [
        _job(service, job).model_copy(update=work_of(prepared, job)._asdict())
        for job in prepared.planned
        if not job.once
    ]
    relations = [
        models.ScriptRelation(kind=kind, name=name, change=how) for kind, name, how in changed_relations(prepared)
    ]
    warnings = [f"as it stands, the script would be refused: {refusal}"] * bool(refusal) + prepared.warnings
    return models.Submission(
        done=True,
        refused=bool(refusal),
        jobs=jobs,
        relations=relations,
        left_over=_left_over(service, prepared),
        notes=[],
        warnings=warnings,
        results=[],
    )


def _left_over(service: Service, prepared: PreparedScript) -> list[models.LeftOver]:
    return [models.LeftOver(kind=kind, name=name) for kind, name in service.scripts.manifests.left_over(prepared)]


def _job(service: Service, job: PlannedJob) -> models.ScriptJob:
    if (record := service.database.jobs.records.get(job.name)) is None:
        return models.ScriptJob(name=job.name, change=job.change, status=None)
    return models.ScriptJob(
        name=job.name, change=job.change, status=service.database.jobs.status(record), error=record.error
    )
