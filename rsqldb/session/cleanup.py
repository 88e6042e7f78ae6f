"""Deletes the rows and the state that replaced, dropped and half-built results leave behind."""

import logging
import re
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from rsqldb.catalog.catalog import CatalogEntry
from rsqldb.common.metadata_table import MetadataTable
from rsqldb.connectors.topic import VIEW_TOPIC_PREFIX
from rsqldb.jobs import lineage
from rsqldb.jobs.controller import JobController
from rsqldb.session.query import RunningQueries
from rsqldb.sql.ir.relations import Table
from rsqldb.sql.ir.table_options import topic_of
from rsqldb_engine.connectors.topic.result_headers import upsert_marker
from rsqldb_engine.connectors.topic.table_start import start_topic
from rsqldb_engine.connectors.watermark_log import watermark_topic
from rsqldb_engine.runtime.log.step_log import log_topic
from rsqldb_storage.errors import Error
from rsqldb_storage.protocol import DatabaseStore

TOKEN_DIGITS = 12
_STATE_OF_A_BUILD = re.compile(rf"{re.escape(log_topic(''))}(.*~[0-9a-f]{{{TOKEN_DIGITS}}})")

_log = logging.getLogger("rsqldb.jobs")


def drop_topic(store: DatabaseStore, topic: str) -> None:
    """With the internal topics that describe it."""
    described_by = [watermark_topic(topic), *([upsert_marker(store, topic)] if store.has_topic(topic) else [])]
    for name in (topic, *described_by):
        store.drop_topic(name, missing_ok=True)


class Cleanup:
    """An internal topic is garbage once no table, job, query or running script refers to it."""

    def __init__(
        self, store: DatabaseStore, catalog: MetadataTable[CatalogEntry], jobs: JobController, queries: RunningQueries
    ) -> None:
        self._store = store
        self._catalog = catalog
        self._jobs = jobs
        self._queries = queries
        self._reserved: list[str] = []
        self._candidates: set[str] = set()
        self._lock = threading.Lock()

    @contextmanager
    def reserving(self, topics: Collection[str]) -> Iterator[None]:
        """For topics that a script may create before any record refers to them."""
        with self._lock:
            self._reserved += topics
        try:
            yield
        finally:
            with self._lock:
                for topic in topics:
                    self._reserved.remove(topic)
            self.collect(topics)

    def collect(self, candidates: Collection[str]) -> None:
        """On a store of its own, it also finds what a crash has left. Other processes may be using a broker's."""
        with self._lock:
            self._candidates.update(candidates)
            try:
                if not self._store.keeps_jobs:
                    self._candidates.update(topic.name for topic in self._store.topics(internal=True))
                self._candidates = set(filter(_is_collected, self._candidates)) - self._in_use()
                for topic in self._candidates - {topic for query in self._queries.of() for topic in query.topics}:
                    if build := _STATE_OF_A_BUILD.fullmatch(topic):
                        self._jobs.forget_state(build[1])
                    else:
                        drop_topic(self._store, topic)
                    self._candidates.remove(topic)
            except Error as error:
                _log.warning("what a changed view has left behind will be deleted later: %s", error)

    def _in_use(self) -> set[str]:
        jobs = list(self._jobs.records.values())
        tables = [entry.relation for entry in self._catalog.records.values() if isinstance(entry.relation, Table)]
        tables += [table for job in jobs for side in lineage.tables_of(job) for table in side]
        return {
            *self._reserved,
            *(log_topic(job.state_key) for job in jobs),
            *(topic for table in tables for topic in internal_topics(table)),
        }


def internal_topics(table: Table) -> list[str]:
    """Those that last as long as the table."""
    if table.view_key is not None:
        return [str(topic_of(table))]
    return [start_topic(table.storage)] if table.storage else []


def _is_collected(topic: str) -> bool:
    return topic.startswith((VIEW_TOPIC_PREFIX, start_topic(""))) or bool(_STATE_OF_A_BUILD.fullmatch(topic))
