"""Three stores under random writes, clean-up, absences, crashes and promotions. RSQLDB_SEEDS=500 runs more."""

import copy
import os
import random
from contextlib import suppress

import pytest

from rsqldb_storage.engines.commitlog import log_state
from tests.storage.model import Model
from tests.storage.reading import values
from tests.storage.replication.copies import Copy
from tests.storage.simulated_disk import Clock, Crash

SEEDS = int(os.environ.get("RSQLDB_SEEDS", "6"))


class Simulation:
    def __init__(self, seed):
        self.rng, self.clock = random.Random(seed), Clock()
        self.model = Model(self.clock)
        self.leader, *self.followers = (Copy(name, self.clock, f"{seed}{name}") for name in "abc")
        for follower in self.followers:
            follower.follow(self.leader)
        self.history = {}
        """By position of the leader's log, how the model stood there."""
        self.note()

    def note(self):
        self.history[self.leader.role.log.segments.end] = copy.deepcopy(self.model.topics), self.model.expected()

    def write(self):
        for _ in range(self.rng.choice([1, 3, 30])):
            self.model.step(self.leader.store, self.rng)
            self.note()

    def crash_leader(self):
        self.leader.disk.crash_after(self.rng.randrange(20))
        with suppress(Crash):
            while True:
                before = copy.deepcopy(self.model.topics)
                self.model.step(self.leader.store, self.rng)
                self.note()
        self.recover(self.leader)
        if self.model.last_action == self.model.clean:
            self.leader.store.clean()
            self.leader.store.flush()
        elif Model.observe(self.leader.store) != self.model.expected():
            self.model.topics = before
        assert Model.observe(self.leader.store) == self.model.expected()
        self.note()

    def copy(self):
        """Whenever it is looked at, a follower is the leader as it once was, and has lost nothing it confirmed."""
        each = self.rng.choice(self.followers)
        if self.rng.random() < 0.4:
            each.disk.crash_after(self.rng.randrange(40))
        confirmed, was_current = each.follower.confirmed, self.is_current(each)
        try:
            for _ in range(self.rng.choice([1, 3, 50])):
                if each.fetch(self.leader, self.rng.choice([1, 500, 1 << 20])):
                    break
                confirmed = each.follower.confirmed
                if self.rng.random() < 0.3:
                    self.check(each)
            each.disk.crash_at = None
        except Crash:
            self.recover(each)
            assert each.follower.confirmed >= confirmed or not was_current
        self.check(each)

    def fail_over(self):
        """The former leader comes back as a follower, and keeps the messages that the new one lacks."""
        old, new = self.leader, self.rng.choice(self.followers)
        position = new.follower.confirmed
        if not self.is_current(new) or position not in self.history:
            return
        had = {name: (old.store.topic(name).id, shard) for name, shard in self.model.topics.items()}
        self.history = {at: stood for at, stood in self.history.items() if at <= position}
        self.model.topics = copy.deepcopy(self.history[position][0])
        new.promote()
        assert Model.observe(new.store) == self.model.expected()
        self.leader, self.followers = new, [old.follow(new), *(each for each in self.followers if each is not new)]
        ends = {topic.id: new.store.bounds(topic.name, 0).next_offset for topic in new.store.topics()}
        self.write()
        while not self.is_current(old):
            old.disk.crash_after(self.rng.choice([self.rng.randrange(60), 10_000]))
            try:
                old.fetch(new)
                old.disk.crash_at = None
            except Crash:
                self.recover(old)
        kept = {(t.name, value) for store in old.set_aside() for t in store.topics() for value in values(store, t.name)}
        for name, (topic_id, shard) in had.items():
            assert {(name, m.value) for m in shard.messages if m.offset >= ends.get(topic_id, 0)} <= kept

    def is_current(self, each):
        return each.role.replica_state.terms[-1:] == self.leader.role.replica_state.terms[-1:]

    def check(self, each):
        seen = Model.observe(each.store)
        if self.is_current(each) and each.follower.confirmed in self.history:
            assert seen == self.history[each.follower.confirmed][1]

    def recover(self, each):
        while True:
            each.disk = each.disk.restart(power_cut=self.rng.random() < 0.7)
            each.disk.crash_after(self.rng.choice([0, 1, 2, 4, 8, 10_000, 10_000, 10_000]))
            with suppress(Crash):
                each.open()
                each.disk.crash_at = None
                return

    def finish(self):
        for each in self.followers:
            each.catch_up(self.leader)
            assert Model.observe(each.store) == self.model.expected()
            self.model.probe(each.store, self.rng)
            assert each.store.verify() == []
            kept, leaders = (
                sum(end - start for start, end in c.role.log.segments.ranges()) for c in (each, self.leader)
            )
            assert kept <= leaders + 3 * 4096


@pytest.mark.parametrize("seed", range(SEEDS))
def test_followers_are_always_the_leader_as_it_once_was(seed, monkeypatch):
    monkeypatch.setattr(log_state, "_CHECKPOINT_ENTRIES", 7)
    world = Simulation(seed)
    for action in world.rng.choices([world.write, world.copy, world.crash_leader, world.fail_over], [4, 8, 1, 2], k=50):
        action()
    world.finish()
