"""Members that fall silent, come late or are replaced."""

import asyncio
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from kafka.protocol.admin import DescribeGroupsRequest
from kafka.protocol.consumer import (
    HeartbeatRequest,
    JoinGroupRequest,
    JoinGroupResponse,
    LeaveGroupRequest,
    OffsetCommitRequest,
    SyncGroupRequest,
    SyncGroupResponse,
)

from rsqldb_server.protocols.kafka.codec.codes import Code
from rsqldb_server.protocols.kafka.coordinator import group as groups
from rsqldb_server.protocols.kafka.coordinator import member as members
from tests.server.protocols.kafka import raw
from tests.server.protocols.serving import wired
from tests.server.serving import until


class Member:
    def __init__(self, client, group, protocols=("range",), session_ms=30_000, rebalance_ms=30_000, instance=None):
        self.client, self.generation = client, -1
        self.who = {"group_id": group, "member_id": "", "group_instance_id": instance}
        self.wishes = {"session_timeout_ms": session_ms, "rebalance_timeout_ms": rebalance_ms}
        self.wishes |= {"protocol_type": "consumer", "protocols": [(name, b"") for name in protocols]}

    def start_join(self):
        if not self.who["member_id"] and not self.who["group_instance_id"]:
            self.who["member_id"] = self.client.ask(JoinGroupRequest(**self.who, **self.wishes), 5).member_id
        self.client.send(JoinGroupRequest(**self.who, **self.wishes), 5)
        return self

    def joined(self):
        reply = self.client.reply(JoinGroupResponse, 5)
        self.who["member_id"], self.generation = reply.member_id, reply.generation_id
        return reply

    def start_sync(self, *members):
        assignments = [(member.who["member_id"], b"%d" % n) for n, member in enumerate(members)]
        self.client.send(SyncGroupRequest(**self.who, generation_id=self.generation, assignments=assignments), 3)
        return self

    def synced(self):
        reply = self.client.reply(SyncGroupResponse, 3)
        return reply.error_code or reply.assignment

    def alone(self):
        self.start_join().joined()
        assert self.start_sync(self).synced() == b"0"
        return self

    def heartbeat(self):
        return self.client.ask(HeartbeatRequest(**self.who, generation_id=self.generation), 3).error_code

    def commit(self, topic):
        topics = [(topic, [(0, 1, -1, "")])]
        request = OffsetCommitRequest(**self.who, generation_id_or_member_epoch=self.generation, topics=topics)
        return self.client.ask(request, 7).topics[0].partitions[0].error_code

    def follow(self):
        until(lambda: self.heartbeat() == Code.REBALANCE_IN_PROGRESS)
        return self.start_join().joined()


class Clock:
    """Stands in for the groups' event loop, so that their time passes only when a test says so."""

    def __init__(self):
        self._now_s, self._timers, self._futures, self._loop = 0, [], [], None

    def call_later(self, delay_s, action, *arguments):
        self._loop = asyncio.get_running_loop()
        timer = asyncio.Handle(action, arguments, self._loop)
        self._timers.append((self._now_s + delay_s, timer, action, arguments))
        return timer

    def create_future(self):
        self._futures.append(asyncio.get_running_loop().create_future())
        return self._futures[-1]

    def has_waiting_member(self):
        return not all(future.done() for future in self._futures)

    def advance(self, seconds):
        async def run_due():
            self._now_s += seconds
            for due_s, timer, action, arguments in sorted(self._timers, key=lambda entry: entry[0]):
                if due_s <= self._now_s and not timer.cancelled():
                    timer.cancel()
                    action(*arguments)

        asyncio.run_coroutine_threadsafe(run_due(), self._loop).result()


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(groups, "asyncio", SimpleNamespace(get_running_loop=lambda: clock))
    return clock


@pytest.fixture
def member(ours, name):
    ours.store.create_topic(name)
    with ExitStack() as stack:
        yield lambda **options: Member(stack.enter_context(raw.Client(ours.ports["kafka"])), name, **options)


