"""Shared and exclusive locks on the names of tables, topics, functions and jobs."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from rsqldb_storage.errors import Error

LOCK_TIMEOUT_S = 60.0


class LockTimeoutError(Error):
    """Another script held a lock for too long. Nothing was run."""


class Resource(NamedTuple):
    kind: str
    name: str
    session: int = 0
    """Tells apart the things that belong to one session, such as temporary tables."""


@dataclass
class LockSet:
    shared: set[Resource] = field(default_factory=set)
    exclusive: set[Resource] = field(default_factory=set)

    @classmethod
    def union(cls, sets: Iterable["LockSet"]) -> Self:
        whole = cls()
        for each in sets:
            whole.shared |= each.shared
            whole.exclusive |= each.exclusive
        return whole

    def covers(self, other: "LockSet") -> bool:
        return other.exclusive <= self.exclusive and other.shared <= self.shared | self.exclusive

    def conflicts(self, other: "LockSet") -> set[Resource]:
        return (self.exclusive & other.exclusive) | (self.exclusive & other.shared) | (self.shared & other.exclusive)


class LockTable:
    """An owner takes all its locks at once and afterwards only gives some up, so owners cannot deadlock."""

    def __init__(self) -> None:
        self.version = 0
        """Rises whenever an exclusive lock is released, that is, whenever something may have changed."""
        self._changed = threading.Condition()
        self._held: dict[object, LockSet] = {}
        self._waiting: dict[object, LockSet] = {}

    def acquire(self, owner: object, locks: LockSet) -> None:
        with self._changed:
            self._waiting[owner] = locks
            try:
                if not self._changed.wait_for(lambda: not self._blockers(owner), LOCK_TIMEOUT_S):
                    kind, name, _ = min(self._blockers(owner))
                    raise LockTimeoutError(
                        f"an earlier script is still changing the {kind} {name}; send this one later"
                    )
                self._held[owner] = locks
            finally:
                del self._waiting[owner]
                self._changed.notify_all()

    def try_acquire(self, owner: object, locks: LockSet) -> bool:
        """Take the locks only if that needs no waiting."""
        with self._changed:
            self._waiting[owner] = locks
            is_free = not self._blockers(owner)
            del self._waiting[owner]
            if is_free:
                self._held[owner] = locks
            return is_free

    def keep_only(self, owner: object, locks: LockSet) -> None:
        """`locks` must be among those that the owner holds."""
        with self._changed:
            self.release(owner)
            self._held[owner] = locks

    def release(self, owner: object) -> None:
        with self._changed:
            if (held := self._held.pop(owner, None)) is not None:
                self.version += bool(held.exclusive)
                self._changed.notify_all()

    def is_locked(self, resource: Resource) -> bool:
        """Whether somebody holds it exclusively."""
        with self._changed:
            return any(resource in held.exclusive for held in self._held.values())

    def _blockers(self, owner: object) -> set[Resource]:
        """A shared lock also waits for earlier requests to have it exclusively, or those could wait for ever."""
        wanted = self._waiting[owner]
        blockers = set[Resource]().union(*map(wanted.conflicts, self._held.values()))
        for other, earlier in self._waiting.items():
            if other is owner:
                break
            blockers |= wanted.shared & earlier.exclusive
        return blockers
