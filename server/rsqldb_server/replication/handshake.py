"""The handshake by which servers learn of a newer leader, which fences the older one."""

from rsqldb_server.errors import log
from rsqldb_server.replication.protocol import Handshake
from rsqldb_storage.local.replica.role import Role


def greeting_of(role: Role, url: str) -> Handshake:
    state = role.replica_state
    leader = url if state.is_leader else state.leader
    return Handshake(url, state.database, state.epoch, leader, state.promoted_ns)


def heed(role: Role, other: Handshake) -> bool:
    """Applies another server's handshake.

    True if this server has led until now, and the other knows of its successor.
    """
    state = role.replica_state
    if other.database is None or other.database != state.database:
        return False
    # A follower that never heard of its leader's promotion is promoted to the same epoch.
    is_rival = state.is_leader and other.epoch == state.epoch and other.leader == other.url
    if other.epoch <= state.epoch and not (is_rival and other.promoted_ns > state.promoted_ns):
        return False
    if state.is_leader:
        log.warning("epoch %d has begun elsewhere, so this server stops leading and follows", other.epoch)
    role.follow(other.leader, other.epoch)
    return state.is_leader
