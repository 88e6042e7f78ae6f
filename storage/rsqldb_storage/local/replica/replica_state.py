"""A replicated store's role, epoch and history of leaders, as kept in `store/replication`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from rsqldb_storage.common.disk import Buffer
from rsqldb_storage.format import metadata
from rsqldb_storage.local.topic_registry import new_id

_MAX_TERMS = 1000
_MAX_PEERS = 8


class Term(NamedTuple):
    """The part of the log that one leader wrote in one run.

    Two logs that share a term agree up to its end in the shorter.
    """

    id: str
    epoch: int
    start: int


class ReplicaState(NamedTuple):
    """The contents of `store/replication`."""

    database: str | None = None  # The same in all copies. None until a new follower has met its leader.
    is_leader: bool = False
    epoch: int = 0  # The highest epoch that it has heard of.
    terms: Sequence[Term] = ()
    is_synchronous: bool = False
    is_alone: bool = False  # It waits for no follower until one has caught up.
    leader: str | None = None
    peers: Sequence[str] = ()
    told_to_follow: str | None = None  # The last such setting. Given again, it undoes no promotion since.
    cut_at: int | None = None  # The log past here is invalid, and is truncated when the store next opens.
    promoted_ns: int = 0  # By the wall clock. Of two that were promoted to one epoch, the later leads.

    def packed(self) -> bytes:
        return metadata.pack(self._asdict())

    @staticmethod
    def unpack(data: Buffer, place: object) -> ReplicaState:
        fields = metadata.unpack(data, place)
        return ReplicaState(**fields | {"terms": terms_from(fields["terms"])})

    def promoted(self, now_ns: int) -> ReplicaState:
        if self.is_leader:
            return self._replace(is_alone=True)
        return self._replace(is_leader=True, is_alone=True, epoch=self.epoch + 1, leader=None, promoted_ns=now_ns)

    def with_new_term(self, end: int) -> ReplicaState:
        earlier = [term for term in self.terms if term.start < end]
        return self._replace(terms=[*earlier, Term(new_id(), self.epoch, end if earlier else 0)][-_MAX_TERMS:])

    def with_peers(self, *urls: str | None) -> ReplicaState:
        new = [url for url in dict.fromkeys(urls) if url and url not in self.peers]
        return self._replace(peers=[*self.peers, *new][-_MAX_PEERS:]) if new else self


def terms_from(plain: Sequence[Any]) -> list[Term]:
    return [Term(*term) for term in plain]


def parting(ours: Sequence[Term], theirs: Sequence[Term]) -> tuple[int, int]:
    """The epoch in which two logs diverge, and the position up to which they agree."""
    places = {term.id: at for at, term in enumerate(theirs)}
    for at, term in reversed(list(enumerate(ours))):
        if term.id in places:
            successors = [*ours[at + 1 :][:1], *theirs[places[term.id] + 1 :][:1]]
            return term.epoch, min((successor.start for successor in successors), default=2**63)
    return 0, 0
