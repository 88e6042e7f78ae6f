"""The planner: it takes a query from text through syntax tree, logical plan and optimized plan to a topology."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import Any, Literal

import msgpack

from rsqldb.common.errors import SourceLocation, SqlError, SqlText
from rsqldb.common.serde import to_plain
from rsqldb.common.types import SqlType
from rsqldb.sql.binder.clauses.tables import as_stored, bind_table
from rsqldb.sql.binder.context import BinderState, QueryContext
from rsqldb.sql.binder.outputs import bind_insert, bind_result
from rsqldb.sql.binder.queries import bind_query
from rsqldb.sql.connector_factory import ConnectorFactory, SinkSpec
from rsqldb.sql.functions import show
from rsqldb.sql.functions.monotonicity import JUDGE_ONCE
from rsqldb.sql.ir.connector_descriptor import descriptor_of
from rsqldb.sql.ir.relations import Functions, Relations, StoredTime, Table, View
from rsqldb.sql.ir.table_options import is_bounded, topic_of, update_support
from rsqldb.sql.lowering.connectors import write_of, writes_keyless_upserts
from rsqldb.sql.lowering.explain import describe_stages, describe_topology
from rsqldb.sql.lowering.topology import lower_outputs
from rsqldb.sql.optimizer import optimize
from rsqldb.sql.optimizer.push_predicates import pushed_below_state
from rsqldb.sql.parser.lexer import fingerprint
from rsqldb.sql.plan.describe import describe, describe_plan
from rsqldb.sql.plan.graph import Sinks, nodes_of
from rsqldb.sql.plan.nodes import RuntimeMode, Scan, Sink, TemporalFilter, TimeSort
from rsqldb.sql.plan.properties.changes import first_to_update, is_updating, revises_windows
from rsqldb.sql.plan.properties.clock import uses_clock
from rsqldb.sql.plan.properties.lineage import MILLISECOND_DIGITS, underlying_time
from rsqldb.sql.plan.stored import nodes_to_plain, outputs_from_plain, state_signature
from rsqldb.sql.udf.linking import link
from rsqldb_engine.core.errors import JobError
from rsqldb_engine.topology import Topology
from rsqldb_storage.errors import Error

PLAN_FORMAT = 2
MAX_PLAN_DEPTH = 250

Use = Literal["answer", "job", "view"]
"""What a result is for: to be read once, to be written as input comes, or to equal its query at all times."""


@dataclass(frozen=True)
class PlanSettings:
    zone: str = "UTC"
    state_ttl_us: int | None = None
    functions: Functions | None = field(default=None, compare=False)
    """Not stored, nor are the fields below."""
    runtime_mode: RuntimeMode = field(default="streaming", compare=False)
    upserts_in: Callable[[Table], tuple[StoredTime, ...] | None] = field(default=lambda table: None, compare=False)
    """None unless a job writes upserts into a table without a primary key; else the time columns that it passes on."""


@dataclass(frozen=True)
class Insert:
    table: Table
    columns: tuple[SqlText, ...]
    query: SqlText
    emit_changes: bool = False


@dataclass(frozen=True)
class QueryShape:
    columns: Mapping[str, SqlType]
    key: tuple[str, ...] | None
    updating: bool
    relations: frozenset[str]
    time_columns: tuple[StoredTime, ...] = ()
    revises_windows: bool = False


@dataclass(frozen=True)
class Plan:
    """An optimized plan, complete in itself: it needs no catalog to run."""

    outputs: Sinks
    settings: PlanSettings
    relations: frozenset[str]
    """The tables and views that its queries name."""
    fingerprint: str
    """A digest of its SQL, their definitions and the settings. It does not depend on the binder or the optimizer."""
    warnings: tuple[str, ...] = ()
    logical: Sinks = field(default=(), compare=False)
    """Not stored."""
    pushed_filters: str = ""
    """A digest of the conditions that the optimizer may have moved from after the state to before it, if any."""

    @property
    def writes(self) -> tuple[SinkSpec, ...]:
        return tuple(write_of(output, self.settings.zone) for output in self.outputs)

    @property
    def upserted_topics(self) -> dict[str, tuple[StoredTime, ...]]:
        """The topics into which it writes upserts under no primary key, with their time columns."""
        return {
            str(topic_of(output.table)): tuple(time.stored for time in output.times or ())
            for output, write in zip(self.outputs, self.writes, strict=True)
            if output.table and writes_keyless_upserts(write)
        }

    @property
    def time_columns(self) -> dict[str, list[list[str]]]:
        """For each topic that it writes and each of its sinks there, the columns whose watermark it passes on."""
        found: dict[str, list[list[str]]] = {}
        for output in self.outputs:
            if output.table and (topic := topic_of(output.table)):
                found.setdefault(topic, []).append([time.stored.column for time in output.times or ()])
        return found

    @property
    def tables(self) -> tuple[Table, ...]:
        return tuple(node.table for node in nodes_of(self.outputs) if isinstance(node, Scan))


def plan_select(
    query: SqlText,
    relations: Relations,
    settings: PlanSettings,
    *,
    emit_changes: bool = False,
    use: Use = "answer",
    is_stored: bool = False,
) -> Plan:
    """With `is_stored`, the plan derives the time columns that its result would have as a table."""
    job = _binder_state(relations, settings)
    mode = "bounded" if use == "answer" and settings.runtime_mode == "streaming" else settings.runtime_mode
    with _errors_at(query.place()):
        output = bind_result(QueryContext(job, query, emit_changes))
        output = replace(output, runtime_mode=mode, times=() if is_stored else None)
        output = _with_clock(output, "view" if emit_changes else use)
        if use == "job" and output.order:
            output = replace(output, input=TimeSort(output.input, (), output.order, (), is_required=False))
        return _plan((output,), job, settings, [query, emit_changes])


def plan_inserts(inserts: Sequence[Insert], relations: Relations, settings: PlanSettings) -> Plan:
    job = _binder_state(relations, settings)
    with _errors_at(inserts[0].query.place()):
        logical = tuple(_bind_insert(one, job, settings.runtime_mode) for one in inserts)
        plan = _plan(logical, job, settings, [[one.table, one.columns, one.query, one.emit_changes] for one in inserts])
    for insert, output, write in zip(inserts, plan.outputs, plan.writes, strict=True):
        if _takes_updates(insert.table, write):
            continue
        if revises_windows(output) and all(is_bounded(scan.table) for scan in _revisable_scans(output)):
            return plan_inserts(inserts, relations, replace(settings, runtime_mode="bounded"))
        raise _updates_refused(insert, output)
    return plan


def _binder_state(relations: Relations, settings: PlanSettings) -> BinderState:
    return BinderState(relations, settings.zone, bind_query, settings.functions, settings.upserts_in)


def _bind_insert(insert: Insert, job: BinderState, mode: RuntimeMode) -> Sink:
    output = bind_insert(insert.table, insert.columns, QueryContext(job, insert.query, insert.emit_changes))
    output = replace(output, runtime_mode=mode, times=() if topic_of(insert.table) else None)
    return _with_clock(output, "view" if insert.emit_changes or insert.table.view_key is not None else "job")


def _with_clock(output: Sink, use: Use) -> Sink:
    """A job that only appends judges each row once, since it could not take one back."""
    follows = use != "answer" and uses_clock(output) and (use == "view" or is_updating(optimize((output,))[0]))
    return replace(output, follows_clock=True) if follows else output


def _plan(logical: Sinks, job: BinderState, settings: PlanSettings, statements: list[Any]) -> Plan:
    depths: dict[Any, int] = {}
    for node in nodes_of(logical):
        depths[node] = 1 + max((depths[source] for source in node.inputs), default=0)
    if max(depths.values()) > MAX_PLAN_DEPTH:
        raise RecursionError
    definitions: list[Any] = [job.used[name] for name in sorted(job.used)]
    definitions += [to_plain(replace(function, folder=None)) for _, function in sorted(job.used_functions.items())]
    definitions += ["batch"] * (settings.runtime_mode == "batch")
    meaning = sha256(
        msgpack.packb(_canonical_form([statements, definitions, settings.zone, settings.state_ttl_us]))
    ).hexdigest()
    pushed = [show(predicate) for predicate in pushed_below_state(logical)]
    digest = sha256(msgpack.packb(pushed)).hexdigest() if pushed else ""
    return Plan(optimize(logical), settings, frozenset(job.used), meaning, tuple(job.warnings), logical, digest)


@contextmanager
def _errors_at(place: SourceLocation) -> Iterator[None]:
    try:
        yield
    except SqlError as error:
        error.place = error.place or place
        raise
    except RecursionError:
        raise SqlError(
            f"a query may stack at most {MAX_PLAN_DEPTH} operators; split it into several jobs", place
        ) from None


def _canonical_form(value: Any) -> Any:
    match value:
        case SqlText():
            return fingerprint(value.text)
        case View():
            return _canonical_form([value.column_names, value.query])
        case Table():
            columns = [
                [c.name, c.type and str(c.type), c.computed, c.metadata, c.virtual, c.not_null] for c in value.columns
            ]
            watermark = value.watermark and [value.watermark.column, value.watermark.expression]
            # Precisions count only where they choose a unit finer than milliseconds, so other jobs keep their identity.
            units = [[c.name, c.precision] for c in as_stored(value).columns if (c.precision or 0) > MILLISECOND_DIGITS]
            return _canonical_form([columns, value.primary_key, watermark, sorted(value.options.items()), *units])
        case list() | tuple():
            return list(map(_canonical_form, value))
    return value


def _takes_updates(table: Table, write: SinkSpec) -> bool:
    support = update_support(table)
    has_key = {"keyed": write.key is not None, "primary-key": bool(table.primary_key)}.get(support)
    return not write.updating or support == "any" or bool(has_key)


def _revisable_scans(output: Sink) -> list[Scan]:
    return [node for node in nodes_of([output]) if isinstance(node, Scan) and revises_windows(node)]


def _updates_refused(insert: Insert, output: Sink) -> SqlError:
    support = update_support(insert.table)
    if (scans := _revisable_scans(output)) and (event_time := scans[0].event_time):
        table, time = scans[0].table.name, show(underlying_time(event_time.time))
        reason = f"{table} has no WATERMARK, so an old row would change a window that {insert.table.name} already has"
        clause = f"WATERMARK FOR {time} AS {time} - INTERVAL '5' SECOND"
        advice = (
            f"add {clause} to {table}, with the delay that its rows need, or SET 'execution.runtime-mode' = 'batch'"
        )
        return SqlError(f"{reason}, and {insert.table.name} only appends; {advice}", insert.query.place())
    fixes = ["give it a PRIMARY KEY"] if support in ("keyed", "primary-key") else []
    lack = "it has no key by which a row could be replaced"
    if descriptor_of(insert.table).has_format:
        fixes.append("give it 'format' = 'debezium-json'")
    if isinstance(first_to_update(output), TemporalFilter):
        fixes.append(JUDGE_ONCE)
    if support == "none":
        lack = "a file only appends" if "path" in insert.table.options else "its connector only appends"
    return SqlError(
        f"this result retracts rows that it wrote (in: {describe(first_to_update(output))}), and {insert.table.name}"
        f" cannot follow, as {lack}; {', or '.join(fixes) or 'write to a table that takes updates'}",
        insert.query.place(),
    )


def shape_of(
    query: SqlText, relations: Relations, settings: PlanSettings, *, emit_changes: bool = False, use: Use = "answer"
) -> QueryShape:
    plan = plan_select(query, relations, settings, emit_changes=emit_changes, use=use, is_stored=True)
    (write,), (output,) = plan.writes, plan.outputs
    times = tuple(time.stored for time in output.times or ())
    return QueryShape(write.columns, write.key, write.updating, plan.relations, times, revises_windows(output))


class _NoRelations:
    def find(self, name: str) -> None:
        return None

    def file_table(self, path: str, options: Mapping[str, str], place: SourceLocation) -> Table:
        raise SqlError("a table's definition cannot read a file", place)

    def names(self) -> list[str]:
        return []


def column_types(table: Table, settings: PlanSettings) -> Mapping[str, SqlType]:
    """Also checks the table's computed columns and its watermark."""
    context = QueryContext(BinderState(_NoRelations(), settings.zone, bind_query, settings.functions), SqlText.of(""))
    return {field.name: field.column.type for field in bind_table(table, context).fields}


