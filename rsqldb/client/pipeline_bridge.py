"""The bridge between SQL and the functional API: a query as a stream, and a stream as a table."""

import os
import re
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import polars as pl

from rsqldb.catalog.tables import check_column_names
from rsqldb.client.embedded import EmbeddedClient
from rsqldb.common import types
from rsqldb.common.errors import SqlError
from rsqldb.jobs.parallelism import topology_factory_of
from rsqldb.session.prepared_script import PreparedScript
from rsqldb.sql import planner
from rsqldb.sql.ir.table_options import is_bounded
from rsqldb.sql.optimizer import optimize
from rsqldb.sql.parser import statements as s
from rsqldb.sql.parser.script import parse_script
from rsqldb.sql.plan.graph import new_column, nodes_of
from rsqldb.sql.plan.nodes import Sink, Window, Windowing
from rsqldb.sql.plan.properties.lineage import is_event_time
from rsqldb.sql.plan.stored import state_signature
from rsqldb_engine.api.environment import Environment
from rsqldb_engine.api.errors import unknown
from rsqldb_engine.api.graph import Build, PipelineBuilder, StreamInfo, StreamNode, column
from rsqldb_engine.api.io import sources
from rsqldb_engine.api.pipeline import Pipeline
from rsqldb_engine.api.stream import Stream
from rsqldb_engine.api.udf.digest import digest
from rsqldb_engine.connectors.blackhole import BlackholeSink
from rsqldb_engine.core.expressions import CompiledExpressions
from rsqldb_engine.core.windows import Windows
from rsqldb_engine.formats.text.types import instance
from rsqldb_engine.operators.calc import Calc
from rsqldb_engine.runtime.options import TopologyFactory
from rsqldb_engine.topology import OperatorNode, SinkNode, Topology

if TYPE_CHECKING:
    from rsqldb.client.connection import Connection

_DOLLAR = {"dollar": "$"}
"""How a name's `${` gets past the filling in of variables."""
_SQL_NAMES = {
    type_.dtype: str(type_)
    for type_ in map(types.SqlType, types.TypeKind)
    if not type_.is_interval and type_.kind not in ("DECIMAL", "ARRAY", "MAP", "ROW")
}


class SqlPipeline(Pipeline):
    """Made by `Connection.pipeline`. It works on that database's topics, and is kept if the database is."""

    def __init__(self, name: str, connection: "Connection", line: EmbeddedClient, **choices: Any) -> None:
        self._connection = connection
        self._line = line
        self._session = line.session
        super().__init__(name, None, **choices)

    def from_sql(self, query: str, *, time: str | None = None) -> Stream:
        """A table or a view by its name, or a SELECT. It runs as part of this pipeline, and shares its checkpoints.

        `time` names the column of event time. By default it is the one that a table's WATERMARK names.
        """
        plan = self._plan(query)
        fields = {name: type_.dtype for name, type_ in plan.writes[0].columns.items()}
        time, windowing = time or _declared_time(plan), None
        if time is not None:
            if time not in fields:
                raise unknown("column", time, fields)
            plan, windowing = _with_event_time(plan, time)
        info = StreamInfo(self._node(plan), fields, updating=(write := plan.writes[0]).updating)
        info = replace(info, key=write.key) if write.updating else info
        if time is not None and windowing is not None:
            timing = windowing.timing
            lag_us, judged = (timing.watermark_lag.lag_us, not timing.drops_late) if timing else (0, False)
            info = sources.timed(info, time, lag_us=lag_us, judged=judged, revisable=windowing.revisable)
        return Stream(self, info)

    def create_table(self, name: str, stream: Stream) -> None:
        """Declare a table with the stream's fields, on a topic of that name, and have the pipeline write to it."""
        info = self._own(stream, Stream)._info
        self._require_idle()
        elements = [f"{_quoted(field)} {_sql_type(dtype)}" for field, dtype in info.fields.items()]
        if info.updating and info.key:
            elements.append(f"PRIMARY KEY ({', '.join(map(_quoted, info.key))}) NOT ENFORCED")
        format = "debezium-json" if info.updating and not info.key else "json"
        self._connection.execute(
            f"CREATE TABLE {_quoted(name)} ({', '.join(elements)}) WITH ('format' = '{format}')", _DOLLAR
        )
        stream.to_topic(self._line.destination(name).topic, format=format)

    def _environment_at(self, folder: str | os.PathLike[str] | None) -> Environment:
        return self._line.environment

    def _plan(self, query: str) -> planner.Plan:
        prepared = PreparedScript(self._session)
        is_name = prepared.catalog.find(query) is not None or re.fullmatch(r"[\w.]+", query)
        name = query if query.startswith("sys.") else _quoted(query)
        match parse_script(f"SELECT * FROM {name}" if is_name else query, variables=_DOLLAR):
            case [s.Statement(body=s.Select() as select)]:
                catalog, settings = prepared.catalog, prepared.plan_settings
                plan_for = partial(
                    planner.plan_select, select.query, catalog, settings, emit_changes=select.emit_changes
                )
                plan = plan_for(use="job")
                if all(map(is_bounded, plan.tables)):
                    plan = plan_for(use="answer")
            case _:
                raise SqlError("from_sql() needs the name of a table or a view, or one SELECT")
        check_column_names(plan.writes[0].columns, select.query.start)
        for warning in plan.warnings:
            self._session.listener.on_warning(warning)
        return plan

    def _node(self, plan: planner.Plan) -> StreamNode:
        database, settings = self._session.database, self._session.settings
        connectors, fields = database.connector_factory(settings, result=BlackholeSink()), list(plan.writes[0].columns)

        def build(builder: PipelineBuilder, inputs: tuple[int, ...]) -> int:
            return _add_query(planner.lower(plan, connectors), fields, builder)

        def for_workers() -> Build:
            return partial(
                _build_on_worker,
                topology_factory_of(planner.pack(plan), settings, connectors, database.store.config),
                fields,
            )

        return StreamNode(
            (), build, digest(state_signature(plan.outputs)), (plan.fingerprint,), for_workers=for_workers
        )


