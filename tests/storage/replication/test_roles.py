from concurrent.futures import ThreadPoolExecutor

import pytest

from rsqldb_storage.errors import CorruptionError, NoFollowerError, NotLeaderError, ReplicaMismatchError
from rsqldb_storage.messages import WRITER_PREFIX, Messages, ProducerSequence
from rsqldb_storage.replication import leading
from rsqldb_storage.settings import TopicConfig
from tests.storage.reading import values
from tests.storage.replication.copies import Copy


def write(copy, *texts, topic="t", **choices):
    return copy.store.write(topic, Messages.of(texts), **choices)


@pytest.fixture
def pair():
    leader = Copy("a")
    leader.store.create_topic("t")
    write(leader, "1")
    follower = Copy("b").follow(leader)
    follower.catch_up(leader)
    return leader, follower


def make_synchronous(leader):
    leader.role.quorum.timeout_s = 60
    leader.role.change(lambda replica_state: replica_state._replace(is_synchronous=True))


def test_a_follower_refuses_every_kind_of_write(pair):
    _, follower = pair
    store = follower.store
    for change in (
        lambda: write(follower, "2"),
        lambda: store.create_topic("u"),
        lambda: store.alter_topic("t", shards=2),
        lambda: store.drop_topic("t"),
        lambda: store.commit_offsets("g", "t", {0: 1}),
        lambda: store.trim("t", 0, 1),
        lambda: store.pending.delay("t", Messages.of(["2"]), 0),
    ):
        with pytest.raises(NotLeaderError, match="its leader, a,"):
            change()
    assert values(store, "t") == [b"1"]


@pytest.mark.parametrize("flush", ["sync", "async"])
def test_a_synchronous_write_returns_only_once_the_follower_has_it_flushed(pair, flush):
    leader, follower = pair
    leader.store.alter_topic("t", flush=flush)
    follower.catch_up(leader)
    make_synchronous(leader)
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(write, leader, "2")
        with pytest.raises(TimeoutError):
            writing.result(0.1)
        while not writing.done():
            follower.fetch(leader)
    assert writing.result() == {0: range(1, 2)}
    follower.disk = follower.disk.restart(power_cut=True)
    follower.open()
    assert values(follower.store, "t") == [b"1", b"2"]


def test_without_a_follower_writes_are_refused_until_a_command_says_otherwise(pair, monkeypatch):
    leader, follower = pair
    make_synchronous(leader)
    follower.fetch(leader)
    monkeypatch.setattr(leader.role.quorum, "present", leader.role.quorum.present().copy)  # It has just been heard.
    leader.role.quorum.timeout_s = 0.05
    with pytest.raises(NoFollowerError, match="may or may not"):
        write(leader, "2", stamp=ProducerSequence("w", 0, 1))
    leader.reopen()
    with pytest.raises(NoFollowerError, match="refused"):
        write(leader, "3")
    leader.role.promote()
    assert write(leader, "2", stamp=ProducerSequence("w", 0, 1)) == {}
    assert (leader.role.replica_state.epoch, leader.role.waits) == (1, False)
    follower.catch_up(leader)
    assert leader.role.waits and not leader.role.replica_state.is_alone
    assert values(follower.store, "t") == [b"1", b"2"]


def test_a_leader_is_alone_until_the_follower_has_even_what_was_not_flushed(pair):
    leader, follower = pair
    make_synchronous(leader)
    leader.role.promote()
    write(leader, "2", flush=False)
    while leader.role.replica_state.is_alone:
        had = values(follower.store, "t")
        follower.fetch(leader)
    assert had == [b"1", b"2"]


@pytest.mark.parametrize("power_cut", [False, True])
def test_a_first_copy_goes_on_after_a_crash_and_shows_nothing_until_it_is_whole(pair, power_cut):
    leader, _ = pair
    for number in range(30):
        write(leader, str(number) * 200)
    new = Copy("c").follow(leader)
    while (stored := new.follower.ask().position) < 8000:
        new.fetch(leader, max_bytes=500)
    new.disk = new.disk.restart(power_cut=power_cut)
    new.open()
    assert new.follower.ask().position >= (stored - 4096 if power_cut else stored)
    assert (new.store.topics(), new.follower.confirmed) == ([], 0)
    with pytest.raises(ReplicaMismatchError, match="no whole copy"):
        new.promote()
    new.catch_up(leader)
    assert values(new.store, "t") == values(leader.store, "t")
    assert new.store.verify() == []


def test_a_promotion_drops_what_a_follower_has_stored_past_a_gap(pair):
    leader, follower = pair
    leader.store.create_topic("gone")
    for _ in range(10):
        write(leader, "x" * 2000, topic="gone")
    write(leader, "2")
    leader.store.drop_topic("gone")
    leader.store.clean()
    while follower.role.log.unapplied is None:
        assert not follower.fetch(leader, max_bytes=1)
    follower.reopen()
    assert follower.role.log.unapplied is not None
    follower.promote()
    write(follower, "own")
    follower.reopen()
    assert values(follower.store, "t") == [b"1", b"own"]


