"""Why a replicated store refuses."""

from rsqldb_storage.errors import StorageError, UnavailableError


class NotLeaderError(UnavailableError):
    """Only the leader takes writes."""


class NoFollowerError(UnavailableError):
    """Replication is synchronous, and no follower confirms writes."""


class ReplicaMismatchError(StorageError):
    """This store cannot be copied, or not to or from that one. Trying again will not help."""
