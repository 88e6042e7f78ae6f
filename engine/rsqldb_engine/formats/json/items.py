"""Finding all the elements of arrays, or all the members of objects."""

from dataclasses import dataclass

import numpy as np

from rsqldb_engine.formats.json.grammar import (
    ARRAY,
    BLANK,
    BROKEN,
    COMMA,
    INVALID,
    OBJECT,
    SOUND,
    TO_CLOSING,
    errors_of,
    new_stack,
    peek,
    skip_name,
    skip_space,
    skip_value,
)
from rsqldb_engine.formats.parsed import RowErrors
from rsqldb_engine.formats.protocols import MAX_NESTING
from rsqldb_engine.formats.text.spans import Spans
from rsqldb_engine.kernels import Out, kernel
from rsqldb_storage.common.values import Bytes, Integers, Mask

__all__ = ["ARRAY", "OBJECT", "Items", "find_items"]


@dataclass(frozen=True)
class Items:
    """The members of the documents that are objects, or the elements of those that are arrays."""

    offsets: Integers
    """Each document's first item, and then the number of items."""
    names: Spans
    """With their quotes. Arrays have none."""
    values: Spans
    blank: Mask
    """By document."""
    errors: RowErrors

    @property
    def owners(self) -> Integers:
        """Each item's document."""
        return np.arange(len(self.blank)).repeat(np.diff(self.offsets))


def find_items(data: Bytes, documents: Spans, container: int) -> Items:
    """`container` is ARRAY or OBJECT. A document that is not valid, or is not such a container, has no items."""
    count, has_names = len(documents), container == OBJECT
    least_item_bytes = len('"":0,' if has_names else "0,")
    room = int((documents.ends - documents.starts).sum()) // least_item_bytes + 1
    found = np.empty((2 + 2 * has_names, room), np.int64)
    offsets, statuses = np.zeros(count + 1, np.int64), np.empty(count, np.uint8)
    unsound = _scan(data, documents.starts, documents.ends, container, new_stack(), found.ravel(), offsets, statuses)
    found = found[:, : offsets[-1]]
    names = Spans(*found[2:]) if has_names else Spans.empty(0)
    errors = errors_of(data, documents, statuses) if unsound else []
    return Items(offsets, names, Spans(*found[:2]), statuses == BLANK, errors)


@kernel
def _scan(
    data: Bytes,
    starts: Integers,
    ends: Integers,
    opening: int,
    stack: Out[Bytes],
    found: Out[Integers],
    offsets: Out[Integers],
    statuses: Out[Bytes],
) -> int:
    """Fills `found` with the values' starts and ends, then the names'. Gives the number of broken documents."""
    room, items, broken = len(found) // (4 if opening == OBJECT else 2), 0, 0
    for row in range(len(starts)):
        end = ends[row]
        at = skip_space(data, starts[row], end)
        statuses[row] = SOUND if at < end else BLANK
        if at < end:
            at = skip_space(data, at + 1, end) if peek(data, at, end) == opening else INVALID
            has_more = peek(data, at, end) != opening + TO_CLOSING
            while has_more:
                if opening == OBJECT:
                    found[2 * room + items] = at
                    found[3 * room + items], at = skip_name(data, at, end)
                found[items] = at
                found[room + items] = at = skip_value(data, at, end, stack, MAX_NESTING - 1)
                items += at <= end
                at = skip_space(data, at, end)
                has_more = peek(data, at, end) == COMMA
                at = skip_space(data, at + has_more, end)
            if peek(data, at, end) != opening + TO_CLOSING or skip_space(data, at + 1, end) != end:
                statuses[row], items, broken = BROKEN, offsets[row], broken + 1
        offsets[row + 1] = items
    return broken
