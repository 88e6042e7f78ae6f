"""Maps Pulsar's message ids to offsets, in decimal digits: ledger 12, entry 345, batch index 6 is 12_0000345_0006.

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
    """The offset after the entry `ledger:entry`. Entry -1 comes before a ledger's first."""
    ledger, entry = map(int, position.split(":"))
    return of_entry(ledger, entry + 1)


def of_ids(ledgers: Sequence[int], entries: Sequence[int], places: Sequence[int]) -> Integers:
    """The offsets for these ids. A message that is in no batch has the batch index -1."""
    parts = np.array([ledgers, entries, places], np.int64).clip(0)
    _check_limits(*parts.max(axis=1).tolist())
    packed: Integers = parts[0] * LEDGER + parts[1] * ENTRY + parts[2]
    return packed


def entry_of(offset: int) -> tuple[int, int]:
    return offset // LEDGER, offset % LEDGER // ENTRY


def distance(start: int, end: int) -> int:
    """The distance in entries, as Pulsar counts a backlog, and at least one.

    Across ledgers, only the last one counts.
    """
    if end < start:
        return -distance(end, start)
    return 0 if end == start else max((end - max(start, end - end % LEDGER)) // ENTRY, 1)


def _check_limits(*numbers: int) -> None:
    for number, (name, limit) in zip(numbers, _LIMITS.items(), strict=True):
        if number >= limit:
            raise StorageError(f"Pulsar's {name} have reached {number:,}, and can be read only below {limit:,}")
