"""Finds where a result depends on the order of rows, which a shuffle keeps only between one sender and one receiver.

The analysis runs from the sinks back. A requirement names columns: it concerns only rows that agree in all of them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from rsqldb_engine.operators.distribution import Distribution
from rsqldb_engine.topology import OperatorNode, SinkNode, Topology

Columns = frozenset[str]


@dataclass
class OrderRequirement:
    """The order that the readers of a node's output rely on."""

    order: Columns | None = None
    """Rows that agree in these must stay in order."""
    compared: dict[str, Columns] = field(default_factory=dict)
    """Each of these columns is compared among rows that agree in those."""

    def keep_order(self, within: Iterable[str]) -> None:
        self.order = frozenset(within) if self.order is None else self.order.intersection(within)

    def compare(self, column: str, within: Iterable[str]) -> None:
        self.compared[column] = self.compared.get(column, frozenset(within)).intersection(within)


def needs_of(topology: Topology) -> list[OrderRequirement]:
    needs = [OrderRequirement() for _ in topology.nodes]
    for place, node in reversed(list(enumerate(topology.nodes))):
        if isinstance(node, SinkNode) and (key := sink_key(node)) is not None:
            needs[node.input].keep_order(key)
        elif isinstance(node, OperatorNode):
            spread = node.operator.required_distribution()
            for side, source in enumerate(node.inputs):
                _pass_back(spread, side, needs[place], needs[source])
    return needs


def sink_key(node: SinkNode) -> list[str] | None:
    """As columns of its input."""
    if node.key is None:
        return None
    return [node.columns[name].meta.output_name() for name in node.key if node.columns[name].meta.is_column()]


def usable_keys(spread: Distribution, needs: OrderRequirement) -> list[int]:
    """The indexes of those keys by which an operator's rows may be partitioned without harm to its readers."""
    assert spread.keys is not None
    bounds = [needs.order if spread.keeps_order else None, needs.compared.get(spread.arrival or "")]
    places = set(range(len(spread.keys[0]))).intersection(*(_among(spread, b) for b in bounds if b is not None))
    return sorted(places)


def _among(spread: Distribution, columns: Columns) -> list[int]:
    whole = [keys for side, keys in enumerate(spread.keys or ()) if side not in spread.padded]
    return [place for keys in whole for place, key in enumerate(keys) if key in columns and key not in spread.made]


def _pass_back(spread: Distribution, side: int, after: OrderRequirement, before: OrderRequirement) -> None:
    keys: Sequence[str] = spread.keys[side] if spread.keys else ()

    def sources(columns: Iterable[str]) -> set[str]:
        kept = {spread.copies.get(name, name) for name in columns if name in spread.copies or name not in spread.made}
        kept.discard(spread.arrival or "")
        return kept.intersection(spread.inputs[side]) if spread.inputs else kept

    def within(columns: Columns) -> set[str]:
        return sources(columns) | {keys[place] for place in _among(spread, columns)}

    if after.order is not None and spread.keeps_order and (side == 0 or spread.keys is None):
        before.keep_order(within(after.order))
    if side in spread.in_order:
        before.keep_order(keys)
    for column, among in after.compared.items():
        if column == spread.arrival:
            before.keep_order(within(among))
        for source in sources([column]):
            before.compare(source, within(among))
    for column in spread.sorts_by:
        before.compare(column, keys)
