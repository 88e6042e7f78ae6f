"""Rewrites the right side of an event-time temporal join as the versions of its keys."""

from dataclasses import dataclass, replace

from rsqldb.common.errors import SqlError
from rsqldb.sql.functions import call
from rsqldb.sql.ir.expressions import FALSE, TRUE, Column, Expression, Literal, all_of
from rsqldb.sql.plan.graph import compute, copy_of, extend, new_column, where, with_inputs
from rsqldb.sql.plan.nodes import (
    ChangelogNormalize,
    Columns,
    EventTime,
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
from rsqldb.sql.plan.properties.changes import is_updating
from rsqldb.sql.plan.properties.lineage import definition

KEEP_A_KEY = ("cast", "require")


@dataclass(frozen=True)
class _History:
    node: Node
    time: Column
    key: Columns = ()
    deleted: Column | None = None
    highest_time: Column | None = None
    """In a delete, the highest time of its shard so far. NULL in any other row."""


@dataclass(frozen=True)
class Versions:
    node: Node
    """Append-only: a row for each version."""
    time: Column
    deleted: Column | None
    delete_time: Column | None
    """The time that a delete takes if its own is no later than its version's. NULL in any other row."""
    declared: Node
    declared_time: Column
    """The versions before a delete with no time is given one, and their time there."""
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
    node, time = history.node, history.time
    if history.highest_time is not None:
        node, (time,) = compute(node, [call("coalesce", time, history.highest_time)], time.label)
    return Versions(node, time, history.deleted, history.highest_time, history.node, history.time, keyed)


def read_first(node: Node) -> Node:
    """A copy whose tables are read to their end before the job's other input is."""
    if isinstance(node, Scan):
        return replace(node, looked_up=True)
    return with_inputs(node, [read_first(source) for source in node.inputs])


def as_regular_join(versions: Versions) -> Join:
    """Without watermarks no version is ever final: each holds until the next, and the join keeps up with them."""
    join, time, until = versions.join, versions.time, copy_of(versions.time)
    keys = tuple(key.right for key in join.keys)
    dated = where(versions.node, [call("is_not_null", time)])
    if versions.delete_time is not None:
        latest = copy_of(time)
        dated = Over(dated, keys, (), (OverCall("max", latest, time, unit="rows", end=-1),))
        moved = call("case", call("<", versions.delete_time, latest), latest, versions.delete_time)
        value = call("coalesce", call("case", call("<=", time, latest), moved, time), time)
        dated, (time,) = compute(dated, [value], time.label)
    spans = Over(dated, keys, (Sort(time),), (OverCall("lead", until, time, skip_nulls=False),))
    holds = call("or", call("is_null", until), call("<", join.as_of, until))
    condition = all_of([call("<=", time, join.as_of), holds, join.condition])
    right = where(spans, (call("not", deleted) for deleted in present(versions.deleted)))
    return Join(join.left, right, join.kind, condition, join.keys)


def _history(node: Node) -> _History:
    match node:
        case Scan(event_time=event_time) if event_time and event_time.strategy != "revisable":
            timed, (time,) = compute(node, [event_time.time], "version_time")
            return _History(timed, time)
        case ChangelogNormalize(input=Scan(event_time=EventTime(time)) as scan):
            highest = new_column(time.type, "highest_time")
            below = _history(replace(scan, highest_time=highest, completes_events=scan.table.changelog))
            of_deletes = call("case", node.deleted, highest, Literal(None, highest.type))
            timed, (highest,) = compute(below.node, [of_deletes], highest.label)
            return _History(timed, below.time, node.key, node.deleted, highest)
        case TopN(ranking="row_number", limit=1, order=(Sort(time, descending=True),)) if time.type.is_timestamp:
            ranked = extend(node.input, ((rank, Literal(1, rank.type)) for rank in present(node.rank)))
            return _History(ranked, time, node.partition)
        case Project():
            below = _history(node.input)
            # Copies, as the left side may have the same table's columns.
            carried = {
                column: copy_of(column) for column in present(below.time, *below.key, below.deleted, below.highest_time)
            }
            outputs = [(column, value) for column, value in node.outputs if _is_within(value, below.node)]
            projected = Project(below.node, (*outputs, *((copy, column) for column, copy in carried.items())))
            key = tuple(carried[column] for column in below.key)
            optional = (carried[column] if column else None for column in (below.deleted, below.highest_time))
            return _History(projected, carried[below.time], key, *optional)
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
