"""Cuts a topology into stages, with a shuffle wherever rows must be co-partitioned by key."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from rsqldb_engine.cluster import COORDINATOR
from rsqldb_engine.cluster.planning.distributions import distributions_of
from rsqldb_engine.cluster.planning.order_requirements import (
    OrderRequirement,
    order_requirements_of,
    sink_key,
    usable_keys,
)
from rsqldb_engine.operators.distribution import Distribution
from rsqldb_engine.runtime.dataflow import is_stateful
from rsqldb_engine.topology import OperatorNode, SinkNode, SourceNode, Topology


@dataclass(frozen=True)
class Partitioning:
    """How a stream's rows are distributed over the tasks."""

    coordinator: bool = False
    workers: Literal["none", "first", "all"] = "none"
    partitioned_by: tuple[frozenset[str], ...] | None = None
    """The key that has decided each row's worker. For each of its parts, the columns that hold that value."""

    def task_indexes(self, workers: int) -> list[int]:
        count = {"none": 0, "first": 1, "all": workers}[self.workers]
        return [*[COORDINATOR] * self.coordinator, *range(1, count + 1)]


_AT_COORDINATOR = Partitioning(coordinator=True)
_ANYWHERE = Partitioning(workers="all")
_AT_FIRST = Partitioning(workers="first", partitioned_by=())


@dataclass(frozen=True)
class Shuffle:
    """One repartitioning of a node's input."""

    senders: Partitioning
    receivers: Partitioning
    key: tuple[str, ...] | None
    """None: every receiver gets every row."""
    aggregates_locally: bool = False
    prefilters: bool = False


@dataclass(frozen=True)
class Placement:
    """Where one node runs, and how its rows get there."""

    where: Partitioning
    shuffles: tuple[Shuffle | None, ...] = ()
    """For each input."""
    keys: tuple[tuple[str, ...], ...] | None = None
    """For each input, the columns by which the operator's state is partitioned."""


def cut(topology: Topology, copied_tables: Collection[int]) -> list[Placement]:
    """A placement for each node. `copied_tables` are the indexes of the lookup joins whose table is broadcast."""
    placements: list[Placement] = []
    outputs: list[Partitioning] = []
    nodes = zip(topology.nodes, distributions_of(topology), order_requirements_of(topology), strict=True)
    for index, (node, distribution, required) in enumerate(nodes):
        if isinstance(node, SourceNode):
            output = _ANYWHERE if node.shared else _AT_COORDINATOR
            placement = Placement(output)
        elif isinstance(node, SinkNode):
            placement = _place_sink(node, outputs[node.input])
            output = placement.where
        else:
            placement = _place_operator(
                distribution, [outputs[at] for at in node.inputs], required, index in copied_tables
            )
            output = _renamed(placement.where, distribution)
        placements.append(placement)
        outputs.append(output)
    return placements


def stateful_indexes(topology: Topology) -> list[int]:
    """By the rank under which state is stored."""
    return [at for at, node in enumerate(topology.nodes) if isinstance(node, OperatorNode) and is_stateful(node)]


def _place_sink(node: SinkNode, rows: Partitioning) -> Placement:
    key = sink_key(node)
    in_one_place = len(rows.task_indexes(2)) == 1
    if rows == _AT_COORDINATOR or (node.shared and (key is None or in_one_place or _agreeing(rows, key) is not None)):
        return Placement(rows, (None,))
    if key is None or not node.shared:
        return Placement(_AT_COORDINATOR, (Shuffle(rows, _AT_COORDINATOR, None),))
    where = _ANYWHERE if key else _AT_FIRST
    return Placement(where, (Shuffle(rows, where, tuple(key)),))


def _place_operator(
    distribution: Distribution, inputs: Sequence[Partitioning], required: OrderRequirement, is_small: bool
) -> Placement:
    if distribution.keys is None:
        return Placement(_united(inputs), (None,) * len(inputs))
    if distribution.table is not None and is_small and not inputs[0].coordinator:
        where = _renamed(inputs[0], Distribution(made=distribution.inputs[distribution.table]))
        return Placement(where, (None, Shuffle(inputs[distribution.table], _ANYWHERE, None)))
    indexes = _chosen(distribution.keys, usable_keys(distribution, required), inputs)
    keys = tuple(tuple(side[index] for index in indexes) for side in distribution.keys)
    whole = [side for number, side in enumerate(keys) if number not in distribution.padded]
    parts = tuple(frozenset(side[index] for side in whole) for index in range(len(indexes)))
    where = Partitioning(workers="all", partitioned_by=parts) if indexes else _AT_FIRST
    shuffles = (
        None
        if _is_partitioned_by(rows, key) and not distribution.hear_latest
        else Shuffle(rows, where, key, distribution.local_aggregate is not None, distribution.prefilter is not None)
        for rows, key in zip(inputs, keys, strict=True)
    )
    return Placement(where, tuple(shuffles), keys)


def _chosen(keys: Sequence[Sequence[str]], usable: list[int], inputs: Sequence[Partitioning]) -> list[int]:
    """Any subset of an operator's keys will do, so it takes those by which an input is partitioned already."""
    for side, rows in zip(keys, inputs, strict=True):
        if found := _agreeing(rows, [side[index] for index in usable]):
            return [usable[index] for index in found]
    return usable


def _agreeing(rows: Partitioning, key: Sequence[str]) -> list[int] | None:
    """Where in the key each part of the rows' own key is, if all are there."""
    found = [[index for index, name in enumerate(key) if name in part] for part in rows.partitioned_by or ()]
    return [indexes[0] for indexes in found] if rows.partitioned_by is not None and all(found) else None


def _is_partitioned_by(rows: Partitioning, key: Sequence[str]) -> bool:
    parts = rows.partitioned_by
    return parts is not None and len(parts) == len(key) and all(map(frozenset.__contains__, parts, key))


def _united(inputs: Sequence[Partitioning]) -> Partitioning:
    workers = max((rows.workers for rows in inputs), key=["none", "first", "all"].index)
    keys = [rows.partitioned_by for rows in inputs if rows.partitioned_by is not None]
    agree = len(keys) == len(inputs) and len(set(map(len, keys))) == 1
    parts = tuple(frozenset.intersection(*part) for part in zip(*keys, strict=True)) if agree else None
    return Partitioning(any(rows.coordinator for rows in inputs), workers, parts)


def _renamed(rows: Partitioning, distribution: Distribution) -> Partitioning:
    if not rows.partitioned_by:
        return rows
    parts = (
        part.difference(distribution.made) | {new for new, old in distribution.copies.items() if old in part}
        for part in rows.partitioned_by
    )
    return replace(rows, partitioned_by=tuple(parts))
