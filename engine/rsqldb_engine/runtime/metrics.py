"""The counters of a job's nodes over all its runs. They are stored with each checkpoint record."""

import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rsqldb_engine.operators.windows.drop_late import LATE, WORST_LATENESS_US
from rsqldb_engine.runtime.dataflow import is_stateful
from rsqldb_engine.runtime.report import JobReport, NodeReport
from rsqldb_engine.topology import Node, OperatorNode, SinkNode, SourceNode


def uncounted(node: Node) -> NodeReport:
    is_source, is_sink = isinstance(node, SourceNode), isinstance(node, SinkNode)
    return NodeReport(node.label, "source" if is_source else "sink" if is_sink else "operator", 0, 0, 0, None, 0, 0, {})


def added_up(earlier: Sequence[NodeReport], now: Sequence[NodeReport]) -> Sequence[NodeReport]:
    return [_sum(*pair) for pair in zip(earlier, now, strict=True)] if earlier else now


def continued(before: JobReport, now: JobReport) -> JobReport:
    """A job that has moved to other workers has a new run, but goes on counting."""
    if not before.nodes:
        return now
    sources = (
        replace(source, done=source.done + earlier.done, messages=source.messages + earlier.messages)
        for earlier, source in zip(before.sources, now.sources, strict=True)
    )
    return replace(
        now,
        steps=before.steps + now.steps,
        nodes=tuple(added_up(before.nodes, now.nodes)),
        sources=tuple(sources),
        reject_reasons=before.reject_reasons + now.reject_reasons,
        notes=before.notes + now.notes,
        earlier=before.earlier,
        redone=before.redone + now.redone,
    )


def with_deliveries(stepped: Sequence[NodeReport], delivered: Sequence[NodeReport]) -> Sequence[NodeReport]:
    """A step's rejects and written rows are counted on the writer's thread, when the operators have gone on."""
    return [
        replace(one, rejected=other.rejected, rows_out=other.rows_out if one.kind == "sink" else one.rows_out)
        for one, other in zip(stepped, delivered, strict=True)
    ]


def without_replayed(
    earlier: Sequence[NodeReport], now: Sequence[NodeReport], nodes: Sequence[Node], messages: Sequence[int]
) -> tuple[NodeReport, ...]:
    """`earlier`, less the first pass of the rejected messages that each source is about to give again.

    So a replayed message counts once. Counts begin anew when a job changes, so they may never have had it.
    """
    counts, totals = list(earlier), added_up(earlier, now)
    sources = (place for place, node in enumerate(nodes) if isinstance(node, SourceNode))
    for source, left in zip(sources, messages, strict=False):
        path = _replay_path(nodes, source)
        rejected = []
        for place in path:
            rejected.append(min(left, max(totals[place].rejected, 0)))
            left -= rejected[-1]
        for at, place in enumerate(path):
            old, passed = counts[place], sum(rejected[at + 1 :])
            late = min(rejected[at], totals[place].counts.get(LATE, 0))
            counts[place] = replace(
                old,
                rows_in=old.rows_in - passed - rejected[at],
                rows_out=old.rows_out - passed,
                rejected=old.rejected - rejected[at],
                counts={**old.counts, LATE: old.counts.get(LATE, 0) - late} if late else old.counts,
            )
    return tuple(counts)


def _replay_path(nodes: Sequence[Node], source: int) -> list[int]:
    """The nodes whose rejects can be replayed: from a source to the first branch, or the first operator with state."""
    path = [source]
    while not (isinstance(last := nodes[path[-1]], OperatorNode) and is_stateful(last)):
        readers = [place for place, node in enumerate(nodes) if path[-1] in inputs_of(node)]
        if len(readers) != 1:
            break
        path += readers
    return path


def inputs_of(node: Node) -> tuple[int, ...]:
    return node.inputs if isinstance(node, OperatorNode) else (node.input,) if isinstance(node, SinkNode) else ()


def to_plain(reports: Sequence[NodeReport]) -> Any:
    counts = [
        (r.rows_in, r.rows_out, r.rejected, r.watermark_us, r.state_rows, r.state_bytes, r.counts) for r in reports
    ]
    return _digest(reports), counts


def from_plain(plain: Any, nodes: Sequence[Node]) -> tuple[NodeReport, ...]:
    """A topology that has changed counts from nothing."""
    blank = tuple(map(uncounted, nodes))
    if plain is None or plain[0] != _digest(blank):
        return blank
    return tuple(NodeReport(node.label, node.kind, *counts) for node, counts in zip(blank, plain[1], strict=True))


def _sum(earlier: NodeReport, now: NodeReport) -> NodeReport:
    counts = Counter(earlier.counts) + Counter(now.counts)
    if WORST_LATENESS_US in counts:
        counts[WORST_LATENESS_US] = max(each.counts.get(WORST_LATENESS_US, 0) for each in (earlier, now))
    return replace(
        now,
        rows_in=earlier.rows_in + now.rows_in,
        rows_out=earlier.rows_out + now.rows_out,
        rejected=earlier.rejected + now.rejected,
        counts={name: int(count) for name, count in counts.items()},
    )


def _digest(reports: Sequence[NodeReport]) -> int:
    return zlib.crc32("\n".join(report.label for report in reports).encode(errors="replace"))
