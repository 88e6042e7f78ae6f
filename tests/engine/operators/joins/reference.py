"""Joins by nested loops, over rows of a key, a value and perhaps more."""

from collections import Counter
from datetime import datetime, timedelta

import polars as pl

from rsqldb_engine.core.expressions import CompiledExpressions

KINDS = ("inner", "left", "right", "full", "semi", "anti", "mark")
FAILURE = "the values add up to 5"
MICROSECOND = timedelta(microseconds=1)

_AT_MOST = ((pl.col("lv") <= pl.col("rv")).alias("holds"),)
CONDITIONS = {
    "none": None,
    "plain": CompiledExpressions(_AT_MOST),
    "failing": CompiledExpressions(
        _AT_MOST,
        stages=(((pl.col("lv") + pl.col("rv")).alias("total"),),),
        failed=pl.col("total").eq_missing(5),
        reason=pl.format("the values add up to {}", "total"),
    ),
}


def moment(time_us):
    return datetime(1970, 1, 1) + time_us * MICROSECOND


def output_columns(kind, left, right):
    return list(left) if kind in ("semi", "anti", "mark") else [*left, *right]


def equal_keys(left, right, null_safe=False):
    return left[0] == right[0] and (null_safe or left[0] is not None)


def join(kind, lefts, rights, meet, condition, right_width):
    """The result and the rejects, where `meet` says which pairs go to the condition."""
    pairs, rejects = [], Counter()
    for i, left in enumerate(lefts):
        for j, right in enumerate(rights):
            if not meet(left, right) or (condition != "none" and None in (left[1], right[1])):
                continue
            if condition == "failing" and left[1] + right[1] == 5:
                rejects[(*left, *right, FAILURE)] += 1
            elif condition == "none" or left[1] <= right[1]:
                pairs.append((i, j))
    matched_lefts, matched_rights = {i for i, _ in pairs}, {j for _, j in pairs}
    if kind == "mark":
        return Counter((*left, i in matched_lefts) for i, left in enumerate(lefts)), rejects
    if kind in ("semi", "anti"):
        return Counter(left for i, left in enumerate(lefts) if (i in matched_lefts) == (kind == "semi")), rejects
    result = Counter(lefts[i] + rights[j] for i, j in pairs)
    pad = (None,) * right_width
    if kind in ("left", "full"):
        result.update(left + pad for i, left in enumerate(lefts) if i not in matched_lefts)
    if kind in ("right", "full"):
        result.update(pad + right for j, right in enumerate(rights) if j not in matched_rights)
    return result, rejects
