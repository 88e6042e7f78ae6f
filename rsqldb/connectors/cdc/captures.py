"""A database's running captures, one for each slot."""

import hashlib
import logging
import threading
from collections.abc import Iterator
from contextlib import closing
from functools import partial

from rsqldb.connectors.cdc import options
from rsqldb.connectors.cdc.capture import Capture, Subscription
from rsqldb.connectors.cdc.log import LogSettings, open_log
from rsqldb.connectors.cdc.topic import ChangeTopic
from rsqldb.connectors.common.services import ConnectorServices, Gauge
from rsqldb.connectors.spi import ConnectorContext, Table
from rsqldb.sql.ir.connector_descriptor import connector_name
from rsqldb_storage.errors import Error

_log = logging.getLogger("rsqldb.jobs")


class Captures:
    """A capture starts when one of its tables is first read, and goes on while the database is open."""

    def __init__(self, services: ConnectorServices) -> None:
        self._services = services
        self._captures: dict[str, Capture] = {}
        self._lock = threading.Lock()

    def subscribe(self, table: Table, context: ConnectorContext, subscription: Subscription) -> Capture:
        with self._lock:
            capture = self._started(table, context)
            capture.subscribe(subscription, self._settings(table, context, capture.topic))
        return capture

    def resume(self, table: Table, context: ConnectorContext) -> None:
        with self._lock:
            if context.store.has_topic(options.topic_of(table)):
                self._started(table, context)

    def release(self, table: Table, context: ConnectorContext) -> None:
        topic = ChangeTopic(context.store, options.topic_of(table))
        with self._lock:
            capture = self._captures.get(topic.name)
            if self._keys_in_use(topic.name) or (capture and capture.subscriptions):
                if capture:
                    capture.prune()
            elif capture:
                self._captures.pop(topic.name).close()
                _drop(topic, capture.settings)
            elif context.store.has_topic(topic.name):
                _drop(topic, self._settings(table, context, topic))

    def gauges(self) -> Iterator[Gauge]:
        for capture in self._captures.copy().values():
            labels = {"source": capture.settings.address.origin, "slot": capture.settings.slot}
            yield Gauge("rsqldb_cdc_lag_bytes", "The log that the source must keep for us.", labels, capture.lag_bytes)
            yield Gauge("rsqldb_cdc_connected", "1 while the source's log is read.", labels, capture.is_streaming)

    def close(self) -> None:
        """What only temporary tables have used is dropped, as nothing would ever read it again."""
        with self._lock:
            captures, self._captures = self._captures, {}
        for name, capture in captures.items():
            capture.close()
            try:
                if not (self._services.persistent and self._keys_in_use(name)):
                    _drop(capture.topic, capture.settings)
            except Error as error:
                _log.warning("%s", error)

    def _started(self, table: Table, context: ConnectorContext) -> Capture:
        if (name := options.topic_of(table)) not in self._captures:
            topic = ChangeTopic(context.store, name)
            topic.open()
            settings = self._settings(table, context, topic)
            self._captures[name] = Capture(topic, settings, partial(self._keys_in_use, name))
        return self._captures[name]

    def _settings(self, table: Table, context: ConnectorContext, topic: ChangeTopic) -> LogSettings:
        """A database in memory must not take the place of one that lasts, so its slot gets a name of its own."""
        address, slot = options.target_of(table, context).address, options.first_of(table, options.SLOT)
        is_temporary, own = not self._services.persistent, hashlib.sha256(topic.id.encode()).hexdigest()[:12]
        if slot is None or is_temporary or address.dialect == "mysql":
            slot = f"{(slot or 'rsqldb')[:50]}_{own}"
        return LogSettings(address, slot, options.first_of(table, options.PUBLICATION), is_temporary)

    def _keys_in_use(self, topic: str) -> set[str]:
        tables = (table for table in self._services.tables_in_use() if connector_name(table) in options.DIALECTS)
        return {options.key_of(table) for table in tables if options.topic_of(table) == topic}


def _drop(topic: ChangeTopic, settings: LogSettings) -> None:
    topic.store.drop_topic(topic.name, missing_ok=True)
    if settings.address.dialect != "postgresql":
        return
    try:
        with closing(open_log(settings)) as log:
            log.drop()
    except Error as error:
        if not settings.is_temporary:
            advice = f"run SELECT pg_drop_replication_slot('{settings.slot}') there, or it will fill the disk"
            raise Error(f"the slot {settings.slot} could not be dropped: {error}; {advice}") from None
