"""A slow and obvious store of one-shard topics, in lists, that random operations are applied to beside the real one."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from rsqldb_storage.messages import Messages, ProducerSequence
from rsqldb_storage.settings import TopicConfig
from tests.storage.reading import read_all, rows

CONFIGS = {
    "plain": TopicConfig(compression="lz4"),
    "brief": TopicConfig(retention_ms=300_000),
    "compact": TopicConfig(compact=True, tombstone_retention_ms=0),
}
KEYS = [None, b"", b"a", b"b", b"c", b"long key"]


class Message(NamedTuple):
    offset: int
    key: bytes | None
    value: bytes | None
    tag: bytes | None
    time_ms: int
    stored_ms: int


@dataclass
class Shard:
    messages: list = field(default_factory=list)
    first: int = 0
    next: int = 0
    stamp: ProducerSequence | None = None
    committed: dict = field(default_factory=dict)
    hold: int | None = None

    def trim(self, offset):
        self.first = max(self.first, offset)
        self.messages = [message for message in self.messages if message.offset >= offset]


class Model:
    def __init__(self, clock):
        self.clock, self.topics, self.last_action = clock, {}, None

    def step(self, store, rng):
        name = rng.choice(list(CONFIGS))
        if name not in self.topics:
            self.topics[name], self.last_action = Shard(), None
            store.create_topic(name, CONFIGS[name])
            return
        self.clock.now_ms += rng.choice([0, 1, 40_000])
        actions = [self.write, self.trim, self.commit, self.hold, self.clean, self.drop]
        self.last_action = rng.choices(actions, [50, 4, 4, 4, 8, 1])[0]
        self.last_action(store, rng, name, self.topics[name])
        if self.last_action in (self.trim, self.hold, self.clean):  # These alone return before they are durable.
            store.flush()

    def write(self, store, rng, name, shard):
        count = rng.choice([1, 1, 3, 12])
        keys = rng.choices(KEYS, k=count)
        values = [rng.choice([None, b"", rng.randbytes(rng.randrange(200))]) for _ in keys]
        tags, times = rng.choices([None, b"x", b"y"], k=count), [shard.next + rng.randrange(-9, 30) for _ in keys]
        last = shard.stamp.sequence if shard.stamp else 0
        stamp = rng.choice([None, ProducerSequence("w", 1, last + rng.randrange(-1, 3))])
        is_repeat = stamp and shard.stamp and stamp.sequence <= last
        offsets = range(shard.next, shard.next + count)
        if not is_repeat:
            shard.messages += map(Message, offsets, keys, values, tags, times, [self.clock()] * count)
            shard.next, shard.stamp = offsets.stop, stamp or shard.stamp
        written = store.write(name, replace(Messages.of(values, keys, tags), times=np.array(times)), stamp=stamp)
        assert written == ({} if is_repeat else {0: offsets})

    def trim(self, store, rng, name, shard):
        offset = rng.randint(0, shard.next)
        shard.trim(offset)
        store.trim(name, 0, offset)

    def commit(self, store, rng, name, shard):
        group = rng.choice("gh")
        shard.committed[group] = rng.randint(0, shard.next)
        store.commit_offsets(group, name, {0: shard.committed[group]})

    def hold(self, store, rng, name, shard):
        shard.hold = rng.choice([None, shard.next])
        store.release("job", name) if shard.hold is None else store.hold("job", name, {0: shard.hold})

    def drop(self, store, rng, name, shard):
        del self.topics[name]
        store.drop_topic(name)

    def clean(self, store, *_):
        if brief := self.topics.get("brief"):
            young = [m.offset for m in brief.messages if m.stored_ms >= self.clock() - CONFIGS["brief"].retention_ms]
            brief.trim(min(young, default=brief.next))
        if compact := self.topics.get("compact"):
            end = compact.next if compact.hold is None else compact.hold
            latest = {m.key: m for m in compact.messages if m.offset < end}
            # A row with no key may hold any primary key, so the deletes that follow it stay.
            keyless = min((m.offset for m in compact.messages if m.key is None and m.value is not None), default=end)
            compact.messages = [
                m
                for m in compact.messages
                if m.key is None
                or m.offset >= end
                or (latest[m.key] == m and (m.value is not None or m.offset > keyless))
            ]
        store.clean()

    def probe(self, store, rng):
        """Compare one read of each kind."""
        if not self.topics:
            return
        name, shard = rng.choice(list(self.topics.items()))
        assert store.bounds(name, 0) == (shard.first, shard.next)
        offset, limit, tag = rng.randint(shard.first, shard.next), rng.randint(1, 20), rng.choice([None, "x"])
        page = store.read(name, 0, offset, max_messages=limit, tags=tag)
        passed = [m for m in shard.messages if offset <= m.offset < page.next_offset]
        assert len(passed) == min(limit, sum(m.offset >= offset for m in shard.messages))
        assert rows(page.messages) == [m[:3] for m in passed if tag is None or m.tag == b"x"]
        key, time_ms = rng.choice(KEYS[1:]), rng.randint(0, shard.next + 30)
        if rng.random() < 0.3:
            expected = [m[:3] for m in shard.messages if m.key == key][-limit:]
            assert rows(store.read_by_key(name, 0, key, max_messages=limit)) == expected
            later = [m.offset for m in shard.messages if m.time_ms >= time_ms]
            assert store.offset_for_time(name, 0, time_ms) == min(later, default=shard.next)

    def expected(self):
        return {
            name: (
                (shard.first, shard.next),
                [m[:3] for m in shard.messages],
                shard.stamp,
                dict(shard.committed),
                shard.hold,
            )
            for name, shard in self.topics.items()
        }

    @staticmethod
    def observe(store):
        return {
            name: (
                store.bounds(name, 0),
                read_all(store, name),
                store.last_stamp(name, 0, "w"),
                store.committed_offsets(name, 0),
                store.holds(name, 0).get("job"),
            )
            for name in [topic.name for topic in store.topics()]
        }
