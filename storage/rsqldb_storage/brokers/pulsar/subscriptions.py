"""Stores a group's offsets as a Pulsar subscription, so that Pulsar's tools show its backlog and Pulsar retains it."""

from contextlib import suppress

from rsqldb_storage.brokers.pulsar import offsets
from rsqldb_storage.brokers.pulsar.admin import ConflictError, PulsarAdmin
from rsqldb_storage.errors import UnknownTopicError

# Once a ledger is deleted, nothing tells whether a reader had reached its end. So a second subscription stays one
# entry behind, and keeps the ledger: if that is gone all the same, messages have expired.
_ANCHOR = ".anchor"


def is_group(subscription: str) -> bool:
    return not subscription.endswith(_ANCHOR) and not subscription.startswith(("reader-", "pulsar.", "__"))


class Subscriptions:
    """Reads and moves the subscriptions that represent our groups."""

    def __init__(self, admin: PulsarAdmin) -> None:
        self._admin = admin
        self._committed: dict[tuple[str, str], int] = {}

    def commit(self, partition: str, group: str, offset: int) -> None:
        if self._committed.get((partition, group)) == offset:
            return
        ledger, entry = offsets.entry_of(offset)
        self._move(f"{partition}/subscription/{group}{_ANCHOR}", ledger, max(entry - 1, 0))
        self._move(f"{partition}/subscription/{group}", ledger, entry)
        self._committed[partition, group] = offset

    def forget(self, partition: str, group: str) -> None:
        self._committed.pop((partition, group), None)
        for name in (group, group + _ANCHOR):
            with suppress(UnknownTopicError):
                self._admin.call("DELETE", f"{partition}/subscription/{name}")

    def _move(self, path: str, ledger: int, entry: int) -> None:
        position = {"ledgerId": ledger, "entryId": entry}
        try:
            self._admin.call("POST", f"{path}/resetcursor", position)
        except UnknownTopicError:
            with suppress(ConflictError):
                self._admin.call("PUT", path, position)
