"""Copies the database's internal topics forward before they expire, whether or not their jobs are running."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rsqldb_storage.brokers.rocketmq.groups import ConsumerOffsets
from rsqldb_storage.brokers.rocketmq.internal_topics import InternalTopic
from rsqldb_storage.brokers.rocketmq.pulls import Puller
from rsqldb_storage.brokers.rocketmq.remoting.client import RemotingClient
from rsqldb_storage.brokers.rocketmq.routes import Routes
from rsqldb_storage.brokers.rocketmq.topics import Topics
from rsqldb_storage.errors import BrokerDownError, StorageError, UnknownTopicError

_ROUND_EVERY_S = 300

_log = logging.getLogger(__name__)


class InternalTopicRefresher:
    """A background task for all internal topics of one namespace. It starts when the first of them is used."""

    def __init__(
        self, client: RemotingClient, puller: Puller, groups: ConsumerOffsets, routes: Routes, topics: Topics
    ) -> None:
        self._client, self._puller, self._groups, self._routes, self._topics = client, puller, groups, routes, topics
        self._own: dict[str, InternalTopic] = {}
        self._stopped, self._started, self._copying = threading.Event(), threading.Lock(), threading.Lock()

    def topic(self, name: str) -> InternalTopic:
        route, own = self._routes.get(name), self._own.get(name)
        if own is None or own.route is not route:
            own = self._own[name] = InternalTopic(self._client, self._puller, self._groups, self._topics, route)
        if self._started.acquire(blocking=False):
            namespace = name[: name.find("-", len(self._client.own_prefix)) + 1] or name
            threading.Thread(target=self._run, args=[namespace], name="rsqldb RocketMQ keeper", daemon=True).start()
        return own

    def copy_what_is_due(self, prefix: str) -> None:
        due = []
        for name in self._topics.names():
            with _reported(f"topic '{name}'"):
                if name.startswith(prefix) and not self._stopped.is_set() and (own := self.topic(name)).is_due():
                    due.append((name, own))
        with self._copying:
            for name, own in () if self._stopped.is_set() else due:
                with _reported(f"topic '{name}'"):
                    own.make_copy()

    def stop(self) -> None:
        with self._copying:  # Or a database that is only ever open for a moment would never finish a copy.
            self._stopped.set()

    def _run(self, prefix: str) -> None:
        while not self._stopped.is_set():
            with _reported("the database's own topics"):
                self.copy_what_is_due(prefix)
            self._stopped.wait(_ROUND_EVERY_S)
        self._client.close()


@contextmanager
def _reported(what: str) -> Iterator[None]:
    try:
        yield
    except (BrokerDownError, UnknownTopicError):
        pass  # The next round comes long before anything expires.
    except StorageError as error:
        _log.warning("%s cannot be kept from expiring: %s", what, error)
