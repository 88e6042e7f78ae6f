"""Finds the joins in processing time whose table is asked for keys, and is not read whole."""

from dataclasses import dataclass

import polars as pl

from rsqldb.sql.ir.connector_descriptor import descriptor_of
from rsqldb.sql.ir.expressions import Call, Column, Expression
from rsqldb.sql.optimizer.point_lookup import is_value_of
from rsqldb.sql.plan.graph import Sinks, nodes_of
from rsqldb.sql.plan.nodes import Filter, LookupJoin, Node, Project, Scan


@dataclass(frozen=True)
class ExternalLookup:
    scan: Scan
    keys: dict[str, tuple[str, pl.DataType]]
    """For the scan's columns that are keys of the join: the left side's column, and the scan's type."""


def external_lookups(outputs: Sinks) -> dict[Node, ExternalLookup]:
    """By join. A scan counts only if nothing but filters, projections and such joins read it."""
    every = nodes_of(outputs)
    scans = {node: scan for node in every if isinstance(node, LookupJoin) and (scan := _scan_beneath(node.right))}
    read_whole = {
        _scan_beneath(source)
        for node in every
        if not isinstance(node, Filter | Project)
        for source in ((node.left,) if isinstance(node, LookupJoin) and node in scans else node.inputs)
    }
    return {join: ExternalLookup(scan, _keys(join)) for join, scan in scans.items() if scan not in read_whole}


def _scan_beneath(node: Node) -> Scan | None:
    while isinstance(node, Filter | Project):
        node = node.input
    return node if isinstance(node, Scan) and descriptor_of(node.table).looks_up else None


def _keys(join: LookupJoin) -> dict[str, tuple[str, pl.DataType]]:
    scanned = ((_scanned_column(join.right, key.right), key.left) for key in join.keys)
    return {column.name: (probe.name, column.type.dtype) for column, probe in scanned if column}


def _scanned_column(node: Node, column: Column) -> Column | None:
    """The scan's column of which this one is a copy, perhaps checked for NULL or widened."""
    while isinstance(node, Filter | Project):
        value: Expression = dict(node.outputs)[column] if isinstance(node, Project) else column
        while isinstance(value, Call) and (value.function == "require" or _widens(value)):
            value = value.arguments[0]
        if not isinstance(value, Column):
            return None
        node, column = node.input, value
    return column


def _widens(call: Call) -> bool:
    return call.function == "cast" and is_value_of(call, call.arguments[0])
