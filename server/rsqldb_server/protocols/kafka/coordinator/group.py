"""The group coordinator: one consumer group's members, and the rebalances in which they agree on who reads what.

A rebalance has two phases. All members join, and one of them, the leader, is told of the others. All then sync, and get
what the leader has assigned to them. Everything here runs on the event loop, and none of it is stored: after a restart
the members are told that they are unknown, and join again.
"""

from __future__ import annotations

import asyncio
import uuid
from collections import Counter
from collections.abc import Callable
from typing import Literal

from rsqldb_server.protocols.kafka.codec.codes import Code, RefusedError
from rsqldb_server.protocols.kafka.codec.frames import Fields, Reply
from rsqldb_server.protocols.kafka.coordinator.member import GroupMember, MemberQuota, joined_bytes

MAX_MEMBERS = 1000


class GroupCoordinator:
    """The state machine of one consumer group."""

    def __init__(self, quota: MemberQuota, on_empty: Callable[[], object]) -> None:
        self.state: Literal["Empty", "PreparingRebalance", "CompletingRebalance", "Stable"] = "Empty"
        self.members: dict[str, GroupMember] = {}
        self.protocol_type = self.protocol = self._leader_id = ""
        self._generation = 0
        self._deadline: asyncio.TimerHandle | None = None
        self._quota, self._on_empty = quota, on_empty

    async def join(self, request: Fields, client_id: str, client_host: str, *, id_first: bool) -> Reply:
        """With `id_first`, a new member only gets its ID, so that a repeated join leaves no orphaned member behind."""
        protocols = {protocol.name: protocol.metadata for protocol in request.protocols}
        former = None if request.member_id else self._static(request.group_instance_id)
        member = self._member(request.member_id, request.group_instance_id) if request.member_id else former
        self._check_protocols(request.protocol_type, protocols, member)
        if member is None and len(self.members) >= MAX_MEMBERS:
            raise RefusedError(Code.GROUP_MAX_SIZE_REACHED)
        size_bytes = joined_bytes(protocols, client_id, request.group_instance_id, request.protocol_type)
        self._quota.use(size_bytes - (member.joined_bytes if member else 0))
        if member is None or former is not None:
            member = self._admit(
                GroupMember(_new_id(client_id), request.group_instance_id, client_id, client_host), former
            )
        member.joined_bytes = size_bytes
        member.session_timeout_s = request.session_timeout_ms / 1000
        member.rebalance_timeout_s = max(request.rebalance_timeout_ms, 0) / 1000 or member.session_timeout_s
        self._keep_alive(member)
        if id_first and not request.member_id and member.instance_id is None:
            return {"error_code": Code.MEMBER_ID_REQUIRED, "member_id": member.id}
        is_same, member.protocols, self.protocol_type = member.protocols == protocols, protocols, request.protocol_type
        if former is not None and self.state == "Stable" and self.protocol in protocols:
            # It is told of the old leader even if that was itself, as it must not assign anew.
            return {**self._joined(member), "leader": self._replace_leader(former, member), "members": []}
        may_change_nothing = self.state == "CompletingRebalance" or member.id != self._leader_id
        if is_same and may_change_nothing and self.state in ("CompletingRebalance", "Stable"):
            return self._joined(member)
        self._prepare()
        answer = self._wait(member)
        self._complete_if_all_joined()
        return await answer

    async def sync(self, request: Fields) -> Reply:
        member = self._current(request.member_id, request.group_instance_id, request.generation_id)
        is_other_type = request.protocol_type not in (None, self.protocol_type)
        if is_other_type or request.protocol_name not in (None, self.protocol):
            raise RefusedError(Code.INCONSISTENT_GROUP_PROTOCOL)
        if self.state == "PreparingRebalance":
            raise RefusedError(Code.REBALANCE_IN_PROGRESS)
        if self.state == "Stable":
            return self._synced(member)
        if member.id != self._leader_id:
            return await self._wait(member)
        self._assign({entry.member_id: entry.assignment for entry in request.assignments})
        return self._synced(member)

    def heartbeat(self, request: Fields) -> None:
        self._current(request.member_id, request.group_instance_id, request.generation_id)
        if self.state == "PreparingRebalance":
            raise RefusedError(Code.REBALANCE_IN_PROGRESS)

    def leave(self, member_id: str, instance_id: str | None) -> None:
        static = None if member_id else self._static(instance_id)
        self._remove([static or self._member(member_id, instance_id)])

    def check_commit(self, member_id: str, instance_id: str | None, generation: int) -> None:
        """A client that is not a member may commit only while the group is empty."""
        if generation >= 0 or self.active():
            self._current(member_id, instance_id, generation)
            if self.state == "CompletingRebalance":
                raise RefusedError(Code.REBALANCE_IN_PROGRESS)

    def active(self) -> list[GroupMember]:
        return [member for member in self.members.values() if member.protocols]

    def _static(self, instance_id: str | None) -> GroupMember | None:
        holders = (member for member in self.members.values() if member.instance_id == instance_id)
        return None if instance_id is None else next(holders, None)

    def _member(self, member_id: str, instance_id: str | None) -> GroupMember:
        if (static := self._static(instance_id)) is not None and static.id != member_id:
            raise RefusedError(Code.FENCED_INSTANCE_ID)
        if member_id not in self.members:
            raise RefusedError(Code.UNKNOWN_MEMBER_ID)
        return self.members[member_id]

    def _current(self, member_id: str, instance_id: str | None, generation: int) -> GroupMember:
        member = self._member(member_id, instance_id)
        if generation != self._generation or not member.protocols:
            raise RefusedError(Code.ILLEGAL_GENERATION)
        self._keep_alive(member)
        return member

    def _check_protocols(self, protocol_type: str, protocols: dict[str, bytes], member: GroupMember | None) -> None:
        others = [other.protocols for other in self.active() if other is not member]
        if (
            not protocol_type
            or (others and protocol_type != self.protocol_type)
            or not set(protocols).intersection(*others)
        ):
            raise RefusedError(Code.INCONSISTENT_GROUP_PROTOCOL)

    def _admit(self, member: GroupMember, former: GroupMember | None) -> GroupMember:
        if former is not None:
            member.assignment = former.assignment
            self._drop(former, Code.FENCED_INSTANCE_ID)
        self.members[member.id] = member
        return member

    def _replace_leader(self, former: GroupMember, member: GroupMember) -> str:
        """Gives the leader until now."""
        leader_id = self._leader_id
        if leader_id == former.id:
            self._leader_id = member.id
        return leader_id

    def _prepare(self) -> None:
        if self.state != "PreparingRebalance":
            self.state = "PreparingRebalance"
            for member in self.active():
                self._answer(member, {"error_code": Code.REBALANCE_IN_PROGRESS})
            self._set_deadline(max((member.rebalance_timeout_s for member in self.active()), default=None))

    def _complete_if_all_joined(self) -> None:
        members = self.active()
        if not members:
            self.state = "Empty"
            self._set_deadline(None)
        elif all(member.waiting for member in members):
            common = set(members[0].protocols).intersection(*(member.protocols for member in members))
            votes = Counter(next(name for name in member.protocols if name in common) for member in members)
            self.state, self.protocol = "CompletingRebalance", votes.most_common(1)[0][0]
            self._generation += 1
            if self._leader_id not in self.members:
                self._leader_id = members[0].id
            self._set_deadline(max(member.rebalance_timeout_s for member in members))
            for member in members:
                self._answer(member, self._joined(member))

    def _assign(self, assignments: dict[str, bytes]) -> None:
        shares = {member: assignments.get(member.id, b"") for member in self.active()}
        self._quota.use(sum(len(share) - len(member.assignment) for member, share in shares.items()))
        self.state = "Stable"
        self._set_deadline(None)
        for member, share in shares.items():
            member.assignment = share
            self._answer(member, self._synced(member))

    def _joined(self, member: GroupMember) -> Reply:
        members = [
            {"member_id": other.id, "group_instance_id": other.instance_id, "metadata": other.protocols[self.protocol]}
            for other in (self.active() if member.id == self._leader_id else ())
        ]
        return {
            "generation_id": self._generation,
            "protocol_type": self.protocol_type,
            "protocol_name": self.protocol,
            "leader": self._leader_id,
            "member_id": member.id,
            "members": members,
        }

    def _synced(self, member: GroupMember) -> Reply:
        return {"protocol_type": self.protocol_type, "protocol_name": self.protocol, "assignment": member.assignment}

    def _wait(self, member: GroupMember) -> asyncio.Future[Reply]:
        self._answer(member, {"error_code": Code.REBALANCE_IN_PROGRESS})  # A request that it has given up on.
        member.waiting = asyncio.get_running_loop().create_future()
        return member.waiting

    def _answer(self, member: GroupMember, reply: Reply) -> None:
        if member.waiting is not None:
            if not member.waiting.cancelled():
                member.waiting.set_result(reply)
            member.waiting = None
            self._keep_alive(member)

    def _keep_alive(self, member: GroupMember) -> None:
        if member.expiry is not None:
            member.expiry.cancel()
        member.expiry = asyncio.get_running_loop().call_later(member.session_timeout_s, self._expire, member)

    def _expire(self, member: GroupMember) -> None:
        """Removes a silent member.

        One that waits for our answer cannot send heartbeats, so its time starts with that answer.
        """
        if member.waiting is None:
            self._remove([member])

    def _set_deadline(self, timeout_s: float | None) -> None:
        """When a phase of a rebalance takes too long, it goes on without the members that have not answered."""
        if self._deadline is not None:
            self._deadline.cancel()
        if timeout_s is not None:
            self._deadline = asyncio.get_running_loop().call_later(
                timeout_s, lambda: self._remove([member for member in self.active() if member.waiting is None])
            )

    def _remove(self, members: list[GroupMember]) -> None:
        for member in members:
            self._drop(member, Code.UNKNOWN_MEMBER_ID)
            self._quota.use(-member.joined_bytes - len(member.assignment))
        if any(member.protocols for member in members):
            self._prepare()
            self._complete_if_all_joined()
        if not self.members:
            self._on_empty()

    def _drop(self, member: GroupMember, code: Code) -> None:
        self._answer(member, {"error_code": code})
        if member.expiry is not None:
            member.expiry.cancel()
        del self.members[member.id]


def _new_id(client_id: str) -> str:
    return f"{client_id[:200]}-{uuid.uuid4()}"
