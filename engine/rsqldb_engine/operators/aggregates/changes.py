"""Turns groups' results before and after a step into retractions and additions."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import Indices, Mask, gather, project, stable_order
from rsqldb_engine.core.batch import WEIGHT
from rsqldb_engine.core.step import Step
from rsqldb_engine.operators.aggregates.accumulators import reject_overflows
from rsqldb_engine.operators.common.frames import places_within
from rsqldb_engine.operators.common.groups import GroupIndex, differs, take_or_null


def as_changes(rows: pl.DataFrame, removed: Indices, added: Indices) -> pl.DataFrame:
    """The rows at `removed` as removals, and then those at `added` as additions."""
    weights = np.ones(len(removed) + len(added), np.int8)
    weights[: len(removed)] = -1
    return gather(rows, np.concatenate([removed, added])).hstack([pl.Series(WEIGHT, weights)])


def unchanged(answers: Sequence[pl.Series], overflows: Mapping[str, Mask], before: Indices, after: Indices) -> Mask:
    """Which of the rows at `before` have the same answers as their counterparts at `after`."""
    # The columns are gathered one by one, as the first is often enough to tell.
    old = (take_or_null(column, before) for column in answers)
    new = (take_or_null(column, after) for column in answers)
    same = ~differs(old, new, len(before))
    for overflowed in overflows.values():
        same &= overflowed[before] == overflowed[after]
    return same


def write_changes(
    rows: pl.DataFrame,
    overflows: Mapping[str, Mask],
    removed: Indices,
    added: Indices,
    labels: Mapping[str, str],
    step: Step,
) -> pl.DataFrame:
    """As `as_changes`, but a row that overflows goes to the rejects, and is withdrawn from there."""
    written = np.concatenate([removed, added])
    masks = {output: overflowed[written] for output, overflowed in overflows.items()}
    return reject_overflows(as_changes(rows, removed, added), masks, labels, step)


def apply_batch(stored: pl.DataFrame, batch: pl.DataFrame) -> tuple[Mask, pl.DataFrame]:
    """Which stored rows a batch removes, and the rows that it adds, without `WEIGHT`.

    Rows are compared on the batch's columns. A removal that finds no row, which may have expired, does nothing.
    """
    removed = np.zeros(stored.height, np.bool_)
    if WEIGHT not in batch:
        return removed, batch
    names = [name for name in batch.columns if name != WEIGHT]
    rows, adds = project(batch, names), batch[WEIGHT].to_numpy() > 0
    if adds.all():
        return removed, rows
    equal = GroupIndex.by(project(stored, names).vstack(gather(rows, np.flatnonzero(~adds))), names)
    ids, removals = equal.ids[: stored.height], np.bincount(equal.ids[stored.height :], minlength=equal.count)
    candidates = np.flatnonzero(removals[ids])
    candidates = candidates[stable_order(ids[candidates])]
    removed[candidates[places_within(ids[candidates]) < removals[ids[candidates]]]] = True
    return removed, gather(rows, np.flatnonzero(adds))
