"""Describes a topology's stages for EXPLAIN."""

from collections.abc import Callable

from rsqldb_engine.cluster.planning.stages import Partitioning, Placement, Shuffle, cut
from rsqldb_engine.topology import Topology, inputs_of


def describe_stages(topology: Topology, workers: int, label: Callable[[str], str]) -> str:
    """A stage is a set of nodes with no shuffle between them.

    `label` gives the name by which the user knows a column.
    """
    placements = cut(topology, range(len(topology.nodes)))
    inputs = list(map(inputs_of, topology.nodes))
    stages: list[list[int]] = []
    for index, placement in enumerate(placements):
        near = {source for source, shuffle in zip(inputs[index], placement.shuffles, strict=True) if shuffle is None}
        joined = [at for stage in stages if near.intersection(stage) for at in stage]
        stages = [*(stage for stage in stages if not near.intersection(stage)), sorted([*joined, index])]
    lines = []
    for number, stage in enumerate(sorted(stages), 1):
        nodes = ", ".join(f"[{index}]" for index in stage)
        lines.append(f"Stage {number}, {_where(placements[stage[-1]].where, workers)}: {nodes}")
        for index in stage:
            lines += _arrivals(index, inputs[index], placements[index], label)
    return "\n".join(lines)


def _where(where: Partitioning, workers: int) -> str:
    count = len(where.task_indexes(workers)) - where.coordinator
    indexes = ["in the job's own process"] * where.coordinator
    return " and ".join(indexes + ["on one worker" if count == 1 else f"on {count} workers"] * bool(count))


def _arrivals(index: int, inputs: tuple[int, ...], placement: Placement, label: Callable[[str], str]) -> list[str]:
    pairs = zip(inputs, placement.shuffles, strict=True)
    return [f"      [{index}] <- [{source}] {_how(shuffle, label)}" for source, shuffle in pairs if shuffle]


def _how(shuffle: Shuffle, label: Callable[[str], str]) -> str:
    if shuffle.key is None and not shuffle.receivers.coordinator:
        return "broadcast while it is small, or else shuffled by the join's key"
    way = f"shuffled by {', '.join(map(label, shuffle.key))}" if shuffle.key else "gathered"
    if shuffle.aggregates_locally:
        return f"aggregated, then {way}"
    return f"cut to the top rows, then {way}" if shuffle.prefilters else way
