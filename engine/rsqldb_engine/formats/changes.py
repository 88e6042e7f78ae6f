"""Labels weighted rows with Flink's row kinds: insert, update before, update after and delete."""

from collections.abc import Sequence

import polars as pl

from rsqldb_engine.core.batch import WEIGHT

OP = "_op"
ROW = "_row"
INSERT, BEFORE, AFTER, DELETE = "+I", "-U", "+U", "-D"

_PAIR = "_pair"


def label_changes(frame: pl.DataFrame, key: Sequence[str] | None) -> pl.DataFrame:
    """The rows with `OP` first and no `WEIGHT`. Deletes come first, and each `-U` stands just before its `+U`.

    A removal and an addition with the same unique key are an update. With no key, there are only inserts and deletes.
    """
    if WEIGHT not in frame.columns:
        return frame.select(pl.repeat(INSERT, frame.height).alias(OP), pl.all())
    changes = order_changes(frame, key)
    return frame.drop(WEIGHT)[changes[ROW]].select(changes[OP], pl.all())


def order_changes(frame: pl.DataFrame, key: Sequence[str] | None) -> pl.DataFrame:
    """`ROW` and `OP` of each of a weighted frame's rows, in the order in which to tell them."""
    added, row = pl.col(WEIGHT) > 0, pl.col(ROW)
    names = [f"key{number}" for number in range(len(key or ()))]
    keys = [frame[column].alias(name) for column, name in zip(key or (), names, strict=True)]
    rows = pl.DataFrame([frame[WEIGHT], *keys]).with_row_index(ROW)
    if key is None or frame[WEIGHT].min() == frame[WEIGHT].max():
        op = pl.when(added).then(pl.lit(INSERT)).otherwise(pl.lit(DELETE))
        return rows.sort(WEIGHT, maintain_order=True).select(ROW, op.alias(OP))
    addition, paired = pl.when(added).then(row).max(), added.any() & ~added.all()
    if names:
        addition, paired = addition.over(names), paired.over(names)
    op = (
        pl.when(paired & added)
        .then(pl.lit(AFTER))
        .when(paired)
        .then(pl.lit(BEFORE))
        .when(added)
        .then(pl.lit(INSERT))
        .otherwise(pl.lit(DELETE))
    )
    labelled = rows.with_columns(op.alias(OP), addition.alias(_PAIR))
    return labelled.sort(_PAIR, WEIGHT, nulls_last=False, maintain_order=True).select(ROW, OP)
