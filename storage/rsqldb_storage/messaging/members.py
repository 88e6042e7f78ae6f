"""The members of a consumer group, and how a topic's shards are assigned to them.

A shard has at most one delivery under way, and is reassigned only between deliveries. That keeps each key's order.
"""

from __future__ import annotations

import json
import logging
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from typing import TYPE_CHECKING, Self

from rsqldb_storage.errors import ExpiredError, FencedError, SettingError, UnknownTopicError
from rsqldb_storage.format.matching import parse_tags
from rsqldb_storage.local.topic_registry import Topic
from rsqldb_storage.messages import Messages, Values
from rsqldb_storage.settings import MAX_MESSAGE_BYTES, TopicConfig, check_number

if TYPE_CHECKING:
    from rsqldb_storage.protocol import DatabaseStore

logger = logging.getLogger("rsqldb.storage")

_LONGEST_BACK_OFF_MS = 600_000


@dataclass(frozen=True)
class MemberConfig:
    """The settings of one member of a consumer group."""

    tags: str | None = None  # Such as "a || b". Give all members of a group the same.
    prefetch: int = 1000  # The most messages that the member has and has not yet acknowledged.
    max_attempts: int = 16  # Then a message goes to the topic `GROUP.dead-letter`.
    retry_delay_ms: int = 1000  # Doubles with each attempt.
    session_timeout_ms: int = 60_000  # A member that is silent for this long loses its shards, until it polls again.

    def __post_init__(self) -> None:
        parse_tags(self.tags)
        for name in ("prefetch", "max_attempts", "session_timeout_ms"):
            check_number(name, getattr(self, name), 1)
        check_number("retry_delay_ms", self.retry_delay_ms, 0)


@dataclass(frozen=True, eq=False)
class Delivery:
    """Messages of one shard that were handed to a member, and wait for its `ack` or `retry`."""

    shard: int
    messages: Messages
    attempt: int  # From 1. A message that is tried again comes alone.
    next_offset: int


@dataclass
class _Retry:
    offset: int
    attempt: int
    due_ms: int


def dead_letter_topic(store: DatabaseStore, name: str) -> str:
    config = TopicConfig(max_message_bytes=MAX_MESSAGE_BYTES)
    return store.create_topic(name, config, exist_ok=True).name


