"""Prepares a pipeline to be sent to workers."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from rsqldb_engine.api.graph import StreamNode, build_topology, nodes_of
from rsqldb_engine.runtime.options import TopologyFactory
from rsqldb_engine.topology import Topology
from rsqldb_storage.protocol import JobStore


def topology_factory_of(ends: Sequence[StreamNode]) -> TopologyFactory:
    """The pipeline's topology factory, without the lists, files and callbacks that stay in the program."""
    sent: dict[StreamNode, StreamNode] = {}
    for node in nodes_of(ends):
        build = node.for_workers() if node.for_workers else node.build
        sent[node] = StreamNode(tuple(sent[source] for source in node.inputs), build, looked_up=node.looked_up)
    return partial(_build, [sent[end] for end in ends])


def _build(ends: Sequence[StreamNode], store: JobStore, opened: ExitStack) -> Topology:
    return build_topology(ends, store, opened)
