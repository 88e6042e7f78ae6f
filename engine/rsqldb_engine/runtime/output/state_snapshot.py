"""Stages a job's present result from its state, without reading any input again."""

from collections.abc import Iterator, Sequence
from contextlib import closing

import polars as pl

from rsqldb_engine.core.step import Step
from rsqldb_engine.runtime.dataflow import Dataflow, is_stateful
from rsqldb_engine.runtime.log import staged_rows
from rsqldb_engine.runtime.options import CheckpointStorage, JobOptions
from rsqldb_engine.runtime.output.sink_writer import SinkColumns
from rsqldb_engine.runtime.rejects import ledger
from rsqldb_engine.runtime.rejects.reject_records import RejectRecords
from rsqldb_engine.runtime.rejects.rejects import RejectsSink, RejectsTopic
from rsqldb_engine.runtime.task_context import TaskContext
from rsqldb_engine.topology import OperatorNode, SinkNode, Topology


def stage_from_state(
    job: str,
    topology: Topology,
    options: JobOptions,
    storage: CheckpointStorage,
    sinks: Sequence[int],
    rejects: RejectsTopic,
) -> None:
    """The job must have stopped at a checkpoint. Before each sink, its last stateful operator has `current_rows`."""
    with closing(TaskContext(job, topology, options, storage=storage)) as context:
        dataflow = Dataflow(topology, context.state.scope, context.seed)
        staged_rows.begin(storage.store, job, context.durable_log.last_checkpoint.generation, sinks)
        name = options.public_name or job
        stateful = sum(isinstance(node, OperatorNode) and is_stateful(node) for node in topology.nodes)
        if stateful == 1 and len(sinks) == len(dataflow.sinks):  # The rejects of rows in the state are made anew below.
            ledger.supersede(rejects, name, unless=pl.col("source").is_not_null())
        for rank in sinks:
            node, step = dataflow.sinks[rank].node, Step(context.start.step, context.start.now_us, context.seed)
            assert isinstance(node, SinkNode)
            columns = SinkColumns(node)
            for rows in _output_of(topology, node.input, step):
                messages = staged_rows.to_messages(rank, step.number, columns.of(rows, step))
                storage.store.write(staged_rows.staging_topic(job), messages, flush=False)
            if step.rejected:
                RejectsSink(rejects).write(RejectRecords(name, (), ()).of_node(step.rejected, False), 0)
        storage.store.flush([staged_rows.staging_topic(job)])


def _output_of(topology: Topology, place: int, step: Step) -> Iterator[pl.DataFrame]:
    node = topology.nodes[place]
    assert isinstance(node, OperatorNode)
    if is_stateful(node):
        frames: Iterator[pl.DataFrame | None] = node.operator.current_rows(step)
    else:
        frames = (node.operator.process_batch([rows], step) for rows in _output_of(topology, node.inputs[0], step))
    return (rows for rows in frames if rows is not None and rows.height)