def test_a_leader_that_hears_of_a_higher_epoch_is_fenced_for_good(pair):
    old, new = pair
    other = Copy("c").follow(old)
    new.promote()
    other.catch_up(new)
    with pytest.raises(NotLeaderError):
        other.fetch(old)
    for _ in range(2):
        with pytest.raises(NotLeaderError):
            write(old, "2")
        old.reopen()


def test_a_leader_that_is_there_hands_over_all_that_it_has(pair):
    old, new = pair
    write(old, "2", flush=False)
    new.catch_up(old, takes_over=True)
    with pytest.raises(NotLeaderError):
        write(old, "3")
    new.promote()
    old.reopen()
    old.catch_up(new)
    assert values(new.store, "t") == values(old.store, "t") == [b"1", b"2"]
    assert not list(old.set_aside())


def test_a_former_leader_sets_aside_just_what_diverged(pair, caplog):
    old, new = pair
    write(old, "lost")
    new.promote()
    write(new, "2")
    old.follow(new).catch_up(new)
    assert values(old.store, "t") == [b"1", b"2"]
    assert [values(store, "t") for store in old.set_aside()] == [[b"lost"]]
    assert "1 of topic 't'" in caplog.text


def test_a_follower_keeps_what_a_restored_leader_has_lost(pair):
    leader, follower = pair
    backup = {path: bytes(inode.data) for path, inode in leader.disk.files.items()}
    write(leader, "2")
    follower.catch_up(leader)
    leader.disk = leader.disk.restart(power_cut=False)
    for path, data in backup.items():
        leader.disk.files[path].data[:] = data
    leader.open()
    write(leader, "other", "and longer")
    with pytest.raises(ReplicaMismatchError, match="restore from a backup"):
        follower.catch_up(leader)
    assert values(follower.store, "t") == [b"1", b"2"]


def test_delayed_messages_are_delivered_once_by_whoever_leads(pair):
    old, new = pair
    old.store.pending.delay("t", Messages.of(["later"]), old.clock() + 1000)
    new.catch_up(old)
    new.clock.now_ms += 2000
    new.reopen()
    assert values(new.store, "t") == [b"1"]
    new.promote()
    assert values(new.store, "t") == [b"1", b"later"]


def test_other_data_and_other_databases_are_refused(pair):
    leader, follower = pair
    other = Copy("c")
    other.store.create_topic("own")
    with pytest.raises(ReplicaMismatchError, match="empty folder"):
        other.follow(leader)
    with pytest.raises(ReplicaMismatchError, match="not that one"):
        follower.fetch(other)
    other.role.begin_leading()
    with pytest.raises(ReplicaMismatchError, match="another database"):
        follower.fetch(other)
    with pytest.raises(ReplicaMismatchError, match="no whole copy"):
        Copy("d").follow(leader).promote()


def test_topics_on_other_engines_are_refused(pair):
    leader, _ = pair
    with pytest.raises(ReplicaMismatchError, match=r"topic 'm' .* memory"):
        leader.store.create_topic("m", TopicConfig(storage_type="memory"))
    with pytest.raises(ReplicaMismatchError, match=r"topic 't' .* memory"):
        leader.store.alter_topic("t", storage_type="memory", strategy="migrate")
    assert values(leader.store, "t") == [b"1"]
    mixed = Copy("c")
    mixed.store.create_topic("m", TopicConfig(storage_type="memory"))
    with pytest.raises(ReplicaMismatchError, match="topic 'm'"):
        Copy("d").follow(mixed, synchronous=True).fetch(mixed)
    assert not mixed.role.is_replicated


def test_bytes_that_were_damaged_on_the_way_are_not_stored(pair):
    leader, follower = pair
    write(leader, "2")
    answer = leading.answer(leader.role, follower.follower.ask())
    damaged = answer.stretch._replace(data=bytes(answer.stretch.data)[:-2] + b"3\n")
    with pytest.raises(CorruptionError, match="leader's log"):
        follower.follower.take(answer._replace(stretch=damaged), "a")
    follower.catch_up(leader)
    assert values(follower.store, "t") == [b"1", b"2"]


def test_a_shard_forgets_clients_that_have_long_gone(pair):
    leader, _ = pair
    write(leader, "x", stamp=ProducerSequence("job", 1, 1))
    for number in range(100):
        leader.clock.now_ms += 60_000
        stamp = ProducerSequence(f"{WRITER_PREFIX}{number}", leader.clock(), 1)
        write(leader, "x", stamp=stamp)
    leader.reopen()
    assert write(leader, "x", stamp=stamp) == write(leader, "x", stamp=ProducerSequence("job", 1, 1)) == {}
    assert len(leader.store.writers("t", 0)) < 40
