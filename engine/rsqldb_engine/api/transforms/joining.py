"""Joins of two keyed streams."""

from dataclasses import replace
from functools import partial
from typing import Any

import polars as pl

from rsqldb_engine.api.errors import PipelineError, unknown
from rsqldb_engine.api.graph import TIME, StreamInfo, StreamTime, column
from rsqldb_engine.api.transforms.grouping import KeyGrouping
from rsqldb_engine.core.expressions import CompiledExpressions
from rsqldb_engine.operators.joins.interval import IntervalJoin
from rsqldb_engine.operators.joins.lookup import LookupJoin
from rsqldb_engine.operators.joins.regular import Join
from rsqldb_engine.operators.joins.side import Side

_KINDS = ("inner", "left", "right", "full")
_SUFFIX = "_right"


def joined(left: KeyGrouping, right: KeyGrouping, how: str, within_us: int | None) -> StreamInfo:
    if how not in _KINDS:
        raise unknown("kind of join", how, _KINDS)
    shared: dict[str, Any] = {"kind": how, "null_safe": [False] * len(left.keys), "mark": None}
    if within_us is None:
        pair = _Pair(left, right, timed=False)
        operator = partial(Join, left=pair.left, right=pair.right, ttl_us=None, **shared, **pair.arguments)
        info = pair.through("join", operator, how)
        updating = how != "inner" or left.info.updating or right.info.updating
        return replace(info, time=None, updating=updating, revised=False)
    (one, one_time), (other, other_time) = (side.info.timely("a join with within=") for side in (left, right))
    pair = _Pair(replace(left, info=one), replace(right, info=other), timed=True)
    if one_time.revisable or other_time.revisable:  # No record is late, so none can be forgotten.
        near = CompiledExpressions(
            ((pl.col(TIME).cast(pl.Int64) - pl.col(_right(TIME)).cast(pl.Int64)).abs() <= within_us,)
        )
        shared |= pair.arguments | {"condition": near}
        operator = partial(Join, left=pair.left, right=pair.right, ttl_us=None, **shared)
        info = pair.through(f"join within {within_us}, with no delay", operator, how)
        time = StreamTime(one_time.dtype, max(one_time.lag_us, other_time.lag_us), judged=True, revisable=True)
        return replace(info, time=time, updating=how != "inner" or one.updating or other.updating, revised=False)
    shared |= {"left": pair.left, "right": pair.right, "lower_us": -within_us, "upper_us": within_us}
    info = pair.through(f"join within {within_us}", partial(IntervalJoin, **shared, **pair.arguments), how)
    # A record with no partner is written only once that is sure.
    lag_us = max(one_time.lag_us, other_time.lag_us) + (0 if how == "inner" else within_us)
    return replace(info, time=StreamTime(one_time.dtype, lag_us, judged=True))


def looked_up(probes: KeyGrouping, table: KeyGrouping, how: str) -> StreamInfo:
    if how not in _KINDS[:2]:
        raise unknown("kind of lookup", how, _KINDS[:2])
    pair = _Pair(probes, table, timed=False, keeps_time=probes.info.time is not None)
    shared: dict[str, Any] = {"kind": how, "latest_only": not table.info.updating, "ttl_us": None, **pair.arguments}
    return pair.through("lookup", partial(LookupJoin, probe=pair.left, table=pair.right, **shared), how)


def _right(name: str) -> str:
    return f"right{name}"


class _Pair:
    """The two sides, with no column name in common, and the fields that come of them."""

    def __init__(self, left: KeyGrouping, right: KeyGrouping, *, timed: bool, keeps_time: bool = False) -> None:
        types = [[side.info.fields[key] for key in side.keys] for side in (left, right)]
        if types[0] != types[1] or not left.keys:
            raise PipelineError(f"a join needs keys of the same types on both sides, not {types[0]} and {types[1]}")
        self._one, self._other, self._timed = left, right, timed
        ours = (left.info if timed or keeps_time else replace(left.info, time=None)).schema
        self._theirs = (right.info if timed else replace(right.info, time=None)).schema
        self.left = Side(ours, list(map(column, left.keys)), left.info.updating)
        theirs = {_right(name): dtype for name, dtype in self._theirs.items()}
        self.right = Side(theirs, [_right(column(key)) for key in right.keys], right.info.updating)
        if timed and left.info.time and right.info.time:
            self.left = replace(self.left, time=TIME, watermark_lag=left.info.time.watermark_lag)
            self.right = replace(self.right, time=_right(TIME), watermark_lag=right.info.time.watermark_lag)
        self._added = self._added_fields()
        labels = left.info.labels | {_right(column(old)): new for new, old in self._added.items()}
        self.arguments: dict[str, Any] = {"condition": None, "outputs": [*ours, *theirs], "labels": labels}

    def through(self, label: str, operator: Any, how: str) -> StreamInfo:
        one, other = self._one.info, self._other.info
        renamed = other.derive("right side", {_right(name): pl.col(name) for name in self._theirs})
        keeps = how, [(side.schema, side.keys, side.updating) for side in (self.left, self.right)]
        info = one.then(label, operator, renamed, keeps=keeps)
        info = replace(info, node=replace(info.node, looked_up=label == "lookup"))
        outputs = {column(new): pl.col(_right(column(old))) for new, old in self._added.items()}
        if how in ("right", "full"):
            outputs |= {key: pl.coalesce(key, its) for key, its in zip(self.left.keys, self.right.keys, strict=True)}
        if self._timed:
            outputs[TIME] = pl.max_horizontal(TIME, _right(TIME))
        fields = {**one.fields, **{new: other.fields[old] for new, old in self._added.items()}}
        return replace(info.derive("joined", outputs, self.left.schema), fields=fields, key=self._key(how))

    def _key(self, how: str) -> tuple[str, ...] | None:
        """The left side's, where each of its records has at most one partner."""
        theirs = self._other.info.key
        single = theirs is not None and set(theirs) <= set(self._other.keys)
        return self._one.info.key if single and how in ("inner", "left") else None

    def _added_fields(self) -> dict[str, str]:
        """The right side's name for each field that it adds."""
        ours, theirs = self._one.info.fields, [name for name in self._other.info.fields if name not in self._other.keys]
        added = {name + _SUFFIX if name in ours else name: name for name in theirs}
        if len(added) < len(theirs) or added.keys() & ours.keys():
            raise PipelineError(
                f"both sides have a field whose name is taken with {_SUFFIX} too; rename it with select"
            )
        return added
