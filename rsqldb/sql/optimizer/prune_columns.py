"""Decode, compute and keep only the columns that the result needs.

Project a                =>     Project a
  Scan t (a, b, c)                Scan t (a)
"""

from collections import defaultdict
from dataclasses import replace

from rsqldb.common.types import BOOLEAN
from rsqldb.sql.ir.expressions import TRUE, Column, columns_of
from rsqldb.sql.plan.graph import Sinks, new_column, nodes_of, select, with_inputs
from rsqldb.sql.plan.nodes import (
    Aggregate,
    ChangelogNormalize,
    ConstantRows,
    Filter,
    Join,
    MatchRecognize,
    MaterializeNonDeterministic,
    Node,
    Over,
    Project,
    Scan,
    Sink,
    TemporalFilter,
    TopN,
    Union,
    Unnest,
    Window,
    Windowing,
)

Needed = set[Column]


def prune_columns(outputs: Sinks) -> Sinks:
    needed = needed_columns(outputs)
    done: dict[Node, Node] = {}
    for node in nodes_of(outputs):
        trimmed = _trimmed(node, needed[node])
        wanted = _wanted(trimmed, needed[node])
        if trimmed in node.inputs:
            done[node] = done[trimmed]
        else:
            done[node] = with_inputs(trimmed, [_narrowed(done[source], wanted, trimmed) for source in trimmed.inputs])
    return tuple(result for output in outputs if isinstance(result := done[output], Sink))


def needed_columns(outputs: Sinks) -> dict[Node, Needed]:
    """For each node, the columns that any of its readers needs."""
    needed: dict[Node, Needed] = defaultdict(set)
    for node in reversed(nodes_of(outputs)):
        trimmed = _trimmed(node, needed[node])
        wanted = needed[node] if trimmed in node.inputs else _wanted(trimmed, needed[node])
        for source in node.inputs:
            needed[source] |= wanted.intersection(source.columns)
    return needed


def _wanted(node: Node, needed: Needed) -> Needed:
    if isinstance(node, ChangelogNormalize) and not node.key and (node.arrival or needed & _event_metadata(node)):
        return set(node.input.columns)  # Which of two rows a delete retracts shows only in all their columns.
    return node.uses if isinstance(node, Project | Aggregate | MatchRecognize | Sink) else node.uses | needed


def _event_metadata(node: ChangelogNormalize) -> Needed:
    scans = (below for below in nodes_of([node]) if isinstance(below, Scan))
    return {column for scan in scans for column, declared in scan.fields if declared.format_metadata}


def _narrowed(source: Node, wanted: Needed, reader: Node) -> Node:
    if isinstance(reader, Project | Filter | Aggregate | Sink):
        return source
    kept = [column for column in source.columns if column in wanted]
    if not kept and not isinstance(reader, Union):
        return Project(source, ((new_column(BOOLEAN, "row"), TRUE),))  # Stored rows need a column.
    return source if len(kept) == len(source.columns) else select(source, kept)


def _trimmed(node: Node, needed: Needed) -> Node:
    """The node without the columns that nobody needs; its input, where that leaves it nothing to do."""

    def kept(column: Column | None) -> Column | None:
        return column if column in needed else None

    def kept_bounds(of: Windowing) -> Windowing:
        return replace(of, start=kept(of.start), end=kept(of.end), stamp=kept(of.stamp))

    match node:
        case Scan():
            timed = columns_of(node.event_time.time, node.event_time.watermark) if node.event_time else set()
            timed |= {bound.column for bound in node.event_time.bounds} if node.event_time else set()
            fields = tuple(field for field in node.fields if field[0] in needed | timed)
            return replace(node, fields=fields, highest_time=kept(node.highest_time))
        case Project():
            return replace(node, outputs=tuple(output for output in node.outputs if output[0] in needed))
        case Union():
            return replace(node, outputs=tuple(filter(kept, node.outputs)))
        case ChangelogNormalize():
            return replace(node, arrival=kept(node.arrival))
        case MaterializeNonDeterministic():
            stamp = MaterializeNonDeterministic(
                node.input, kept(node.arrival), tuple(out for out in node.outputs if out[0] in needed)
            )
            return stamp if stamp.adds else node.input
        case TemporalFilter():
            timed_filter = replace(node, outputs=tuple(output for output in node.outputs if output[0] in needed))
            return timed_filter if timed_filter.outputs or node.condition != TRUE else node.input
        case Unnest():
            return node if node.ordinal in columns_of(node.condition) else replace(node, ordinal=kept(node.ordinal))
        case Window():
            return replace(node, windowing=kept_bounds(node.windowing))
        case Aggregate():
            calls = tuple(call for call in node.calls if call.output in needed)
            if not (calls or node.keys or node.windowing):
                return ConstantRows((), ((),))
            return replace(node, calls=calls, windowing=node.windowing and kept_bounds(node.windowing))
        case Over():
            over = replace(node, calls=tuple(call for call in node.calls if call.output in needed))
            return over if over.calls or over.timing else node.input
        case MatchRecognize():
            # A match needs a column, though only its count may be wanted.
            outputs = tuple(filter(kept, node.outputs)) or node.outputs[:1]
            tested = columns_of(*(variable.condition for variable in node.variables))
            terms = tuple(term for term in node.terms if term.output in tested or term.output in outputs)
            return replace(node, outputs=outputs, terms=terms)
        case TopN():
            return replace(node, rank=kept(node.rank))
        case Join(kind="mark", interval=None) if node.mark not in needed:
            return node.left
    return node
