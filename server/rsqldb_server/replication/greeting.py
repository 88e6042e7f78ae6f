"""How servers learn of a newer leader, which fences the older."""

from rsqldb_server.faults import log
from rsqldb_server.replication.protocol import Greeting
from rsqldb_storage.replication.role import Role


def greeting_of(role: Role, url: str) -> Greeting:
    standing = role.standing
    return Greeting(url, standing.database, standing.epoch, url if standing.is_leader else standing.leader)


def heed(role: Role, other: Greeting) -> None:
    standing = role.standing
    if other.database is None or other.database != standing.database:
        return
    if other.epoch > standing.epoch:
        if standing.is_leader:
            log.warning("epoch %d has begun elsewhere, so this server stops leading and follows", other.epoch)
        role.follow(other.leader, other.epoch)
    elif other.epoch == standing.epoch and standing.is_leader and other.leader == other.url:
        log.error("%s was promoted too; restart one of the two with --follow-leader and the other's URL", other.url)
