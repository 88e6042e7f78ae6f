"""The leader's side of replication: answering a follower's fetch."""

from __future__ import annotations

from rsqldb_storage.engines.commitlog.copying import LogRange, range_from
from rsqldb_storage.errors import ReplicaMismatchError
from rsqldb_storage.local.replica.role import Role
from rsqldb_storage.replication.fetch import FetchRequest, FetchResponse

STRETCH_BYTES = 4 << 20


def answer(role: Role, ask: FetchRequest, wait_s: float = 0, max_bytes: int = STRETCH_BYTES) -> FetchResponse:
    """Waits up to `wait_s` for something to send."""
    if ask.database not in (None, role.replica_state.database) and role.replica_state.database is not None:
        raise ReplicaMismatchError("the follower's folder holds a copy of another database; give it an empty one")
    if ask.database is not None and not role.is_replicated:
        raise ReplicaMismatchError("the follower's folder holds a copy of a database, and the leader's is not that one")
    role.begin_leading()
    if role.leads and ask.epoch > role.replica_state.epoch:
        role.follow(None, ask.epoch)
    is_current = (
        role.opened_as_leader and ask.term == role.replica_state.terms[-1].id and ask.epoch == role.replica_state.epoch
    )
    if is_current and ask.takes_over:
        role.follow(ask.url)
        role.log.locked(role.log.segments.flush)  # Under the lock, so that it comes after any write under way.
    else:
        role.check_leads()
    role.change(lambda state: state.with_peers(ask.url))
    log, log_range = role.log, LogRange(ask.position, 0, b"")
    if is_current:
        _hear(role, ask)
        role.quorum.wait(lambda: log.segments.flushed > ask.position or not role.leads, wait_s)
        log_range = log.locked(lambda: range_from(log, ask.position, max_bytes))
    state = role.replica_state
    assert state.database is not None
    peers = [url for url in state.peers if url != ask.url]
    terms = None if is_current else state.terms
    return FetchResponse(
        state.database,
        state.terms[-1].epoch,
        state.is_synchronous,
        peers,
        terms,
        log_range,
        log.segments.flushed,
    )


def _hear(role: Role, ask: FetchRequest) -> None:
    """Records a follower's progress.

    A leader that was alone first makes writes wait again, and reports that it is synchronous once the follower has all
    that it did not wait for.
    """
    segments = role.log.segments
    role.record_progress(ask.url, min(ask.confirmed, segments.flushed))
    if not role.replica_state.is_alone:
        return
    if role.rejoined_at is None and ask.confirmed and segments.flushed - ask.confirmed <= STRETCH_BYTES:
        role.rejoined_at = 2**63  # Writes wait from here on, so that none slips in behind the position taken next.
        role.rejoined_at = segments.end
        role.log.flush()
    if role.rejoined_at is not None and ask.confirmed >= role.rejoined_at:
        role.change(lambda state: state._replace(is_alone=False))
