"""Crashes at seeded points of a simulated disk. RSQLDB_SEEDS=2000 runs more of them."""

import copy
import os
import random
from contextlib import suppress

import pytest

from rsqldb_storage.engines.commitlog import log_state, segments
from rsqldb_storage.errors import UnavailableError
from rsqldb_storage.messages import Messages, ProducerSequence
from rsqldb_storage.settings import StoreConfig, TopicConfig
from rsqldb_storage.store import Store
from tests.storage.model import Model
from tests.storage.reading import read_all, values
from tests.storage.simulated_disk import Clock, Crash, SimulatedDisk

SEEDS = int(os.environ.get("RSQLDB_SEEDS", "15"))
CONFIG = StoreConfig(engines={"commitlog": {"segment_bytes": 4096}})


@pytest.fixture(autouse=True)
def frequent_checkpoints(monkeypatch):
    monkeypatch.setattr(log_state, "_CHECKPOINT_ENTRIES", 7)


def start(disk, clock=None, config=CONFIG):
    return Store("/data", config, disk=disk, clock=clock or Clock(), background=False)


def recover(disk, clock, rng):
    """Recovery may crash too, and the indexes may be lost."""
    while True:
        disk = disk.restart(power_cut=rng.random() < 0.7)
        if rng.random() < 0.2:
            disk.files = {path: inode for path, inode in disk.files.items() if "index" not in path.parts}
        disk.crash_after(rng.choice([0, 1, 2, 3, 1000, 1000, 1000]))
        with suppress(Crash):
            store = start(disk, clock)
            disk.crash_at = None
            return disk, store


def simulate(seed):
    """Each operation that returned is there after a crash. The one under way is there whole, or not at all."""
    rng, clock, disk = random.Random(seed), Clock(), SimulatedDisk(seed)
    store, model = start(disk, clock), Model(clock)
    for _ in range(8):
        disk.crash_after(rng.randrange(120))
        with suppress(Crash):
            while True:
                before = copy.deepcopy(model.topics)
                model.step(store, rng)
        disk, store = recover(disk, clock, rng)
        if model.last_action == model.clean:  # Clean-up goes in steps, which another one finishes.
            store.clean()
        elif model.observe(store) != model.expected():
            model.topics = before
        assert model.observe(store) == model.expected()
        model.probe(store, rng)
    assert store.verify() == []


@pytest.mark.parametrize("seed", range(SEEDS))
def test_acknowledged_changes_survive_crashes(seed):
    simulate(seed)


def test_the_simulation_notices_a_missing_flush(monkeypatch):
    monkeypatch.setattr(segments.Segments, "flush", lambda self: None)
    with pytest.raises(Exception, match=r"assert|damage|no shard|is missing"):
        for seed in range(5):
            simulate(seed)


def every_crash(prepare, act):
    """The store as it is found after a power cut at each change that `act` makes, and after its end."""
    for changes in range(10_000):
        disk, clock, finished = SimulatedDisk(changes), Clock(), False
        store = start(disk, clock)
        prepared = prepare(store)
        disk.crash_after(changes)
        with suppress(Crash):
            act(store, prepared)
            finished = True
        yield start(disk.restart(power_cut=True), clock)
        if finished:
            return


@pytest.mark.parametrize("changes", range(16))
def test_what_is_found_after_a_kill_outlasts_a_power_cut(changes):
    for seed in range(8):
        disk = SimulatedDisk(seed)
        store = start(disk)
        disk.crash_after(changes)
        with suppress(Crash):
            store.create_topic("t")
        disk = disk.restart(power_cut=False)
        store = start(disk)
        store.create_topic("t", exist_ok=True)
        store.write("t", Messages.of(["kept"]))
        assert values(start(disk.restart(power_cut=True)), "t") == [b"kept"]


def test_a_stamped_write_over_shards_can_be_repeated_even_after_shards_were_added():
    keys = [str(number) for number in range(30)]

    def write(store, _=None):
        store.write("t", Messages.of(keys, keys), stamp=ProducerSequence("job", 1, 1))

    for store in every_crash(lambda store: store.create_topic("t", TopicConfig(shards=3)), write):
        store.alter_topic("t", shards=5)
        write(store)
        assert sorted(int(value) for shard in range(5) for value in values(store, "t", shard)) == list(range(30))


def test_a_write_of_several_records_is_all_or_nothing():
    messages = Messages.of([b"x" * 600_000] * 3)
    stores = every_crash(lambda store: store.create_topic("t"), lambda store, _: store.write("t", messages))
    assert {len(values(store, "t")) for store in stores} == {0, 3}


def test_delayed_and_committed_messages_arrive_once():
    def prepare(store):
        store.create_topic("t", TopicConfig(shards=2))
        store.pending.delay("t", Messages.of("ab", "kl"), 0)
        return store.pending.prepare("t", Messages.of("cd", "kl"), "shop")

    def act(store, transaction_id):
        store.pending.commit(transaction_id)
        store.tick()

    for store in every_crash(prepare, act):
        for half in store.pending.transactions():
            assert b"c" not in values(store, "t", 0) + values(store, "t", 1)
            store.pending.commit(half.transaction_id)
        assert sorted(values(store, "t", 0) + values(store, "t", 1)) == [b"a", b"b", b"c", b"d"]


@pytest.mark.parametrize("seed", range(10))
def test_asynchronous_writes_are_lost_only_from_the_end_of_the_log(seed):
    disk = SimulatedDisk(seed)
    store = start(disk, config=StoreConfig(flush="async"))
    for name in "ab":
        store.create_topic(name)
    for number in range(6):
        store.write("ab"[number % 2], Messages.of([str(number)]), flush=number == 1 or None)
    store = start(disk.restart(power_cut=True))
    found = sorted(int(value) for name in "ab" for value in values(store, name))
    assert found == list(range(max(2, len(found))))


@pytest.mark.parametrize("seed", range(10))
def test_a_disk_that_fills_up_loses_nothing_and_writing_resumes(seed):
    rng, disk = random.Random(seed), SimulatedDisk(seed)
    store = start(disk, config=StoreConfig(disk_full_ratio=1, engines=CONFIG.engines))
    store.create_topic("t", TopicConfig(compact=True))
    latest = {}
    for _ in range(3):
        disk.capacity_bytes = disk.usage(None)[0] + rng.randrange(8000)
        with pytest.raises(UnavailableError, match="full"):
            while True:
                key, value = b"%d" % rng.randrange(500), rng.randbytes(300)
                store.write("t", Messages.of([value], [key]))
                latest[key] = value
        with suppress(UnavailableError):
            store.clean()
        assert {key: value for _, key, value in read_all(store, "t")} == latest
        disk.capacity_bytes = 1 << 40
    store.write("t", Messages.of(["last"], ["k"]))
    store = start(disk.restart(power_cut=True))
    assert {key: value for _, key, value in read_all(store, "t")} == latest | {b"k": b"last"}
    assert store.verify() == []
