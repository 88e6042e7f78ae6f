"""The root of every error that a user can cause, and the errors of storage."""


class Error(Exception):
    """A fault in the SQL, the data or the surroundings. Its text is complete: show it without a traceback."""


class StorageError(Error):
    """A topic could not be read or written."""


class UnavailableError(StorageError):
    """A passing fault, such as a full disk or a server that is down. The same call may work later."""
