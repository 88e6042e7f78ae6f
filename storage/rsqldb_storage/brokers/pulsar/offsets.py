"""A message's id as one number, in decimal digits: ledger 12, entry 345, place 6 in its batch is 12_0000345_0006.

Checkpoints hold these numbers, so their layout can never change.
"""

from collections.abc import Sequence

import numpy as np

from rsqldb_storage.common.values import Integers
from rsqldb_storage.errors import StorageError

ENTRY = 10**4
LEDGER = 10**11
_LIMITS = {"ledger ids": 92_000_000, "entries of a ledger": LEDGER // ENTRY - 1, "messages of a batch": ENTRY - 1}


def of_entry(ledger: int, entry: int) -> int:
    """The offset of the entry's first message."""
    _check_limits(ledger, entry, 0)
    return ledger * LEDGER + entry * ENTRY


def after(position: str) -> int:
    """Past the entry that Pulsar calls `ledger:entry`. Its entry -1 stands before a ledger's first."""
    ledger, entry = map(int, position.split(":"))
    return of_entry(ledger, entry + 1)


def of_ids(ledgers: Sequence[int], entries: Sequence[int], places: Sequence[int]) -> Integers:
    """A message that is in no batch has the place -1."""
    parts = np.array([ledgers, entries, places], np.int64).clip(0)
    _check_limits(*parts.max(axis=1).tolist())
    packed: Integers = parts[0] * LEDGER + parts[1] * ENTRY + parts[2]
    return packed


def entry_of(offset: int) -> tuple[int, int]:
    return offset // LEDGER, offset % LEDGER // ENTRY


def distance(start: int, end: int) -> int:
    """In entries, as Pulsar counts a backlog, and at least one. Of several ledgers, only the last is known."""
    if end < start:
        return -distance(end, start)
    return 0 if end == start else max((end - max(start, end - end % LEDGER)) // ENTRY, 1)


def _check_limits(*numbers: int) -> None:
    for number, (name, limit) in zip(numbers, _LIMITS.items(), strict=True):
        if number >= limit:
            raise StorageError(f"Pulsar's {name} have reached {number:,}, and can be read only below {limit:,}")
