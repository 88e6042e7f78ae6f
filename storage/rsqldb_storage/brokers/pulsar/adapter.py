"""The `Broker` implementation for Pulsar."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rsqldb_storage.adapter import Bounds, FetchResult
from rsqldb_storage.brokers.broker import TopicMetadata
from rsqldb_storage.brokers.pulsar import offsets as ids
from rsqldb_storage.brokers.pulsar.admin import ConflictError, PulsarAdmin
from rsqldb_storage.brokers.pulsar.client import PulsarClient
from rsqldb_storage.brokers.pulsar.ledgers import UNUSED, Ledgers
from rsqldb_storage.brokers.pulsar.options import Options
from rsqldb_storage.brokers.pulsar.reading import IdleReaders, PulsarReader, committed_end
from rsqldb_storage.brokers.pulsar.subscriptions import Subscriptions, is_group
from rsqldb_storage.brokers.pulsar.writing import JobLocks, TopicWriter, job_of
from rsqldb_storage.errors import AccessError, ExpiredError, FencedError, SettingError, UnknownTopicError
from rsqldb_storage.messages import Messages, ProducerSequence
from rsqldb_storage.settings import TopicConfig

# The broker's default, less room for a message's metadata. Only a super user could ask for the true limit.
_MAX_MESSAGE_BYTES = (5 << 20) - (16 << 10)
_PARTITIONS_KEPT_S = 1
_POLICY_WAIT_S = 3  # A topic's new policy reaches the broker a moment after it was set.


class PulsarBroker:
    """A Pulsar cluster as a `Broker`."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._where = f"Pulsar at {options.service_url}"
        self._admin = PulsarAdmin(options)
        self._client = PulsarClient(options)
        self._subscriptions = Subscriptions(self._admin)
        self._readers = IdleReaders()
        self._locks = JobLocks(self._client)
        self._writers: dict[tuple[str, str | None], TopicWriter] = {}
        self._known_partitions: dict[str, tuple[float, list[str]]] = {}
        self._settled_ends: dict[str, int] = {}
        self._deduplicated: set[str] = set()  # The topics for which this client has turned deduplication on.

    def topics(self) -> list[str]:
        full_names = self._admin.call("GET", "") + self._admin.call("GET", "partitioned")
        names = {re.sub(r"-partition-[0-9]+$", "", name.rpartition("/")[2]) for name in full_names}
        return sorted(name for name in names if not name.startswith("__"))

    def describe(self, topic: str) -> TopicMetadata | None:
        self._known_partitions.pop(topic, None)
        try:
            return TopicMetadata("", TopicConfig(len(self._partitions(topic)), max_message_bytes=_MAX_MESSAGE_BYTES))
        except UnknownTopicError:
            return None

    def create_topic(self, topic: str, config: TopicConfig) -> None:
        try:
            self._admin.call("PUT", f"{topic}/partitions", config.shards)
        except ConflictError:
            return
        with suppress(AccessError, SettingError):  # The broker may have it on anyway. A write checks.
            self._admin.call("POST", f"{topic}/deduplicationEnabled", True)
            self._deduplicated.add(topic)
        if (config.retention_ms, config.retention_bytes) != (None, None):
            self._set_retention(topic, config)

    def alter_topic(self, topic: str, old: TopicConfig, new: TopicConfig) -> None:
        changed = {name for name, value in vars(new).items() if value != getattr(old, name)}
        if others := changed - {"shards", "retention_ms", "retention_bytes"}:
            raise SettingError(f"on {self._where}, set {', '.join(sorted(others))} with pulsar-admin")
        if "shards" in changed:
            if self._partitions(topic) == [topic]:
                raise SettingError(f"topic '{topic}' on {self._where} is not partitioned, so it cannot grow")
            self._admin.call("POST", f"{topic}/partitions", new.shards)
            self._known_partitions.pop(topic, None)
        if changed - {"shards"}:
            self._set_retention(topic, new)

    def delete_topic(self, topic: str) -> None:
        partitions = self._partitions(topic)
        for _, writer in [key for key in list(self._writers) if key[0] == topic]:
            self.end_writer(topic, writer)
        for partition in partitions:
            self._readers.close(partition)
        self._admin.call("DELETE", f"{topic}{'' if partitions == [topic] else '/partitions'}?force=true")
        self._known_partitions.pop(topic, None)

    def bounds(self, topic: str) -> list[Bounds]:
        return [self._committed_bounds(partition) for partition in self._partitions(topic)]

    def read(
        self,
        topic: str,
        shard: int,
        offset: int,
        end_offset: int,
        max_messages: int,
        max_bytes: int,
        lean: bool = False,
    ) -> FetchResult:
        partition = self._partition(topic, shard)
        with self._client.errors(partition):
            reader = self._readers.take(partition, offset) or PulsarReader(self._client, partition, offset)
            try:
                page = reader.read(end_offset, max_messages, max_bytes, lambda: self._is_settled(partition))
                # A reader skips deleted ledgers silently.
                has_left_ledger = page.next_offset // ids.LEDGER != offset // ids.LEDGER
                if has_left_ledger and (ledgers := self._ledgers(partition)).has_lost(offset):
                    raise ExpiredError(topic, shard, offset, ledgers.bounds.first_offset)
            except BaseException:
                reader.close()
                raise
        self._readers.put(reader)
        return page

    def offset_for_time(self, topic: str, shard: int, time_ms: int) -> int:
        partition = self._partition(topic, shard)
        first, end = self._committed_bounds(partition)
        if first == end:
            return end
        found = self._admin.call("GET", f"{partition}/messageid/{max(time_ms, 0)}")
        return end if found is None else min(max(ids.of_entry(found["ledgerId"], max(found["entryId"], 0)), first), end)

    def check_sink(self, topic: str) -> None:
        if self._options.exactly_once:
            with suppress(UnknownTopicError):  # A partition that nobody has used yet. A write checks again.
                self._require_deduplication(topic, self._partition(topic, 0))

    def write(
        self, topic: str, messages: Messages, shard: int | None, stamp: ProducerSequence | None
    ) -> dict[int, range]:
        partitions = self._partitions(topic)
        name = None if stamp is None else stamp.writer
        writer = self._writers.setdefault((topic, name), TopicWriter(self._client, name))
        with writer.lock, self._client.errors(topic):
            if stamp is not None:
                if stamp.epoch < writer.epoch:
                    raise FencedError(f"a newer run of this job is writing to '{topic}' on {self._where}")
                writer.epoch, writer.locked_partition = stamp.epoch, partitions[0]
                self._locks.hold(partitions[0], stamp.writer)
                if not writer.is_open and self._options.exactly_once:
                    self._require_deduplication(topic, partitions[0])
            try:
                return writer.write(partitions, messages, shard, stamp)
            except BaseException:
                writer.close()
                raise

    def end_writer(self, topic: str, writer: str | None) -> None:
        """Lets another copy of its job write, unless the job has a further sink on the topic."""
        if (ended := self._writers.pop((topic, writer), None)) is None:
            return
        with ended.lock:
            ended.close()
        jobs = {job_of(name) for other_topic, name in list(self._writers) if name and other_topic == topic}
        if writer and ended.locked_partition and job_of(writer) not in jobs:
            self._locks.release(ended.locked_partition, writer)

    def last_stamp(self, topic: str, shard: int, writer: str) -> ProducerSequence | None:
        raise SettingError(f"{self._where} cannot hold a job's own topics")

    def trim(self, topic: str, shard: int, offset: int) -> None:
        raise SettingError(f"{self._where} deletes messages only by its own policies")

    def commit_offsets(self, group: str, topic: str, offsets: Mapping[int, int | None]) -> None:
        for shard, offset in offsets.items():
            if offset is None:
                self._subscriptions.forget(self._partition(topic, shard), group)
            else:
                self._subscriptions.commit(self._partition(topic, shard), group, offset)

    def group_offsets(self, group: str, topic: str) -> dict[int, int]:
        partitions = enumerate(map(self._ledgers, self._partitions(topic)))
        return {
            shard: min(max(each.subscriptions[group], each.bounds.first_offset), each.bounds.next_offset)
            for shard, each in partitions
            if group in each.subscriptions
        }

    def groups(self, topic: str) -> list[str]:
        return sorted(filter(is_group, self._admin.call("GET", f"{topic}/subscriptions")))

    def close(self) -> None:
        self._client.close()
        self._admin.close()

    def _partitions(self, topic: str) -> list[str]:
        """The names of the partitions, each of which Pulsar treats as a topic."""
        asked_at, partitions = self._known_partitions.get(topic, (0, []))
        if not partitions or time.monotonic() - asked_at > _PARTITIONS_KEPT_S:
            if not (count := self._admin.call("GET", f"{topic}/partitions")["partitions"]):
                self._admin.call("GET", f"{topic}/internalStats")  # Older brokers also say 0 if there is no topic.
            partitions = [f"{topic}-partition-{number}" for number in range(count)] or [topic]
            self._known_partitions[topic] = time.monotonic(), partitions
        return partitions

    def _partition(self, topic: str, shard: int) -> str:
        partitions = self._partitions(topic)
        if not 0 <= shard < len(partitions):
            raise SettingError(f"topic '{topic}' on {self._where} has no partition {shard}")
        return partitions[shard]

    def _ledgers(self, partition: str) -> Ledgers:
        try:
            return Ledgers.of(self._admin.call("GET", f"{partition}/internalStats"))
        except UnknownTopicError:
            return UNUSED

    def _committed_bounds(self, partition: str) -> Bounds:
        first, end = self._ledgers(partition).bounds
        known_end = min(max(self._settled_ends.get(partition, first), first), end)
        if known_end < end:
            if not self._is_settled(partition):
                with self._client.errors(partition):
                    end = committed_end(self._client, partition, known_end)
            self._settled_ends[partition] = end
        return Bounds(first, end)

    def _is_settled(self, partition: str) -> bool:
        return not self._stats(partition).get("ongoingTxnCount")

    def _stats(self, partition: str) -> Any:
        return self._admin.call("GET", f"{partition}/stats?excludePublishers=true&excludeConsumers=true")

    def _require_deduplication(self, topic: str, partition: str) -> None:
        deadline = time.monotonic() + _POLICY_WAIT_S + self._options.timeout_s * (topic in self._deduplicated)
        while self._stats(partition)["deduplicationStatus"] != "Enabled":
            if time.monotonic() > deadline:
                raise SettingError(
                    f"topic '{topic}' on {self._where} has deduplication off, so a crash could repeat messages; run "
                    f"pulsar-admin namespaces set-deduplication {self._options.split(topic)[0]} --enable, "
                    "or set 'sink.delivery-guarantee' = 'at-least-once'"
                )
            time.sleep(0.1)

    def _set_retention(self, topic: str, config: TopicConfig) -> None:
        """Pulsar counts whole minutes and mebibytes, with -1 for no limit."""
        minutes = -1 if config.retention_ms is None else max(-(-config.retention_ms // 60_000), 1)
        mebibytes = -1 if config.retention_bytes is None else max(-(-config.retention_bytes // 2**20), 1)
        self._admin.call(
            "POST", f"{topic}/retention", {"retentionTimeInMinutes": minutes, "retentionSizeInMB": mebibytes}
        )
