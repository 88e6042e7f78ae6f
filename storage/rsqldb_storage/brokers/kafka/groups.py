"""Reads and commits the offsets of consumer groups, through consumers that never join them.

The admin client has calls for this, but can hang or abort the process when their coordinator is away.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from confluent_kafka import Consumer, TopicPartition

from rsqldb_storage.brokers.kafka.clients import Clients

_MAX_IDLE = 16
_POLL_S = 0.002


class GroupOffsets:
    """The offsets of consumer groups.

    Calls are retried, as a coordinator refuses them until it has loaded its groups.
    """

    def __init__(self, clients: Clients) -> None:
        self._clients = clients
        self._lock = threading.Lock()
        self._idle: dict[str, tuple[Any, list[Any]]] = {}  # A consumer, and the answers to its commits.

    def fetch(self, group: str, topic: str, partitions: int) -> list[Any]:
        """The group's committed offsets, once no open transaction is about to change them."""
        return self._clients.persist(lambda: self._fetch(group, topic, partitions))

    def commit(self, group: str, topic: str, offsets: Mapping[int, int]) -> None:
        self._clients.persist(lambda: self._commit(group, topic, offsets))

    def close(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, {}
        for consumer, _ in idle.values():
            consumer.close()

    def _fetch(self, group: str, topic: str, partitions: int) -> list[Any]:
        doing = f"give the offsets of group '{group}'"
        with self._consumer(group, topic, doing) as (consumer, _):
            asked = [TopicPartition(topic, partition) for partition in range(partitions)]
            places = self._checked(doing, consumer.committed(asked, self._clients.broker_config.timeout_s))
        return [place for place in places if place.offset >= 0]

    def _commit(self, group: str, topic: str, offsets: Mapping[int, int]) -> None:
        """Commits asynchronously and waits here, because the client's synchronous commit has no time limit."""
        doing, began_s = f"commit the offsets of group '{group}'", time.monotonic()
        with self._consumer(group, topic, doing) as (consumer, answers):
            consumer.commit(offsets=[TopicPartition(topic, *pair) for pair in offsets.items()], asynchronous=True)
            while not answers:
                consumer.poll(_POLL_S)
                if time.monotonic() - began_s > self._clients.broker_config.timeout_s:
                    raise self._clients.silence()
            error, places = answers.pop()
            if error is not None:
                raise self._clients.explain(error, doing)
            self._checked(doing, places)

    def _checked(self, doing: str, places: list[Any]) -> list[Any]:
        for place in places:
            if place.error is not None:
                raise self._clients.explain(place.error, doing)
        return places

    @contextmanager
    def _consumer(self, group: str, topic: str, doing: str) -> Iterator[tuple[Any, list[Any]]]:
        with self._lock:
            kept = self._idle.pop(group, None)
        consumer, answers = kept or self._open(group)
        try:
            with self._clients.explaining(doing):
                if kept is None:  # Once connected, it looks for the coordinator at once.
                    consumer.list_topics(topic, self._clients.broker_config.timeout_s)
                yield consumer, answers
        except BaseException:  # Closing waits for what is unanswered.
            threading.Thread(target=consumer.close, name="rsqldb Kafka consumer's end", daemon=True).start()
            raise
        with self._lock:
            is_own = group.startswith(self._clients.broker_config.own_prefix)  # A writer asks once.
            if not is_own and group not in self._idle and len(self._idle) < _MAX_IDLE:
                self._idle[group] = consumer, answers
                return
        consumer.close()

    def _open(self, group: str) -> tuple[Any, list[Any]]:
        answers: list[Any] = []
        fixed = {
            "group.id": group,
            "enable.auto.commit": False,
            "isolation.level": "read_committed",
            "on_commit": lambda error, places: answers.append((error, places)),
        }
        return self._clients.make(Consumer, fixed), answers
