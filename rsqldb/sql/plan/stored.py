"""Serializes plans as plain values, for storing and for comparing."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from rsqldb.common import types
from rsqldb.common.serde import STORED_FORMS, from_plain, to_plain
from rsqldb.sql.ir import expressions, relations
from rsqldb.sql.ir.connector_descriptor import descriptor_of
from rsqldb.sql.ir.expressions import TRUE
from rsqldb.sql.plan import nodes
from rsqldb.sql.plan.graph import Sinks, nodes_of, with_inputs
from rsqldb.sql.plan.properties.changes import is_updating
from rsqldb.sql.plan.state import state_of
from rsqldb_engine.core.time import WatermarkLag
from rsqldb_engine.core.windows import Windows

CLASSES: tuple[type, ...] = (
    *(
        kind
        for module in (nodes, expressions)
        for kind in vars(module).values()
        if isinstance(kind, type) and kind in STORED_FORMS
    ),
    *(
        types.TypeKind,
        types.SqlType,
        relations.Table,
        relations.TableColumn,
        relations.StoredTime,
        WatermarkLag,
        Windows,
    ),
)
_NO_INPUT = nodes.Node()


def nodes_to_plain(
    roots: Iterable[nodes.Node], change: Callable[[nodes.Node], nodes.Node] = lambda node: node
) -> list[Any]:
    """Each node once, with the places of its inputs in the list."""
    places = {node: place for place, node in enumerate(nodes_of(roots))}
    return [
        [
            to_plain(with_inputs(change(node), [_NO_INPUT] * len(node.inputs))),
            [places[source] for source in node.inputs],
        ]
        for node in places
    ]


def outputs_from_plain(data: Iterable[Any]) -> Sinks:
    built: list[nodes.Node] = []
    for plain, inputs in data:
        built.append(with_inputs(from_plain(plain, CLASSES), [built[place] for place in inputs]))
    return tuple(node for node in built if isinstance(node, nodes.Sink))


def state_signature(outputs: Sinks) -> list[Any]:
    """Equal for two plans if one can go on with the other's state: the same sources, and the same plan up to each
    stateful operator, but for the filters on rows that only append.
    """
    every = nodes_of(outputs)

    def without_filter(node: nodes.Node) -> nodes.Node:
        if isinstance(node, nodes.Scan):
            return replace(node, table=replace(node.table, options=_identity_options(node.table)))
        return replace(node, condition=TRUE) if isinstance(node, nodes.Filter) and not is_updating(node) else node

    tables = [node.table for node in every if isinstance(node, nodes.Scan)]
    sources = [[to_plain(_identity_options(table)), table.name] for table in tables]
    return [sources, nodes_to_plain(filter(state_of, every), without_filter)]


def _identity_options(table: relations.Table) -> Mapping[str, str]:
    return descriptor_of(table).identity_options(table)
