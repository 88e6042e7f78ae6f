from rsqldb_storage.errors import StorageError


class MalformedError(StorageError):
    """Bytes that RocketMQ's protocol does not allow, or that are past a limit."""
