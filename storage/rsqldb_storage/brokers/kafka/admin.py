"""Kafka's topics, offsets and groups, through its admin client."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from contextlib import suppress
from typing import Any

from confluent_kafka import (
    ConsumerGroupTopicPartitions,
    IsolationLevel,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    OffsetSpec,
    ResourceType,
)
from confluent_kafka.cimpl import NewPartitions, NewTopic

from rsqldb_storage.brokers.kafka.clients import Clients
from rsqldb_storage.errors import AccessError, BrokerDownError, UnknownTopicError

_LOOK_S = 0.1
_GLANCE_S = 0.5


class Admin:
    def __init__(self, clients: Clients) -> None:
        self._clients = clients
        self._timeout_s = clients.link.timeout_s
        self._lock = threading.Lock()
        self._client: Any = None
        self._has_coordinator = False

    def close(self) -> None:
        """Calls under way keep their client. The next makes a new one, which knows nothing that is out of date."""
        self._client, self._has_coordinator = None, False

    def topics(self) -> list[str]:
        self._ask("describe its cluster", lambda admin: {"": admin.describe_cluster(request_timeout=self._timeout_s)})
        with self._clients.explaining("list its topics"):
            return list(self._connected().list_topics(timeout=self._timeout_s).topics)

    def describe(self, topic: str) -> tuple[str, int] | None:
        """Its id, and how many partitions it has."""
        try:
            [found] = self._call(f"describe topic '{topic}'", "describe_topics", TopicCollection([topic]))
        except UnknownTopicError:
            return None
        return str(found.topic_id), len(found.partitions)

    def settings(self, topic: str) -> dict[str, str]:
        """None are known where the user may not see them."""
        with suppress(AccessError):
            asked = [ConfigResource(ResourceType.TOPIC, topic)]
            [entries] = self._call(f"describe topic '{topic}'", "describe_configs", asked)
            return {name: entry.value for name, entry in entries.items()}
        return {}

    def create(self, topic: str, partitions: int, settings: Mapping[str, str]) -> None:
        new = NewTopic(topic, partitions, -1, config=dict(settings))
        self._call(f"create topic '{topic}'", "create_topics", [new], harmless=KafkaError.TOPIC_ALREADY_EXISTS)

    def add_partitions(self, topic: str, total: int) -> None:
        self._call(f"add partitions to topic '{topic}'", "create_partitions", [NewPartitions(topic, total)])

    def change(self, topic: str, settings: Mapping[str, str]) -> None:
        entries = [ConfigEntry(*pair, incremental_operation=AlterConfigOpType.SET) for pair in settings.items()]
        resource = ConfigResource(ResourceType.TOPIC, topic, incremental_configs=entries)
        self._call(f"change topic '{topic}'", "incremental_alter_configs", [resource])

    def delete(self, topic: str) -> None:
        self._call(f"delete topic '{topic}'", "delete_topics", [topic])

    def trim(self, topic: str, partition: int, offset: int) -> None:
        self._call(f"trim topic '{topic}'", "delete_records", [TopicPartition(topic, partition, offset)])

    def firsts_and_ends(self, topic: str, partitions: int) -> list[list[int]]:
        specs = OffsetSpec.earliest(), OffsetSpec.latest()  # type: ignore[no-untyped-call]
        return self._offsets(topic, range(partitions), *specs)

    def offset_for_time(self, topic: str, partition: int, time_ms: int) -> int | None:
        [[offset]] = self._offsets(topic, range(partition, partition + 1), OffsetSpec.for_timestamp(max(time_ms, 0)))
        return None if offset < 0 else offset

    def _offsets(self, topic: str, partitions: range, *specs: Any) -> list[list[int]]:
        """For each `OffsetSpec`, that of each partition among committed messages. They are asked for side by side."""

        def ask(admin: Any) -> dict[Any, Any]:
            futures: dict[Any, Any] = {}
            for rank, spec in enumerate(specs):
                asked = {TopicPartition(topic, partition): spec for partition in partitions}
                answers = admin.list_offsets(
                    asked, isolation_level=IsolationLevel.READ_COMMITTED, request_timeout=self._timeout_s
                )
                futures |= {(rank, place.partition): answers[place] for place in asked}
            return futures

        try:
            found = [answer.offset for answer in self._ask(f"give the offsets of topic '{topic}'", ask)]
        except UnknownTopicError as error:  # A broker that is starting, or has yet to hear of a new partition.
            raise BrokerDownError(str(error)) from None
        return [found[start : start + len(partitions)] for start in range(0, len(found), len(partitions))]

    def groups(self) -> list[str]:
        [listed] = self._ask(
            "list its groups", lambda admin: {"": admin.list_consumer_groups(request_timeout=self._timeout_s)}
        )
        return [group.group_id for group in listed.valid]

    def group_offsets(self, group: str, *, stable: bool = False) -> list[Any]:
        """In all topics."""
        self._await_coordinator(group)
        asked = [ConsumerGroupTopicPartitions(group)]
        doing = f"give the offsets of group '{group}'"
        [found] = self._call(doing, "list_consumer_group_offsets", asked, require_stable=stable)
        return [place for place in self._checked(doing, found.topic_partitions or []) if place.offset >= 0]

    def commit(self, group: str, places: list[TopicPartition]) -> None:
        self._await_coordinator(group)
        doing = f"commit the offsets of group '{group}'"
        [answer] = self._call(doing, "alter_consumer_group_offsets", [ConsumerGroupTopicPartitions(group, places)])
        self._checked(doing, answer.topic_partitions)

    def delete_group(self, group: str) -> None:
        doing = f"delete group '{group}'"
        self._call(doing, "delete_consumer_groups", [group], harmless=KafkaError.GROUP_ID_NOT_FOUND)

    def _await_coordinator(self, group: str) -> None:
        """A new cluster has none until it is asked. The client would wait out its time, and not ask again."""
        deadline_s = time.monotonic() + self._timeout_s / 2
        while not self._has_coordinator and time.monotonic() < deadline_s:
            admin, asked = self._connected(), [ConsumerGroupTopicPartitions(group)]
            try:
                admin.list_consumer_group_offsets(asked, request_timeout=_GLANCE_S)[group].result(2 * _GLANCE_S)
            except KafkaException as fault:
                self._has_coordinator = fault.args[0].code() != KafkaError._TIMED_OUT
            except TimeoutError:
                continue
            else:
                self._has_coordinator = True

    def _checked(self, doing: str, places: list[Any]) -> list[Any]:
        for place in places:
            if place.error is not None:
                raise self._clients.explain(place.error, doing)
        return places

    def _connected(self) -> Any:
        with self._lock:
            client = self._client = self._clients.make(AdminClient) if self._client is None else self._client
            return client

    def _call(self, doing: str, method: str, subject: Any, harmless: int | None = None, **named: Any) -> list[Any]:
        named["request_timeout"] = self._timeout_s
        return self._ask(doing, lambda admin: getattr(admin, method)(subject, **named), harmless)

    def _ask(self, doing: str, ask: Callable[[Any], Mapping[Any, Any]], harmless: int | None = None) -> list[Any]:
        """The admin client does not retry, as when a leader or a coordinator moves."""
        began_s, pause_s = time.monotonic(), 0.01
        while True:
            try:
                return self._await(ask, began_s)
            except KafkaException as fault:
                if fault.args[0].code() == harmless:
                    return []
                error = self._clients.explain(fault.args[0], doing)
            if not isinstance(error, BrokerDownError):
                raise error
            if time.monotonic() + pause_s > began_s + self._timeout_s:
                self.close()
                raise error
            time.sleep(pause_s)
            pause_s = min(pause_s * 2, 0.5)

    def _await(self, ask: Callable[[Any], Mapping[Any, Any]], began_s: float) -> list[Any]:
        admin = self._connected()
        futures = list(ask(admin).values())
        while wait(futures, _LOOK_S).not_done:
            admin.poll(0)  # It hands over the faults of connections only when asked.
            self._clients.check_login(began_s)
            if time.monotonic() - began_s > self._timeout_s + _LOOK_S:
                raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
        return [future.result() for future in futures]
