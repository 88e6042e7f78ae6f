"""Retention, compaction and the limits on disk usage."""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rsqldb_storage.adapter import Adapter, ShardState
from rsqldb_storage.common.disk import Disk, explain
from rsqldb_storage.errors import StorageError, UnavailableError
from rsqldb_storage.local.replica.role import Role
from rsqldb_storage.local.tombstones import TombstoneCheck
from rsqldb_storage.local.topic_registry import Topic
from rsqldb_storage.settings import DAY_MS, JOURNAL, MAX_MESSAGE_BYTES, StoreConfig

logger = logging.getLogger("rsqldb.storage")

HOLD_PREFIX = "hold\n"  # Holds are kept as groups' offsets, under names that no group can have.

_NOTICE_RATIO = 0.8  # A holder is warned when its input has used this much of the retention.
_COMPACT_GROWTH = 1.5
_METADATA_BYTES = 64 << 10
_SMALL_BITS = 16  # A shard under 64 KiB is not worth compacting as the store closes, nor ever if it is our own.
_SHED_RATIO = 0.8  # What is kept of a shard in each round of dropping unexpired messages.


def holds_of(state: ShardState) -> dict[str, int]:
    return {name.removeprefix(HOLD_PREFIX): at for name, at in state.groups.items() if name.startswith(HOLD_PREFIX)}


