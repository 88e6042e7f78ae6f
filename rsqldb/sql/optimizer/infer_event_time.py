"""In a table with no WATERMARK, the column that a window names is the event time, with no delay.

Window by ts       =>     Window by ts
  Scan t                    Scan t, watermark ts
"""

from dataclasses import replace

from rsqldb.sql.ir.plan.graph import Sinks, nodes_of, rebuild
from rsqldb.sql.ir.plan.lineage import at_sources
from rsqldb.sql.ir.plan.nodes import EventTime, Node, Scan, Window


def infer_event_time(outputs: Sinks) -> Sinks:
    inferred: dict[Node, EventTime] = {}
    for node in nodes_of(outputs):
        if isinstance(node, Window):
            for scan, time in at_sources(node.input, node.windowing.time) or ():
                inferred.setdefault(scan, scan.event_time or EventTime(time, time))

    def with_event_time(before: Node, node: Node) -> Node:
        return replace(node, event_time=inferred[before]) if isinstance(node, Scan) and before in inferred else node

    return rebuild(outputs, with_event_time)
