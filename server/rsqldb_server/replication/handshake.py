"""The handshake by which servers learn of a newer leader, which fences the older one."""

from rsqldb_server.errors import log
from rsqldb_server.replication.protocol import Handshake
from rsqldb_storage.local.role import Role


def greeting_of(role: Role, url: str) -> Handshake:
    standing = role.standing
    leader = url if standing.is_leader else standing.leader
    return Handshake(url, standing.database, standing.epoch, leader, standing.promoted_ns)


def heed(role: Role, other: Handshake) -> bool:
    """Applies another server's handshake.

    True if this server has led until now, and the other knows of its successor.
    """
    standing = role.standing
    if other.database is None or other.database != standing.database:
        return False
    # A follower that never heard of its leader's promotion is promoted to the same epoch.
    is_rival = standing.is_leader and other.epoch == standing.epoch and other.leader == other.url
    if other.epoch <= standing.epoch and not (is_rival and other.promoted_ns > standing.promoted_ns):
        return False
    if standing.is_leader:
        log.warning("epoch %d has begun elsewhere, so this server stops leading and follows", other.epoch)
    role.follow(other.leader, other.epoch)
    return standing.is_leader