class Cleaner:
    """The background task that expires and compacts topics, and refuses writes when the disk is nearly full."""

    def __init__(
        self, role: Role, folder: Path | None, config: StoreConfig, disk: Disk, clock: Callable[[], int]
    ) -> None:
        self._role, self._registry = role, role.registry
        self._folder, self._config, self._disk, self._clock = folder, config, disk, clock
        self._lock = threading.Lock()
        self._compacted_bytes: dict[str, int] = {}  # Each shard's size after its last compaction.
        self._found_bytes: dict[str, list[int]] = {}  # By compacted topic's place: its shards before the first write.
        self._thorough_ms = clock()
        self._warned: set[object] = set()  # What the last pass warned of, which this one need not repeat.
        self._warning: set[object] = set()
        self.is_stopping = False

    def check_room(self, topic: Topic, size_bytes: int) -> None:
        """Refuses a write once only the reserve is free, which clean-up needs in order to free anything.

        Small changes of the catalog may use half of it, as dropping a job or a table is such a change.
        """
        free_bytes, reserve_bytes = self._free_and_reserve()
        if topic.internal and topic.config.compact and topic.name != JOURNAL and size_bytes <= _METADATA_BYTES:
            reserve_bytes /= 2
        elif not self._config.drop_unexpired_when_full:  # That makes room only once the disk is full.
            reserve_bytes = max(reserve_bytes, 0.75 * reserve_bytes + size_bytes)  # The last write may take a quarter.
        if free_bytes <= reserve_bytes:
            raise UnavailableError(
                f"the disk of {self._folder} is {self._used_ratio():.0%} full, so writes are refused; "
                "they resume once there is room"
            )

    def is_full(self) -> bool:
        free_bytes, reserve_bytes = self._free_and_reserve()
        return free_bytes <= reserve_bytes

    def reclaim_if_short(self) -> None:
        """Frees the space of deleted messages now, if the disk is short of room. Otherwise a regular pass will."""
        try:
            free_bytes, reserve_bytes = self._free_and_reserve()
            if self._used_ratio() >= self._config.disk_warn_ratio or free_bytes - reserve_bytes < MAX_MESSAGE_BYTES:
                for adapter in self._registry.open_adapters():
                    adapter.reclaim(True)
        except StorageError as error:
            logger.warning("Clean-up will be tried again: %s.", error)

    def note_write(self, adapter: Adapter, topic: Topic) -> None:
        if topic.config.compact and topic.place not in self._found_bytes:
            self._found_bytes[topic.place] = [adapter.state(shard).size_bytes for shard in topic.shard_names()]

    def close(self) -> None:
        """Compacts on closing, as processes that all end before their first regular pass must still compact.

        None knows a shard's size after its last compaction, so the one that grows it past a power of two compacts it.
        """
        for topic in self._registry.topics():
            if not topic.config.compact or not self._is_the_hour():
                continue
            for shard, found_bytes in zip(topic.shard_names(), self._found_bytes.get(topic.place, ()), strict=False):
                if found_bytes and shard not in self._compacted_bytes:
                    try:
                        adapter = self._registry.adapter(topic.engine)
                        if adapter.state(shard).size_bytes.bit_length() > max(found_bytes.bit_length(), _SMALL_BITS):
                            self._compact(adapter, topic, shard, TombstoneCheck(adapter, topic), thorough=True)
                    except StorageError as error:
                        logger.warning("Topic '%s' will be compacted later: %s.", topic.name, error)
                        break

    def tick(self, *, brief: bool = False) -> float:
        """The regular pass. Gives the seconds until the next.

        A command may end before the first, so a store opens with a `brief` one, which leaves out compaction.
        """
        now_ms, ratio = self._clock(), self._used_ratio()
        is_pressed = ratio >= self._config.disk_warn_ratio or self.is_full()
        if is_pressed:
            self._warn("disk", f"The disk of {self._folder} is {ratio:.0%} full. Clearing what has expired.")
        if is_pressed or self._is_the_hour():
            is_new_pressure = is_pressed and "disk" not in self._warned and not brief
            thorough = is_new_pressure or self.is_full() or now_ms - self._thorough_ms >= DAY_MS
            for error in self.clean(thorough=thorough, wait=False, compact=not brief):
                self._warn(str(error), f"Clean-up will be tried again: {error}.")
        self._warned, self._warning = self._warning, set()
        return self._config.clean_interval_ms / 1000

    def clean(self, *, thorough: bool, wait: bool, compact: bool = True) -> list[StorageError]:
        """One topic's error does not stop the others. Without `wait`, a topic that is migrating is passed over."""
        errors: list[StorageError] = []

        def attempt(action: Callable[..., None], *arguments: object) -> None:
            try:
                if not self.is_stopping:
                    action(*arguments)
            except StorageError as error:
                errors.append(error)

        with self._lock:
            if thorough:
                self._thorough_ms = self._clock()
            self._registry.sweep()
            for topic in self._registry.topics():
                attempt(self._clean_topic, topic.name, thorough, wait, compact)
            for adapter in self._registry.open_adapters():
                attempt(adapter.reclaim, thorough)
            if self._config.drop_unexpired_when_full:
                attempt(self._shed)
        return errors

    def _clean_topic(self, name: str, thorough: bool, wait: bool, compact: bool) -> None:
        handle = self._registry.handle(name) if self._registry.has(name) else None
        if handle is None or not handle.upkeep_lock.acquire(blocking=wait):
            return
        try:
            topic, config = handle.topic, handle.topic.config
            tombstones = None
            for shard in range(0 if handle.is_dropped else config.shards):
                if config.retention_ms is not None or config.retention_bytes is not None:
                    self._expire(self._registry.adapter(topic.engine), topic, shard)
                if compact and config.compact and not self.is_stopping:
                    adapter = self._registry.adapter(topic.engine)
                    tombstones = tombstones or TombstoneCheck(adapter, topic)
                    self._compact(adapter, topic, topic.shard_name(shard), tombstones, thorough)
        finally:
            handle.upkeep_lock.release()

    def _expire(self, adapter: Adapter, topic: Topic, shard: int) -> None:
        name, (age_ms, size_bytes) = topic.shard_name(shard), (topic.config.retention_ms, topic.config.retention_bytes)

        def expiry_offset(ratio: float) -> int:
            before_ms = None if age_ms is None else self._clock() - int(age_ms * ratio)
            return adapter.expiry_offset(name, before_ms, None if size_bytes is None else int(size_bytes * ratio))

        state, offset = adapter.state(name), expiry_offset(1)
        for holder, held in holds_of(state).items():
            where = f"topic '{topic.name}', shard {shard}, from offset {held}, which '{holder}' still needs"
            if held < offset:
                self._warn((name, holder, "now"), f"Retention is taking messages of {where}.")
            elif held < expiry_offset(_NOTICE_RATIO):
                self._warn((name, holder, "soon"), f"Retention will soon take messages of {where}.")
        self._trim(adapter, topic, shard, offset)

    def _compact(self, adapter: Adapter, topic: Topic, shard: str, tombstones: TombstoneCheck, thorough: bool) -> None:
        state = adapter.state(shard)
        least_bytes = max(_COMPACT_GROWTH * self._compacted_bytes.get(shard, 0), topic.internal << _SMALL_BITS)
        if thorough or state.size_bytes > least_bytes:
            end_offset = min([state.next_offset, *holds_of(state).values()])
            with self._registry.using(topic.name):  # A message that readers cannot see yet replaces none.
                if (watermark := self._role.high_watermark(topic, shard)) is not None:
                    end_offset = min(end_offset, watermark)
            deletes_before_ms = self._clock() - topic.config.tombstone_retention_ms + 1
            compression = topic.config.compression or self._config.compression
            still_needed = None if topic.internal else partial(tombstones.still_needed, shard)
            adapter.compact(shard, end_offset, deletes_before_ms, compression, still_needed)
            self._compacted_bytes[shard] = adapter.state(shard).size_bytes

    def _shed(self) -> None:
        """Drops the oldest messages of the largest uncompacted shard, repeatedly, until there is room for writes."""
        while self.is_full() and not self.is_stopping:
            shards = [
                (adapter.state(topic.shard_name(shard)).size_bytes, topic.name, shard, topic)
                for topic in self._registry.topics()
                if not topic.internal and not topic.config.compact
                if (adapter := self._registry.adapter(topic.engine)).is_local
                for shard in range(topic.config.shards)
            ]
            if not any(size_bytes for size_bytes, *_ in shards):
                return
            size_bytes, _, shard, topic = max(shards)
            adapter, name = self._registry.adapter(topic.engine), topic.shard_name(shard)
            offset = adapter.expiry_offset(name, None, int(size_bytes * _SHED_RATIO))
            logger.warning(
                "The disk is full: dropping topic '%s', shard %d, below offset %d.", topic.name, shard, offset
            )
            self._trim(adapter, topic, shard, max(offset, adapter.state(name).first_offset + 1))
            adapter.reclaim(True)

    def _trim(self, adapter: Adapter, topic: Topic, shard: int, offset: int) -> None:
        with self._registry.using(topic.name):  # A read checks the first offset and reads under this lock.
            adapter.trim(topic.shard_name(shard), offset)

    def _warn(self, subject: object, text: str) -> None:
        if subject not in self._warned:
            logger.warning("%s", text)
        self._warning.add(subject)

    def _is_the_hour(self) -> bool:
        return self._config.clean_hour in (None, self._clock() % DAY_MS // 3_600_000)

    def _free_and_reserve(self) -> tuple[float, float]:
        """The bytes that are free, and those that are to stay so."""
        used_bytes, free_bytes = self._disk_bytes()
        total_bytes, limit = used_bytes + free_bytes, self._config.disk_full_ratio
        reserve_bytes = min(0.02 * total_bytes, 1 << 30) if limit is None else (1 - limit) * total_bytes
        return free_bytes if total_bytes else math.inf, reserve_bytes

    def _used_ratio(self) -> float:
        used_bytes, free_bytes = self._disk_bytes()
        return used_bytes / max(1, used_bytes + free_bytes)

    def _disk_bytes(self) -> tuple[int, int]:
        """The bytes that are used, and free."""
        if self._folder is None:
            return 0, 0
        try:
            return self._disk.usage(self._folder)
        except OSError as error:
            raise explain(error, self._folder) from error
