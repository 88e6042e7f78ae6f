"""The context of one step (micro-batch), which is passed to every operator hook."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import polars as pl

from rsqldb_engine.core.time import NO_WATERMARK

REASON = "_reason"


@dataclass(frozen=True)
class Rejected:
    """Rows that go to the rejects in place of the output."""

    rows: pl.DataFrame
    """With `REASON`, and with `ORIGIN` or `WEIGHT` where the input had them. A removal withdraws its reject."""
    labels: Mapping[str, str]
    """The columns to show where no raw message is known, each with the name that the user knows it by."""


@dataclass
class Step:
    """One step, as one operator sees it. Replaying a step gives it the same number, clock and seed."""

    number: int
    now_us: int
    seed: int = 0
    rejected: list[Rejected] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    """What the job reports of this operator, such as `unmatched` and `late` rows. It goes on from step to step."""
    watermark_us: int = NO_WATERMARK
    """The watermark of the operator's input. Unlike the one that `on_watermark` is given, it is never `END_OF_TIME`."""

    def reject(self, rows: pl.DataFrame, reason: str | pl.Expr, labels: Mapping[str, str]) -> None:
        if rows.height:
            text = pl.lit(reason) if isinstance(reason, str) else reason
            self.rejected.append(Rejected(rows.with_columns(text.alias(REASON)), labels))
