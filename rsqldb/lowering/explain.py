"""A topology in words."""

import polars as pl

from rsqldb.endpoints import Read, Write
from rsqldb.expressions import PythonFunction
from rsqldb.lowering.topology import lower_outputs
from rsqldb.plan.graph import Outputs
from rsqldb.relations import Table
from rsqldb_engine.connectors.blackhole import BlackholeSink
from rsqldb_engine.connectors.protocols import Sink, Source
from rsqldb_engine.connectors.rows import RowsSource
from rsqldb_engine.formula import Formula
from rsqldb_engine.topology import EventTime, OperatorNode, SinkNode


class _Unconnected:
    """Stands in for the tables, which explaining must not touch."""

    def source(self, read: Read) -> Source:
        return RowsSource(pl.DataFrame())

    def event_time(self, table: Table, watermark: Formula, time: Formula) -> EventTime:
        return EventTime(watermark, time)

    def sink(self, write: Write) -> Sink:
        return BlackholeSink()

    def code(self, function: PythonFunction) -> None:
        return None


def describe_topology(outputs: Outputs, zone: str, ttl_us: int | None) -> str:
    lines = []
    for place, node in enumerate(lower_outputs(outputs, _Unconnected(), zone, ttl_us).nodes):
        inputs = node.inputs if isinstance(node, OperatorNode) else (node.input,) if isinstance(node, SinkNode) else ()
        lines.append(f"[{place}] {node.label}" + " <- " * bool(inputs) + ", ".join(f"[{source}]" for source in inputs))
        if isinstance(node, OperatorNode):
            lines.append(f"      keeps {node.state}")
    return "\n".join(lines)
