"""Give a key to the rows of windows that a straggler may correct, where the sink is a topic and the query has none.

Write t (n)                          Write t (n), keyed by window_end
  Project n                    =>      Project n, window_end
    Aggregate by window_end              Aggregate by window_end
"""

from dataclasses import replace

from rsqldb.common.types import BIGINT
from rsqldb.sql.ir.expressions import Column
from rsqldb.sql.ir.table_options import update_support
from rsqldb.sql.plan.graph import Sinks, new_column, transform
from rsqldb.sql.plan.nodes import Columns, EmitOnWatermark, Filter, Node, Over, OverCall, Project, Sink
from rsqldb.sql.plan.properties.changes import is_updating, revises_windows, unique_keys


def key_revised_rows(outputs: Sinks) -> Sinks:
    return transform(outputs, _keyed)


def _keyed(node: Node) -> Node:
    if not (isinstance(node, Sink) and node.table and not node.primary_key and update_support(node.table) == "keyed"):
        return node
    written = tuple(dict.fromkeys(column for _, column in node.names))
    if not (is_updating(node) and revises_windows(node)) or any(key <= set(written) for key in unique_keys(node)):
        return node
    source, key = _with_key(node.input) or _numbered(node.input, written)
    names = {name.casefold() for name, _ in node.names}
    hidden = []
    for column in (column for column in key if column not in written):
        name = column.label if column.label.casefold() not in names else f"{column.label}_{len(names)}"
        names.add(name.casefold())
        hidden.append((name, column))
    return replace(node, input=source, hidden_key=tuple(hidden))


def _with_key(node: Node) -> tuple[Node, Columns] | None:
    """The node with the columns of a unique key, if one is only projected away below it."""
    if keys := unique_keys(node):
        return node, tuple(column for column in node.columns if column in keys[0])
    if not isinstance(node, Project | Filter | EmitOnWatermark) or not (below := _with_key(node.input)):
        return None
    source, key = below
    if not isinstance(node, Project):
        return replace(node, input=source), key
    missing = tuple((column, column) for column in key if column not in node.columns)
    keyed = Project(source, node.outputs + missing)
    return keyed, tuple(column for column in keyed.columns if column in unique_keys(keyed)[0])


def _numbered(node: Node, columns: Columns) -> tuple[Node, Columns]:
    """Rows with no key are told apart by all their columns, and equal ones by a number."""
    number: Column = new_column(BIGINT, "copy")
    return Over(node, columns, (), (OverCall("row_number", number),)), (*columns, number)
