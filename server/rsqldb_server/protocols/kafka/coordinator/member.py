"""A consumer group's member, and the quota on members' memory.

Members outlast their connections by up to half an hour.
"""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field

from rsqldb_server.protocols.kafka.codec.codes import Code, RefusedError
from rsqldb_server.protocols.kafka.codec.frames import Reply

MAX_USER_BYTES = 256 << 20
_MEMBER_BYTES, _PROTOCOL_BYTES = 4096, 200  # About what Python takes for each, beside its texts.


@dataclass(eq=False)
class GroupMember:
    id: str
    instance_id: str | None  # Set by a static member, which keeps its partitions while it restarts.
    client_id: str
    client_host: str
    session_timeout_s: float = 0
    rebalance_timeout_s: float = 0
    protocols: dict[str, bytes] = field(default_factory=dict)  # Best first. Empty while it only has its ID.
    joined_bytes: int = 0
    assignment: bytes = b""
    waiting: asyncio.Future[Reply] | None = None  # For the answer to its join or, in the second phase, its sync.
    expiry: asyncio.TimerHandle | None = None


def joined_bytes(protocols: Mapping[str, bytes], *names: str | None) -> int:
    sent_bytes = sum(len(name) + len(metadata) + _PROTOCOL_BYTES for name, metadata in protocols.items())
    return _MEMBER_BYTES + sent_bytes + sum(len(name or "") for name in names)


@dataclass
class MemberQuota:
    """The memory quota for the groups that one user has started, so that no user can shut the others out."""

    used_bytes: int = 0

    def use(self, more_bytes: int) -> None:
        if more_bytes > 0 and self.used_bytes + more_bytes > MAX_USER_BYTES:
            raise RefusedError(Code.GROUP_MAX_SIZE_REACHED)
        self.used_bytes += more_bytes
