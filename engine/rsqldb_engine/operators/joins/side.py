"""One input of a join."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import Mask, frame_of
from rsqldb_engine.core.time import WatermarkLag
from rsqldb_engine.operators.distribution import Distribution

JoinKind = Literal["inner", "left", "right", "full", "semi", "anti", "mark"]
"""A semi, anti or mark join gives left rows alone: those with a match, those without, or all with a Boolean for it."""


@dataclass(frozen=True)
class Side:
    """One input's columns and keys. The two sides have no column name in common, and their keys agree in type."""

    schema: Mapping[str, pl.DataType]
    keys: Sequence[str]
    updating: bool = False
    time: str | None = None
    watermark_lag: WatermarkLag | None = None

    def __post_init__(self) -> None:
        if len(set(self.keys)) < len(self.keys):
            raise ValueError("a column can be only one of a side's keys")

    def probes_for(self, other: "Side", rows: pl.DataFrame) -> pl.DataFrame:
        """The rows' keys, under the other side's names."""
        keys = [rows.get_column(ours).alias(theirs) for ours, theirs in zip(self.keys, other.keys, strict=True)]
        return frame_of(keys, rows.height)

    def can_match(self, rows: pl.DataFrame, null_safe: Sequence[bool] = ()) -> Mask:
        """False where a key is NULL, unless that key is compared null-safely."""
        possible = np.ones(rows.height, np.bool_)
        for place, name in enumerate(self.keys):
            key = rows.get_column(name)
            if key.has_nulls() and not (null_safe and null_safe[place]):
                possible &= key.is_not_null().to_numpy()
        return possible

    def clock(self) -> tuple[str, WatermarkLag]:
        """The time column and its watermark lag, for a join that needs them."""
        assert self.time is not None and self.watermark_lag is not None
        return self.time, self.watermark_lag


def distribution_of(kind: JoinKind, left: Side, right: Side) -> Distribution:
    padded = {"inner": (), "right": (0,), "full": (0, 1)}.get(kind, (1,))
    return Distribution(
        keys=[left.keys, right.keys], inputs=[left.schema, right.schema], padded=padded, keeps_order=False
    )