def explain(plan: Plan, workers: int = 0) -> str:
    lowered = plan.outputs, plan.settings.zone, plan.settings.state_ttl_us
    parts = {
        "Logical plan": describe_plan(plan.logical),
        "Optimized plan": describe_plan(plan.outputs),
        "Topology": describe_topology(*lowered),
        "Stages": describe_stages(*lowered, workers) if workers else "",
    }
    return "\n\n".join(f"== {title} ==\n{text}" for title, text in parts.items() if text)


def lower(plan: Plan, connectors: ConnectorFactory, *, to_run: bool = True) -> Topology:
    """A job that lacks a Python function cannot run, but can be looked at, set back and dropped."""
    try:
        outputs = link(plan.outputs, connectors.code)
    except JobError:
        if to_run:
            raise
        outputs = plan.outputs
    return lower_outputs(outputs, connectors, plan.settings.zone, plan.settings.state_ttl_us)


def pack(plan: Plan) -> bytes:
    settings = [plan.settings.zone, plan.settings.state_ttl_us]
    stored = {"settings": settings, "relations": sorted(plan.relations), "meaning": plan.fingerprint}
    stored["pushed"] = plan.pushed_filters
    return bytes(msgpack.packb({"version": PLAN_FORMAT, **stored, "nodes": nodes_to_plain(plan.outputs)}))


def unpack(data: bytes) -> Plan:
    stored = msgpack.unpackb(data)
    if stored["version"] > PLAN_FORMAT:
        raise Error(f"this job's plan has format {stored['version']}, written by a newer RSQLDB; upgrade to run it")
    outputs = outputs_from_plain(stored["nodes"])
    settings, relations = PlanSettings(*stored["settings"]), frozenset(stored["relations"])
    return Plan(outputs, settings, relations, stored["meaning"], pushed_filters=stored.get("pushed", ""))


def same_meaning(old: Plan, new: Plan) -> bool:
    return old.fingerprint == new.fingerprint


def same_state(old: Plan, new: Plan) -> bool:
    return old.settings == new.settings and state_signature(old.outputs) == state_signature(new.outputs)
