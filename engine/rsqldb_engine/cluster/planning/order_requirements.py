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


def order_requirements_of(topology: Topology) -> list[OrderRequirement]:
    required = [OrderRequirement() for _ in topology.nodes]
    for index, node in reversed(list(enumerate(topology.nodes))):
        if isinstance(node, SinkNode) and (key := sink_key(node)) is not None:
            required[node.input].keep_order(key)
        elif isinstance(node, OperatorNode):
            distribution = node.operator.required_distribution()
            for side, source in enumerate(node.inputs):
                _pass_back(distribution, side, required[index], required[source])
    return required


def sink_key(node: SinkNode) -> list[str] | None:
    """As columns of its input."""
    if node.key is None:
        return None
    return [node.columns[name].meta.output_name() for name in node.key if node.columns[name].meta.is_column()]


def usable_keys(distribution: Distribution, required: OrderRequirement) -> list[int]:
    """The indexes of those keys by which an operator's rows may be partitioned without harm to its readers."""
    assert distribution.keys is not None
    bounds = [required.order if distribution.keeps_order else None, required.compared.get(distribution.arrival or "")]
    indexes = set(range(len(distribution.keys[0]))).intersection(
        *(_among(distribution, b) for b in bounds if b is not None)
    )
    return sorted(indexes)


def _among(distribution: Distribution, columns: Columns) -> list[int]:
    whole = [keys for side, keys in enumerate(distribution.keys or ()) if side not in distribution.padded]
    return [
        index for keys in whole for index, key in enumerate(keys) if key in columns and key not in distribution.made
    ]


def _pass_back(distribution: Distribution, side: int, after: OrderRequirement, before: OrderRequirement) -> None:
    keys: Sequence[str] = distribution.keys[side] if distribution.keys else ()

    def sources(columns: Iterable[str]) -> set[str]:
        kept = {
            distribution.copies.get(name, name)
            for name in columns
            if name in distribution.copies or name not in distribution.made
        }
        kept.discard(distribution.arrival or "")
        return kept.intersection(distribution.inputs[side]) if distribution.inputs else kept

    def within(columns: Columns) -> set[str]:
        return sources(columns) | {keys[index] for index in _among(distribution, columns)}

    if after.order is not None and distribution.keeps_order and (side == 0 or distribution.keys is None):
        before.keep_order(within(after.order))
    if side in distribution.in_order:
        before.keep_order(keys)
    for column, among in after.compared.items():
        if column == distribution.arrival:
            before.keep_order(within(among))
        for source in sources([column]):
            before.compare(source, within(among))
    for column in distribution.sorts_by:
        before.compare(column, keys)
