"""Cuts a topology into stages, with a shuffle wherever rows must be co-partitioned by key."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from rsqldb_engine.cluster import COORDINATOR
from rsqldb_engine.cluster.planning.distributions import spreads_of
from rsqldb_engine.cluster.planning.order_requirements import OrderRequirement, needs_of, sink_key, usable_keys
from rsqldb_engine.operators.distribution import Distribution
from rsqldb_engine.runtime.dataflow import is_stateful
from rsqldb_engine.topology import OperatorNode, SinkNode, SourceNode, Topology


@dataclass(frozen=True)
class Partitioning:
    """How a stream's rows are distributed over the tasks."""

    leader: bool = False
    workers: Literal["none", "first", "all"] = "none"
    parted_by: tuple[frozenset[str], ...] | None = None
    """The key that has decided each row's worker. For each of its parts, the columns that hold that value."""

    def members(self, workers: int) -> list[int]:
        count = {"none": 0, "first": 1, "all": workers}[self.workers]
        return [*[COORDINATOR] * self.leader, *range(1, count + 1)]


_AT_LEADER = Partitioning(leader=True)
_ANYWHERE = Partitioning(workers="all")
_AT_FIRST = Partitioning(workers="first", parted_by=())


@dataclass(frozen=True)
class Shuffle:
    """One repartitioning of a node's input."""

    senders: Partitioning
    receivers: Partitioning
    key: tuple[str, ...] | None
    """None: every receiver gets every row."""
    combines: bool = False
    thins: bool = False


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
    nodes = zip(topology.nodes, spreads_of(topology), needs_of(topology), strict=True)
    for place, (node, spread, needs) in enumerate(nodes):
        if isinstance(node, SourceNode):
            output = _ANYWHERE if node.shared else _AT_LEADER
            placement = Placement(output)
        elif isinstance(node, SinkNode):
            placement = _place_sink(node, outputs[node.input])
            output = placement.where
        else:
            placement = _place_operator(spread, [outputs[at] for at in node.inputs], needs, place in copied_tables)
            output = _renamed(placement.where, spread)
        placements.append(placement)
        outputs.append(output)
    return placements


def stateful_places(topology: Topology) -> list[int]:
    """By the rank under which state is stored."""
    return [at for at, node in enumerate(topology.nodes) if isinstance(node, OperatorNode) and is_stateful(node)]


def _place_sink(node: SinkNode, rows: Partitioning) -> Placement:
    key = sink_key(node)
    in_one_place = len(rows.members(2)) == 1
    if rows == _AT_LEADER or (node.shared and (key is None or in_one_place or _agreeing(rows, key) is not None)):
        return Placement(rows, (None,))
    if key is None or not node.shared:
        return Placement(_AT_LEADER, (Shuffle(rows, _AT_LEADER, None),))
    where = _ANYWHERE if key else _AT_FIRST
    return Placement(where, (Shuffle(rows, where, tuple(key)),))


def _place_operator(
    spread: Distribution, inputs: Sequence[Partitioning], needs: OrderRequirement, is_small: bool
) -> Placement:
    if spread.keys is None:
        return Placement(_united(inputs), (None,) * len(inputs))
    if spread.table is not None and is_small and not inputs[0].leader:
        where = _renamed(inputs[0], Distribution(made=spread.inputs[spread.table]))
        return Placement(where, (None, Shuffle(inputs[spread.table], _ANYWHERE, None)))
    places = _chosen(spread.keys, usable_keys(spread, needs), inputs)
    keys = tuple(tuple(side[place] for place in places) for side in spread.keys)
    whole = [side for number, side in enumerate(keys) if number not in spread.padded]
    parts = tuple(frozenset(side[place] for side in whole) for place in range(len(places)))
    where = Partitioning(workers="all", parted_by=parts) if places else _AT_FIRST
    shuffles = (
        None
        if _is_parted_by(rows, key) and not spread.hear_latest
        else Shuffle(rows, where, key, spread.local_aggregate is not None, spread.prefilter is not None)
        for rows, key in zip(inputs, keys, strict=True)
    )
    return Placement(where, tuple(shuffles), keys)


def _chosen(keys: Sequence[Sequence[str]], usable: list[int], inputs: Sequence[Partitioning]) -> list[int]:
    """Any subset of an operator's keys will do, so it takes those by which an input is partitioned already."""
    for side, rows in zip(keys, inputs, strict=True):
        if found := _agreeing(rows, [side[place] for place in usable]):
            return [usable[place] for place in found]
    return usable


def _agreeing(rows: Partitioning, key: Sequence[str]) -> list[int] | None:
    """Where in the key each part of the rows' own stands, if all do."""
    found = [[place for place, name in enumerate(key) if name in part] for part in rows.parted_by or ()]
    return [places[0] for places in found] if rows.parted_by is not None and all(found) else None


def _is_parted_by(rows: Partitioning, key: Sequence[str]) -> bool:
    parts = rows.parted_by
    return parts is not None and len(parts) == len(key) and all(map(frozenset.__contains__, parts, key))


def _united(inputs: Sequence[Partitioning]) -> Partitioning:
    workers = max((rows.workers for rows in inputs), key=["none", "first", "all"].index)
    keys = [rows.parted_by for rows in inputs if rows.parted_by is not None]
    agree = len(keys) == len(inputs) and len(set(map(len, keys))) == 1
    parts = tuple(frozenset.intersection(*part) for part in zip(*keys, strict=True)) if agree else None
    return Partitioning(any(rows.leader for rows in inputs), workers, parts)


def _renamed(rows: Partitioning, spread: Distribution) -> Partitioning:
    if not rows.parted_by:
        return rows
    parts = (
        part.difference(spread.made) | {new for new, old in spread.copies.items() if old in part}
        for part in rows.parted_by
    )
    return replace(rows, parted_by=tuple(parts))
