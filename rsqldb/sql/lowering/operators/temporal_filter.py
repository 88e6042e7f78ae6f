"""Conditions that follow the clock."""

from rsqldb.common.types import TIMESTAMP_LTZ, TypeKind
from rsqldb.sql.functions import call, compile_expressions
from rsqldb.sql.functions.monotonicity import NOW, clock_comparisons, setbacks
from rsqldb.sql.ir.expressions import Call, Column, Expression, rewrite
from rsqldb.sql.lowering.builder import LoweredNode, TopologyBuilder, condition_of, formula, labels
from rsqldb.sql.plan import nodes
from rsqldb_engine.core.expressions import CompiledExpressions
from rsqldb_engine.operators.clock.schedule import ClockComparison, ClockSchedule
from rsqldb_engine.operators.clock.temporal_filter import TemporalFilter

_CLOCK = Column(0, TIMESTAMP_LTZ, "now")
"""Stands for NOW(), so that each row can be judged at an instant of its own. A plan numbers its columns from 1."""


def lower_temporal_filter(node: nodes.TemporalFilter, stream: LoweredNode, builder: TopologyBuilder) -> LoweredNode:
    values = (node.condition, *(value for _, value in node.outputs))
    tests = dict.fromkeys(test for value in values for test in clock_comparisons(value))
    irregular = dict.fromkeys(part for test in tests for part in setbacks(test))
    operator = TemporalFilter(
        schema=stream.schema,
        updating=stream.updating,
        condition=condition_of(_at_clock(node.condition)),
        outputs=formula((column, _at_clock(value)) for column, value in node.outputs),
        schedule=ClockSchedule(_CLOCK.name, list(map(_comparison, tests)), _tried(*irregular) if irregular else None),
        labels=labels(stream.columns),
    )
    return builder.operator(node, operator, stream, columns=(*stream.columns, *node.adds))


def _comparison(test: Call) -> ClockComparison:
    in_microseconds = all(side.type.is_timestamp or side.type.kind == TypeKind.INTERVAL for side in test.arguments)
    return ClockComparison(_tried(test), _tried(*test.arguments) if in_microseconds else None)


def _tried(*values: Expression) -> CompiledExpressions:
    return compile_expressions({f"_value{place}": call("try", _at_clock(value)) for place, value in enumerate(values)})


def _at_clock(value: Expression) -> Expression:
    return rewrite(value, lambda part: _CLOCK if part == NOW else part)
