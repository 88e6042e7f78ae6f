"""Tells the readers of a job's sinks to wait for its watermark, from when it is stored until it is dropped."""

from rsqldb.jobs.record import JobRecord
from rsqldb.sql import planner
from rsqldb_engine.connectors.watermark_log import announce_writer, release_writer
from rsqldb_storage.protocol import JobStore


def update_writers(store: JobStore, old: JobRecord | None, new: JobRecord | None) -> None:
    """Call it when a job is made, changed or dropped."""
    if old and new and old.plan == new.plan:
        return
    before, after = _time_columns(old), _time_columns(new)
    for topic, sinks in after.items():
        for rank, columns in enumerate(sinks):
            if new and (columns or any(before.get(topic, ()))):
                announce_writer(store, topic, new.name, rank, columns)
    for topic, sinks in before.items():
        if old and any(sinks):
            release_writer(store, topic, old.name, len(after.get(topic, ())))


def _time_columns(record: JobRecord | None) -> dict[str, list[list[str]]]:
    return planner.unpack(record.plan).time_columns if record and record.plan and not record.is_insert_values else {}
