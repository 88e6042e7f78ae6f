"""A partition's BookKeeper ledgers, which hold its entries. Pulsar deletes them whole, oldest first."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote_plus

from rsqldb_storage.adapter import Bounds
from rsqldb_storage.brokers.pulsar import offsets


@dataclass(frozen=True)
class Ledgers:
    """One partition's ledgers and cursors, from its internal stats."""

    bounds: Bounds
    after_last_entry: int  # Known for a while even when the entry has been deleted.
    subscriptions: dict[str, int]  # The offset that each reads next.

    @staticmethod
    def of(internal_stats: dict[str, Any]) -> "Ledgers":
        after_last_entry = offsets.after(internal_stats["lastConfirmedEntry"])
        first = offsets.of_entry(min(ledger["ledgerId"] for ledger in internal_stats["ledgers"]), 0)
        cursors = internal_stats["cursors"].items()
        subscriptions = {unquote_plus(name): offsets.after(cursor["markDeletePosition"]) for name, cursor in cursors}
        return Ledgers(Bounds(first, max(first, after_last_entry)), after_last_entry, subscriptions)

    def has_lost(self, offset: int) -> bool:
        """Whether messages from `offset` on may have been deleted.

        A reader is at a ledger's very start only if the partition was empty, and a restart drops an empty ledger.
        """
        return offset < min(self.bounds.first_offset, self.after_last_entry) and offset % offsets.LEDGER > 0


# A partition of a topic that the broker made by itself is there only once a client has used it.
UNUSED = Ledgers(Bounds(0, 0), 0, {})