def _build_on_worker(
    make_factory: TopologyFactory, fields: list[str], builder: PipelineBuilder, inputs: tuple[int, ...]
) -> int:
    assert builder.opened is not None
    return _add_query(make_factory(builder.store, builder.opened), fields, builder)


def _add_query(query: Topology, fields: list[str], builder: PipelineBuilder) -> int:
    first = len(builder.nodes)
    *nodes, result = query.nodes
    assert isinstance(result, SinkNode)
    for node in nodes:
        if isinstance(node, OperatorNode):
            node = replace(node, inputs=tuple(first + place for place in node.inputs))
        builder.add(node)
    outputs = CompiledExpressions(tuple(result.columns[name].alias(column(name)) for name in fields))
    naming = Calc(condition=None, outputs=outputs, keep=(), labels={})
    return builder.add(OperatorNode("the query's result", naming, (first + result.input,)))


def _declared_time(plan: planner.Plan) -> str | None:
    (output,) = plan.logical
    times = (name for name, made in output.names if made.type.is_timestamp and is_event_time(output.input, made))
    return next(times, None)


def _with_event_time(plan: planner.Plan, time: str) -> tuple[planner.Plan, Windowing]:
    """The optimizer keeps a watermark only for a window that uses it. So it is shown one, which never runs."""
    (output,) = plan.logical
    made, end = dict(output.names)[time], new_column(types.TIMESTAMP, "window_end")
    if made.type.is_timestamp:
        window = Window(output.input, Windowing(made, Windows(1, 1), None, end, None))
        result, probe = optimize((output, Sink(window, None, (("window_end", end),))))
        windowing = [node for node in nodes_of((probe,)) if isinstance(node, Window)][-1].windowing
        lag = windowing.timing.watermark_lag if windowing.timing else None
        if windowing.revisable or (lag and not lag.processing_time and lag.zone is None):
            return replace(plan, outputs=(result,)), windowing
    raise SqlError(
        f"{time} is no event time here: that is a table's time column, or a window's window_time, "
        "in a result that takes no rows back"
    )


def _quoted(name: str) -> str:
    return "`" + name.replace("`", "``").replace("$", "${dollar}") + "`"


def _sql_type(dtype: pl.DataType) -> str:
    match dtype:
        case pl.Decimal():
            return f"DECIMAL({dtype.precision}, {dtype.scale})"
        case pl.Map():
            return f"MAP<{_sql_type(instance(dtype.key))}, {_sql_type(instance(dtype.value))}>"
        case pl.List():
            return f"ARRAY<{_sql_type(instance(dtype.inner))}>"
        case pl.Struct():
            return f"ROW<{', '.join(f'{_quoted(f.name)} {_sql_type(instance(f.dtype))}' for f in dtype.fields)}>"
    if dtype not in _SQL_NAMES:
        raise SqlError(f"a table cannot have a column of type {dtype}")
    return _SQL_NAMES[dtype]
