"""Collects each topology node's required distribution: how its input must be partitioned."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import project
from rsqldb_engine.operators.common.frames import with_column
from rsqldb_engine.operators.distribution import Distribution
from rsqldb_engine.topology import OperatorNode, Topology, inputs_of


def distributions_of(topology: Topology) -> list[Distribution]:
    """Each node's distribution.

    Rows are numbered after their shuffle, so a node that only numbers them prefilters for its reader.
    """
    distributions = [
        node.operator.required_distribution() if isinstance(node, OperatorNode) else Distribution()
        for node in topology.nodes
    ]
    readers = Counter(source for node in topology.nodes for source in inputs_of(node))
    for node, distribution in zip(topology.nodes, distributions, strict=True):
        for source in inputs_of(node):
            before = distributions[source]
            if distribution.prefilter and before.only_numbers and before.arrival and readers[source] == 1:
                distributions[source] = replace(
                    before, prefilter=partial(_prefilter_unnumbered, distribution.prefilter, before.arrival)
                )
    return distributions


def _prefilter_unnumbered(
    prefilter: Callable[[pl.DataFrame], pl.DataFrame], arrival: str, rows: pl.DataFrame
) -> pl.DataFrame:
    """A shuffle keeps one sender's rows in order, so their places compare as their numbers will."""
    return project(prefilter(with_column(rows, arrival, np.arange(rows.height))), rows.columns)
