"""The root of every error that a user can cause, and the errors of storage."""


class Error(Exception):
    """An error in the SQL, the data or the environment. Its text is complete: show it without a traceback."""


class StorageError(Error):
    """A topic could not be read or written."""


class UnavailableError(StorageError):
    """A transient error, such as a full disk or a server that is down. The same call may work later."""


class BrokerDownError(UnavailableError):
    """An outside broker does not answer, or not in time. A job waits for it without a time limit."""


class AccessError(StorageError):
    """An outside broker has refused the credentials, or they lack a right."""


class SettingError(StorageError):
    """A name, setting or argument that storage does not accept."""


class UnknownTopicError(StorageError):
    """There is no topic of that name."""


class TopicExistsError(StorageError):
    """There is a topic of that name already."""


class FolderInUseError(StorageError):
    """Another process has the data folder open."""


class FencedError(StorageError):
    """A newer epoch of the same writer has written, so this one must stop."""


class CorruptionError(StorageError):
    """Stored bytes are not what was written. The text gives their location."""


class ExpiredError(StorageError):
    """The offsets from `offset` up to `first_offset` were asked for, but are gone."""

    def __init__(self, topic: str, shard: int, offset: int, first_offset: int) -> None:
        super().__init__(
            f"offsets {offset} to {first_offset - 1} of topic '{topic}', shard {shard}, have expired; "
            f"the first that is left is {first_offset}"
        )
        self.topic, self.shard, self.offset, self.first_offset = topic, shard, offset, first_offset


class NotLeaderError(UnavailableError):
    """Only the leader takes writes."""


class NoFollowerError(UnavailableError):
    """Replication is synchronous, and no follower confirms writes."""


class ReplicaMismatchError(StorageError):
    """This store cannot be copied, or not to or from that one. Trying again will not help."""
