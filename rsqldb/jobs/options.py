"""How a SQL job or query is handed to the engine: its options, and the wording of its warnings."""

from dataclasses import replace
from functools import partial

from rsqldb.common.settings import Settings
from rsqldb.jobs.record import JobRecord
from rsqldb_engine.core.errors import DataLossError, JobError, PauseError
from rsqldb_engine.jobs.handle import Wording, counted
from rsqldb_engine.runtime.options import JobOptions, Mode
from rsqldb_storage.errors import Error


def job_options(settings: Settings, mode: Mode) -> JobOptions:
    usual, interval_us = JobOptions(), settings["checkpoint.interval"]
    return JobOptions(
        mode,
        max_rows=settings["batch.max-rows"] or usual.max_rows,
        max_bytes=settings["batch.max-bytes"] or usual.max_bytes,
        steps_may_grow=not (settings["batch.max-rows"] or settings["batch.max-bytes"]),
        fail_on_reject=settings["on-error"] == "fail",
        skip_expired=settings["on-expired"] == "skip",
        checkpoint_interval_s=interval_us / 1e6 if interval_us else usual.checkpoint_interval_s,
        memory_limit_bytes=settings["state.memory-limit"],
    )


def options_of(record: JobRecord, mode: Mode) -> JobOptions:
    """With those that mean nothing to a bare query."""
    settings = Settings(record.settings)
    ratio = None if record.is_insert_values else settings["on-error.max-ratio"]
    return replace(
        job_options(settings, mode), max_reject_ratio=ratio, replay_until=record.replay_until, public_name=record.name
    )


def wording_for(label: str) -> Wording:
    return Wording(
        rejected=lambda count: f"rejected {counted(count, 'row')}; see SELECT * FROM sys.rejects",
        unmatched=lambda count: f"{counted(count, 'row')} found no match in a temporal join",
        failed=partial(_explained, label),
    )


def _explained(label: str, fault: Exception) -> Exception:
    if not isinstance(fault, Error):
        return fault
    advice = (
        "\nTo continue without those messages: SET 'on-expired' = 'skip'" if isinstance(fault, DataLossError) else ""
    )
    explained = JobError(f"{label} {'is paused' if isinstance(fault, PauseError) else 'failed'}: {fault}{advice}")
    explained.__cause__ = fault
    return explained
