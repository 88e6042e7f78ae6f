"""The right side of a temporal join on event time, as the versions of its keys."""

from dataclasses import dataclass, replace

from rsqldb.common.errors import SqlError
from rsqldb.sql.functions import call
from rsqldb.sql.ir.expressions import FALSE, TRUE, Column, Expression, Literal, all_of
from rsqldb.sql.ir.plan.changes import is_updating
from rsqldb.sql.ir.plan.graph import compute, copy_of, extend, where
from rsqldb.sql.ir.plan.lineage import definition
from rsqldb.sql.ir.plan.nodes import (
    ChangelogNormalize,
    Columns,
    Filter,
    Join,
    Node,
    Over,
    OverCall,
    Project,
    Scan,
    Sort,
    TemporalJoin,
    TopN,
    present,
)

KEEP_A_KEY = ("cast", "require")


@dataclass(frozen=True)
class _History:
    node: Node
    time: Column
    key: Columns = ()
    deleted: Column | None = None


@dataclass(frozen=True)
class Versions:
    node: Node
    """Append-only: a row for each version."""
    time: Column
    deleted: Column | None
    join: TemporalJoin
    """The join, keyed by the versions' key alone."""


def versions_of(join: TemporalJoin) -> Versions:
    history = _history(join.right)
    if is_updating(history.node):
        raise _not_versioned()
    joined = {key: definition(history.node, key.right, KEEP_A_KEY) for key in join.keys}
    wanted = {definition(history.node, column, KEEP_A_KEY): column.label for column in history.key}
    if missing := ", ".join(label for made, label in wanted.items() if made not in joined.values()):
        raise SqlError(f"a temporal join on event time must compare the table's whole key; it lacks {missing}")
    keys = tuple(key for key, made in joined.items() if not wanted or made in wanted)
    others = (call("is_not_distinct_from" if k.null_safe else "=", k.left, k.right) for k in joined if k not in keys)
    keyed = replace(join, keys=keys, condition=all_of([join.condition, *others]))
    return Versions(history.node, history.time, history.deleted, keyed)


def as_regular_join(versions: Versions) -> Join:
    """Without watermarks no version is ever final: each holds until the next, and the join keeps up with them."""
    join, until = versions.join, copy_of(versions.time)
    keys = tuple(key.right for key in join.keys)
    dated = where(versions.node, [call("is_not_null", versions.time)])
    spans = Over(dated, keys, (Sort(versions.time),), (OverCall("lead", until, versions.time, skip_nulls=False),))
    holds = call("or", call("is_null", until), call("<", join.as_of, until))
    condition = all_of([call("<=", versions.time, join.as_of), holds, join.condition])
    right = where(spans, (call("not", deleted) for deleted in present(versions.deleted)))
    return Join(join.left, right, join.kind, condition, join.keys)


def _history(node: Node) -> _History:
    match node:
        case Scan(event_time=event_time) if event_time:
            timed, (time,) = compute(node, [event_time.time], "version_time")
            return _History(timed, time)
        case ChangelogNormalize():
            below = _history(node.input)
            return replace(below, key=node.key, deleted=node.deleted)
        case TopN(ranking="row_number", limit=1, order=(Sort(time, descending=True),)) if time.type.is_timestamp:
            ranked = extend(node.input, ((rank, Literal(1, rank.type)) for rank in present(node.rank)))
            return _History(ranked, time, node.partition)
        case Project():
            below = _history(node.input)
            # Copies, as the left side may have the same table's columns.
            carried = {column: copy_of(column) for column in present(below.time, *below.key, below.deleted)}
            outputs = [(column, value) for column, value in node.outputs if _is_within(value, below.node)]
            projected = Project(below.node, (*outputs, *((copy, column) for column, copy in carried.items())))
            key = tuple(carried[column] for column in below.key)
            return _History(projected, carried[below.time], key, below.deleted and carried[below.deleted])
        case Filter():
            below = _history(node.input)
            # A version that the filter drops ends the one before it.
            dropped = call("not", call("coalesce", node.condition, FALSE))
            ended = call("case", below.deleted or FALSE, TRUE, dropped)
            marked, (deleted,) = compute(below.node, [ended], "deleted")
            return replace(below, node=marked, deleted=deleted)
    raise _not_versioned()


def _is_within(value: Expression, node: Node) -> bool:
    return not isinstance(value, Column) or value in node.columns


def _not_versioned() -> SqlError:
    return SqlError(
        "FOR SYSTEM_TIME AS OF an event time needs a table with a WATERMARK, or a view that keeps each key's latest"
        " row by time; to join the table as it is now, write AS OF PROCTIME()"
    )