def test_a_silent_member_is_dropped_and_cannot_commit(member, name, clock):
    steady = member().alone()
    silent = member(session_ms=500).start_join()
    assert len(steady.follow().members) == 2
    silent.joined()
    assert steady.start_sync(steady, silent).synced() == b"0"
    clock.advance(0.4)
    assert steady.heartbeat() == Code.NONE
    clock.advance(0.2)
    assert len(steady.follow().members) == 1
    assert silent.commit(name) == Code.UNKNOWN_MEMBER_ID
    assert steady.commit(name) == Code.REBALANCE_IN_PROGRESS
    steady.start_sync(steady).synced()
    assert steady.commit(name) == Code.NONE
    steady.generation -= 1
    assert steady.commit(name) == Code.ILLEGAL_GENERATION


def test_a_round_goes_on_without_a_member_that_does_not_join(member, name, clock):
    busy = member(rebalance_ms=600).alone()
    newcomer = member(session_ms=300, rebalance_ms=600).start_join()
    until(lambda: busy.heartbeat() == Code.REBALANCE_IN_PROGRESS)
    clock.advance(0.5)
    assert busy.commit(name) == Code.NONE
    clock.advance(0.2)
    reply = newcomer.joined()
    assert [entry.member_id for entry in reply.members] == [reply.leader] == [reply.member_id]
    assert busy.heartbeat() == Code.UNKNOWN_MEMBER_ID


def test_a_leader_that_never_assigns_is_replaced(member, clock):
    leader = member(rebalance_ms=500).alone()
    follower = member(rebalance_ms=500).start_join()
    leader.follow()
    follower.joined()
    follower.start_sync()
    until(clock.has_waiting_member)
    clock.advance(0.6)
    assert follower.synced() == Code.REBALANCE_IN_PROGRESS
    follower.alone()


def test_members_agree_on_a_protocol_that_all_have(member):
    first = member(protocols=["sticky", "range"]).alone()
    assert member(protocols=["other"]).start_join().joined().error_code == Code.INCONSISTENT_GROUP_PROTOCOL
    member(protocols=["range"]).start_join()
    assert first.follow().protocol_name == "range"


def test_a_static_member_takes_over_without_a_round_and_fences_the_old_one(member):
    old, new = member(instance="one").alone(), member(instance="one")
    reply = new.start_join().joined()
    assert (reply.generation_id, reply.leader) == (old.generation, old.who["member_id"])
    assert new.start_sync().synced() == b"0"
    assert (old.heartbeat(), new.heartbeat()) == (Code.FENCED_INSTANCE_ID, Code.NONE)


def test_a_group_without_members_or_offsets_is_forgotten(member, name):
    only = member(session_ms=100, instance="one")  # Static, so that it joins with one request.
    assert only.start_join().joined().error_code == Code.NONE
    until(lambda: only.client.ask(DescribeGroupsRequest(groups=[name]), 0).groups[0].group_state == "Dead")


def test_a_users_groups_take_bounded_memory_and_give_it_back(tmp_path, monkeypatch):
    def join(group, size_bytes):
        one = Member(client, group, instance="one")
        one.wishes["protocols"] = [("range", bytes(size_bytes))]
        return one, one.start_join().joined().error_code

    def assign(one, size_bytes):
        shares = [(one.who["member_id"], bytes(size_bytes))]
        return client.ask(SyncGroupRequest(**one.who, generation_id=one.generation, assignments=shares), 3).error_code

    monkeypatch.setattr(members, "MAX_USER_BYTES", 100_000)
    with wired(tmp_path, "kafka") as api, raw.Client(api.ports["kafka"]) as client:
        for _ in range(3):
            first, code = join("first", 40_000)
            assert (code, assign(first, 60_000), assign(first, 40_000)) == (0, Code.GROUP_MAX_SIZE_REACHED, 0)
            assert join("second", 40_000)[1] == Code.GROUP_MAX_SIZE_REACHED
            heir, code = join("first", 40_000)
            assert code == 0
            assert client.ask(LeaveGroupRequest(group_id="first", member_id=heir.who["member_id"]), 0).error_code == 0
