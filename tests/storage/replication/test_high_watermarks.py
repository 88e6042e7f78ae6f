"""A synchronous leader's readers see only what a failover would keep."""

import pytest

from rsqldb_storage.errors import NoFollowerError
from rsqldb_storage.messages import Messages
from rsqldb_storage.settings import TopicConfig
from tests.storage.reading import values
from tests.storage.replication.copies import Copy


@pytest.fixture
def pair(monkeypatch):
    """The leader has a message, "unconfirmed", whose write has timed out."""
    leader = Copy("a")
    leader.store.create_topic("t", TopicConfig(compact=True))
    leader.store.write("t", Messages.of(["kept"], ["k"]))
    follower = Copy("b").follow(leader, synchronous=True)
    follower.catch_up(leader)
    assert leader.role.waits and not leader.role.replica_state.is_alone
    monkeypatch.setattr(leader.role.quorum, "present", leader.role.quorum.present().copy)
    leader.role.quorum.timeout_s = 0.01
    leader.clock.now_ms += 1000
    with pytest.raises(NoFollowerError, match="may or may not"):
        leader.store.write("t", Messages.of(["unconfirmed"], ["k"]))
    return leader, follower


@pytest.mark.parametrize("restart", [None, "kill", "power cut"])
def test_no_kind_of_read_gives_a_message_until_a_follower_has_it(pair, restart):
    leader, follower = pair
    if restart:
        leader.role.disk.files[leader.role.folder / "confirmed"].unflushed.clear()  # The kernel has written it back.
        leader.disk.sync_folder(leader.role.folder)
        leader.disk = leader.disk.restart(power_cut=restart == "power cut")
        leader.open()
        assert leader.role.hides_recovered_writes
    store = leader.store
    assert store.shard_bounds("t") == [store.bounds("t", 0)] == [(0, 1)]
    assert store.read("t", 0, 0, end_offset=2).messages.values.to_list() == [b"kept"]
    assert store.read("t", 0, 1).next_offset == 1
    assert store.read_by_key("t", 0, b"k", max_messages=1).values.to_list() == [b"kept"]
    assert store.offset_for_time("t", 0, leader.clock() + 1) == 1
    with store.watch(["t"]) as watch:
        follower.catch_up(leader)
        assert watch.wait(0)
    assert values(store, "t") == [b"kept", b"unconfirmed"]
    assert not leader.role.hides_recovered_writes


def test_a_leader_that_goes_on_alone_shows_all_and_never_hides_it_again(pair):
    leader, _ = pair
    with leader.store.watch(["t"]) as watch:
        leader.role.promote()
        assert watch.wait(0)
    new = Copy("c").follow(leader)
    while leader.role.replica_state.is_alone:
        assert values(leader.store, "t") == [b"kept", b"unconfirmed"]
        new.fetch(leader, max_bytes=1)


def test_an_unconfirmed_message_compacts_no_other_away(pair):
    leader, _ = pair
    leader.store.clean()
    assert values(leader.store, "t") == [b"kept"]
