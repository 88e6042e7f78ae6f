"""Changes the catalog and the jobs' records together, so that a crash leaves all of a statement or none.

The two are topics of their own. A change to both is first written whole to a third. Whoever opens the database and
finds it there applies what is missing in memory, and the next statement makes that durable.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rsqldb.catalog.catalog import STORED_CLASSES, CatalogEntry
from rsqldb.common.metadata_table import MetadataTable
from rsqldb.common.serde import stored
from rsqldb.connectors.file_access import FileAccess
from rsqldb.jobs.record import JobRecord
from rsqldb_storage.errors import Error
from rsqldb_storage.protocol import JobStore

_KEY = "change"

_log = logging.getLogger("rsqldb.jobs")


@dataclass
class Change:
    """What one statement stores. None deletes."""

    catalog: dict[str, CatalogEntry | None] = field(default_factory=dict)
    jobs: dict[str, JobRecord | None] = field(default_factory=dict)
    """Each takes the place of any job of its name, which is stopped."""
    job_updates: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    """New values for some fields of jobs that go on as they are."""
    preparations: list[Callable[[], object]] = field(default_factory=list)
    """They run once the old jobs have stopped, and must do no harm if the change is then not stored."""


@stored("Change")
@dataclass(frozen=True)
class _Intent:
    """For each key, its record before and after."""

    catalog: Mapping[str, tuple[CatalogEntry | None, CatalogEntry | None]]
    jobs: Mapping[str, tuple[JobRecord | None, JobRecord | None]]


class ChangeLog:
    """Its caller lets one thread at a time write jobs' records."""

    def __init__(
        self, store: JobStore | None, catalog: MetadataTable[CatalogEntry], jobs: MetadataTable[JobRecord]
    ) -> None:
        self._catalog = catalog
        self._jobs = jobs
        self._intents: MetadataTable[_Intent] = MetadataTable(
            store, "sys.changes", [_Intent, JobRecord, FileAccess, *STORED_CLASSES]
        )
        self._apply_in_memory()

    def commit(self, catalog: Mapping[str, CatalogEntry | None], jobs: Mapping[str, JobRecord | None]) -> None:
        self.finish()
        if not (catalog and jobs):
            self._catalog.write(catalog)
            self._jobs.write(jobs)
            return
        intent = _Intent(
            {key: (self._catalog.records.get(key), entry) for key, entry in catalog.items()},
            {name: (self._jobs.records.get(name), job) for name, job in jobs.items()},
        )
        try:
            self._intents.write({_KEY: intent})
        finally:
            self._apply_in_memory()
        try:
            self.finish()
        except Error as error:
            _log.warning("a change is stored, but will be completed only by the next statement: %s", error)

    def finish(self) -> None:
        if intent := self._intents.records.get(_KEY):
            self._catalog.rewrite(intent.catalog)
            self._jobs.rewrite(intent.jobs)
            self._intents.write({_KEY: None})

    def _apply_in_memory(self) -> None:
        if intent := self._intents.records.get(_KEY):
            self._jobs.write(_missing(intent.jobs, self._jobs.records), lasting=False)
            self._catalog.write(_missing(intent.catalog, self._catalog.records), lasting=False)


def _missing(changes: Mapping[str, tuple[Any, Any]], records: Mapping[str, Any]) -> dict[str, Any]:
    """A job's record that differs from both was written after the change, as the job ran."""
    return {key: after for key, (before, after) in changes.items() if records.get(key) == before}
