"""The bitmap of a run's deleted rows. It is stored in pages, so that a checkpoint writes only changed ones."""

from dataclasses import dataclass

import numpy as np

from rsqldb_engine.core.arrays import Indices, is_sorted
from rsqldb_engine.state.backend.local_store import LocalStateStore, new_id

PAGE_ROWS = 1 << 17


@dataclass(frozen=True)
class BitmapPage:
    """One stored page of the bitmap."""

    id: bytes
    bits: bytes


class DeletionVector:
    def __init__(self, rows: int) -> None:
        self.mask = np.ones(rows, np.bool_)
        self.count = rows
        self.first = 0
        """No earlier row can be found. Timers are deleted from the front, and searches should not wade through them."""
        self._pages: dict[int, BitmapPage] = {}
        self._changed: set[int] = set()

    def delete(self, rows: Indices) -> None:
        if len(rows) > 1:
            rows = rows if is_sorted(rows) else np.sort(rows)
            rows = rows[np.append(True, rows[1:] != rows[:-1])]
        rows = rows[self.mask[rows]]
        if len(rows):
            self.mask[rows] = False
            self.count -= len(rows)
            self._changed.update(np.bincount(rows // PAGE_ROWS).nonzero()[0].tolist())
            self.skip_to(self.first)

    def skip_to(self, row: int) -> None:
        self.first = max(self.first, row)
        if self.first < len(self.mask) and not self.mask[self.first]:
            self.first += int(self.mask[self.first :].argmax())

    def pages(self) -> dict[int, BitmapPage]:
        """The pages that have deleted rows, as they are now."""
        for number in self._changed:
            bits = np.packbits(self.mask[number * PAGE_ROWS : (number + 1) * PAGE_ROWS])
            self._pages[number] = BitmapPage(new_id(), bits.tobytes())
        self._changed.clear()
        return dict(self._pages)

    def restore(self, local_store: LocalStateStore, pages: dict[int, bytes]) -> None:
        for number, item in pages.items():
            page = self._pages[number] = BitmapPage(item, local_store.read(item, 0, 1))
            rows = self.mask[number * PAGE_ROWS : (number + 1) * PAGE_ROWS]
            rows[:] = np.unpackbits(np.frombuffer(page.bits, np.uint8), count=len(rows))
        if pages:
            self.count = int(np.count_nonzero(self.mask))
            self.skip_to(0)
