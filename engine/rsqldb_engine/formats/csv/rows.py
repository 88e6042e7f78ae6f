"""Finds the rows of a CSV file. A row spans several lines if a quoted cell holds line breaks."""

import numpy as np
import polars as pl

from rsqldb_engine.formats.csv.dialect import Dialect
from rsqldb_engine.formats.csv.splitting import UNSOUND, split_rows
from rsqldb_engine.formats.text.spans import Spans, count_of, readable, without_byte_order_marks
from rsqldb_storage.common.values import Integers, Values

MAX_BROKEN_ROW_BYTES = 4 << 20
"""A quote that is still open after this much is taken for a mistake."""


def row_bounds(lines: Values, dialect: Dialect, *, more_follow: bool) -> Integers:
    """The first line of each whole row, then the line after the last. It stops where later lines must decide.

    A line whose quote is never closed soundly is a row by itself, so that it takes no good row with it.
    """
    bounds = np.ones(len(lines) + 1, np.bool_)
    data = np.ascontiguousarray(lines.data)
    if not dialect.quote or not count_of(data, ord(dialect.quote)):
        return bounds.nonzero()[0]
    if (split_rows(data, without_byte_order_marks(data, Spans.of(lines)), dialect).counts != UNSOUND).all():
        return bounds.nonzero()[0]
    separator, cell, inside = dialect.patterns()
    quote, text = f"\\x{ord(dialect.quote):02x}", readable(lines).str.strip_prefix("\ufeff")
    opens = text.str.contains(f"^(?:{cell}{separator})* *{quote}{inside}$").to_numpy().nonzero()[0]
    if not len(opens):
        return bounds.nonzero()[0]
    stays_open = f"^{inside}(?:{quote} *{separator}(?:{cell}{separator})* *{quote}{inside})?$"
    deciding = np.append((~text.str.contains(stays_open)).to_numpy().nonzero()[0], len(lines))
    closes = np.append(text.str.contains(f"^{inside}{quote} *(?:{separator}{cell})*\r?$").to_numpy(), False)
    lasts = deciding[deciding.searchsorted(opens, "right")]
    short = lines.offsets.take(lasts + 1, mode="clip") - lines.offsets[opens] <= MAX_BROKEN_ROW_BYTES
    undecided = short & (lasts == len(lines)) & more_follow
    joined = short & closes[lasts]
    # Whether a line opens a row depends on the rows before it. This loop sees only rows of several lines.
    taken = -1
    for first, last, waits in (
        pl.DataFrame({"first": opens, "last": lasts, "waits": undecided}).filter(joined | undecided).iter_rows()
    ):
        if first > taken and waits:
            return bounds[: first + 1].nonzero()[0]
        if first > taken:
            bounds[first + 1 : last + 1], taken = False, last
    return bounds.nonzero()[0]