class Member:
    """One consumer in a group.

    Poll, work, then `ack` or `retry`. What is not acknowledged is delivered again, to this member or another.
    """

    def __init__(self, subscription: GroupSubscription, store: DatabaseStore, name: str, config: MemberConfig) -> None:
        self._subscription, self.name, self.config = subscription, name, config
        self.watch = store.watch([subscription.topic.name])
        self.seen_ms = store.clock()
        self.is_polling = self.is_closed = False
        self.last_shard = -1

    def poll(self, timeout_s: float | None = 0) -> Delivery | None:
        """Sleeps until there are messages, for `timeout_s` at most, or with None until the member is closed."""
        deadline_s = float("inf") if timeout_s is None else time.monotonic() + timeout_s
        self.is_polling = True
        try:
            while (delivery := self._subscription.take(self)) is None and not self.is_closed:
                if (left_s := deadline_s - time.monotonic()) <= 0:
                    break
                self.watch.wait(min(left_s, self._subscription.seconds_to_next_event()))
            return delivery
        finally:
            self._subscription.touch(self)
            self.is_polling = False

    def ack(self, delivery: Delivery) -> None:
        """Raises FencedError if the delivery has become void, by a time-out or a reset."""
        self._subscription.finish(self, delivery, None)

    def retry(self, delivery: Delivery, offset: int | None = None) -> None:
        """The message at `offset`, by default the first, failed. Those before it are done; those after it wait."""
        offsets = delivery.messages.offsets
        assert offsets is not None
        if offset is not None and offset not in offsets:
            raise SettingError(f"this delivery has no message at offset {offset}")
        self._subscription.finish(self, delivery, 0 if offset is None else int(offsets.searchsorted(offset)))

    def shards(self) -> list[int]:
        return [shard for shard, name in self._subscription.owner_names().items() if name == self.name]

    def close(self) -> None:
        self._subscription.remove(self)
        self.watch.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class GroupSubscription:
    """One group's consumption of one topic: its members, deliveries and retries. Only its offsets are stored."""

    def __init__(self, store: DatabaseStore, group: str, topic: Topic) -> None:
        self._store, self._group, self.topic = store, group, topic
        self.lock = threading.RLock()
        self._members: list[Member] = []
        self._numbers = count(1)
        self._under_way: dict[int, tuple[Member, Delivery]] = {}
        self._retries: dict[int, _Retry] = {}

    def add(self, config: MemberConfig) -> Member:
        member = Member(self, self._store, f"{self._group}-{next(self._numbers)}", config)
        self._members.append(member)
        self._wake()
        return member

    def remove(self, member: Member) -> None:
        with self.lock:
            member.is_closed = True
            self._members = [other for other in self._members if other is not member]
            self._live_members()
            self._wake()

    def restart(self, shards: Iterable[int]) -> None:
        for shard in shards:
            self._under_way.pop(shard, None)
            self._retries.pop(shard, None)
        self._wake()

    def touch(self, member: Member) -> None:
        member.seen_ms = self._store.clock()

    def owner_names(self) -> dict[int, str]:
        with self.lock:
            live = self._live_members()
            shards = range(self._current_topic().config.shards if live else 0)
            return {shard: live[shard % len(live)].name for shard in shards}

    def seconds_to_next_event(self) -> float:
        """Until a retry is due, or another member could time out."""
        with self.lock:
            now_ms = self._store.clock()
            times_ms = [retry.due_ms for retry in self._retries.values() if retry.due_ms > now_ms]
            for member in self._live_members():
                times_ms.append((now_ms if member.is_polling else member.seen_ms) + member.config.session_timeout_ms)
            return max(1, min(times_ms, default=now_ms) - now_ms) / 1000

    def take(self, member: Member) -> Delivery | None:
        with self.lock:
            free = [shard for shard in member.shards() if shard not in self._under_way]
            held = sum(len(delivery.messages) for owner, delivery in self._under_way.values() if owner is member)
            if held >= member.config.prefetch:
                return None
            for shard in sorted(free, key=lambda shard: shard <= member.last_shard):  # In turn, so that none starves.
                if (delivery := self._read(shard, member.config.prefetch - held, member.config.tags)) is not None:
                    self._under_way[shard], member.last_shard = (member, delivery), shard
                    return delivery
            return None

    def finish(self, member: Member, delivery: Delivery, failed_row: int | None) -> None:
        with self.lock:
            self.touch(member)
            self._current_topic()
            if self._under_way.get(delivery.shard) != (member, delivery):
                raise FencedError(
                    f"this delivery to {member.name} is void: it was answered already, the member timed out, "
                    "or the group was reset"
                )
            offset, retry = delivery.next_offset, None
            if failed_row is not None:
                failed = delivery.messages.slice(failed_row, failed_row + 1)
                assert failed.offsets is not None
                offset = int(failed.offsets[0])
                if delivery.attempt < member.config.max_attempts:
                    delay_ms = min(member.config.retry_delay_ms << (delivery.attempt - 1), _LONGEST_BACK_OFF_MS)
                    retry = _Retry(offset, delivery.attempt + 1, self._store.clock() + delay_ms)
                else:
                    self._give_up(failed, delivery.shard, offset)
                    offset += 1
            self._commit(delivery.shard, offset)
            self.restart([delivery.shard])
            if retry is not None:
                self._retries[delivery.shard] = retry

    def _read(self, shard: int, max_messages: int, tags: str | None) -> Delivery | None:
        name, retry = self.topic.name, self._retries.get(shard)
        if retry is not None and retry.due_ms > self._store.clock():
            return None
        while True:
            offset = self._offset(shard)
            attempt = retry.attempt if retry is not None and retry.offset == offset else 1
            limit, end_offset = (max_messages, self._end_offset(shard)) if attempt == 1 else (1, offset + 1)
            try:
                page = self._store.read(name, shard, offset, max_messages=limit, end_offset=end_offset, tags=tags)
            except ExpiredError as error:
                logger.warning("Group '%s' skips messages that it never read: %s.", self._group, error)
                self._commit(shard, error.first_offset)
                continue
            if len(page.messages):
                return Delivery(shard, page.messages, attempt, page.next_offset)
            if page.next_offset == offset:
                return None
            self._commit(shard, page.next_offset, flush=False)

    def _end_offset(self, shard: int) -> int | None:
        """Adding shards moves keys, so what was written before that is read first, in every shard."""
        for growth in self._current_topic().growths:
            if any(self._offset(old) < end for old, end in enumerate(growth.next_offsets)):
                return growth.next_offsets[shard] if shard < len(growth.next_offsets) else 0
        return None

    def _give_up(self, failed: Messages, shard: int, offset: int) -> None:
        headers = {"origin-topic": self.topic.name, "origin-shard": str(shard), "origin-offset": str(offset)}
        with suppress(ValueError, TypeError):  # Any bytes can be stored there, and they must not stop the shard.
            headers = json.loads((failed.headers and failed.headers[0]) or "{}") | headers
        letter = replace(failed, headers=Values.from_list([json.dumps(headers, ensure_ascii=False)]))
        self._store.write(dead_letter_topic(self._store, f"{self._group}.dead-letter"), letter, flush=True)

    def _offset(self, shard: int) -> int:
        committed = self._store.committed_offsets(self.topic.name, shard).get(self._group)
        return self._store.bounds(self.topic.name, shard).first_offset if committed is None else committed

    def _commit(self, shard: int, offset: int, flush: bool | None = None) -> None:
        self._store.commit_offsets(self._group, self.topic.name, {shard: offset}, flush=flush)
        self._wake()

    def _current_topic(self) -> Topic:
        topic = self._store.topic(self.topic.name)
        if topic.id != self.topic.id:
            raise UnknownTopicError(f"the topic '{topic.name}' was dropped and created again: join the group again")
        return topic

    def _live_members(self) -> list[Member]:
        """The members that have not timed out. The deliveries of the others are cancelled."""
        now_ms = self._store.clock()
        live = [m for m in self._members if m.is_polling or now_ms - m.seen_ms < m.config.session_timeout_ms]
        self._under_way = {shard: held for shard, held in self._under_way.items() if held[0] in live}
        return live

    def _wake(self) -> None:
        for member in self._members:
            member.watch.wake()
