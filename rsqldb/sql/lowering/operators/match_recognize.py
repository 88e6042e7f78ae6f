"""Lowers `MATCH_RECOGNIZE`, and translates its conditions for the automaton's stack machine."""

from collections.abc import Mapping
from typing import Any

from rsqldb.common import types
from rsqldb.common.types import SqlType, TypeKind
from rsqldb.sql.functions import compile_expressions
from rsqldb.sql.functions.algorithms.times import MICROSECONDS
from rsqldb.sql.functions.literals import integer_range
from rsqldb.sql.ir.expressions import TRUE, Call, Column, Expression, Literal, calls_python, columns_of, substitute
from rsqldb.sql.lowering.builder import LoweredNode, TopologyBuilder, condition_of, labels, name_of, names, sort_keys
from rsqldb.sql.lowering.operators.aggregates import call_arguments
from rsqldb.sql.plan import nodes
from rsqldb_engine.operators.over.calls import OverCall
from rsqldb_engine.operators.patterns.matcher import Definition, RowPattern
from rsqldb_engine.operators.patterns.operators import MatchRecognize, RevisingMatchRecognize
from rsqldb_engine.operators.patterns.predicates import EQUAL, GREATER, LARGEST, LESS, Fold, Op
from rsqldb_engine.operators.patterns.terms import Term

Code = list[tuple[int, int, int, int]]

_GIVE_UP: Code = [(Op.GIVE_UP, 0, 0, 0)]
_OUTCOMES = {"=": EQUAL, "<>": LESS | GREATER, "<": LESS, "<=": LESS | EQUAL, ">": GREATER, ">=": GREATER | EQUAL}
_FOLDS = {"count": Fold.COUNT, "sum": Fold.SUM, "avg": Fold.SUM, "min": Fold.MIN, "max": Fold.MAX}
_SAFE_TIME_US = 60_000_000_000_000_000
"""Times so near to 1970 lie within the years 1 to 9999."""


def lower_match_recognize(node: nodes.MatchRecognize, stream: LoweredNode, builder: TopologyBuilder) -> LoweredNode:
    if node.timing is None and node.within_us:
        stream = builder.timely(stream, node.order[0].column, drops_late=False)
    stream = builder.judged(stream, node.timing)
    terms = {term.output: term for term in node.terms}
    translator = _Translator(terms, len(node.variables))
    definitions = [
        Definition(
            variable.name,
            translator.code(variable.condition),
            [_term(term) for term in node.terms if term.output in columns_of(variable.condition)],
            condition_of(variable.condition) or compile_expressions({"_holds": TRUE}),
        )
        for variable in node.variables
    ]
    operands = {f"_operand{place}": value for value, place in translator.operands.items()}
    sought = RowPattern(
        pattern=node.pattern,
        definitions=definitions,
        operands=compile_expressions(operands) if operands else None,
        aggregates=list(translator.aggregates),
        skip=node.skip,
        skip_variable=node.skip_variable,
        within_us=node.within_us,
        all_rows=node.all_rows,
        measures=[_term(terms[column]) for column in node.outputs],
    )
    arguments: dict[str, Any] = {
        "schema": stream.schema,
        "partition": names(node.partition),
        "order": sort_keys(node.order + node.ties),
        "sought": sought,
        "labels": labels((*stream.columns, *node.outputs)),
    }
    if node.timing is None:
        return builder.operator(node, RevisingMatchRecognize(**arguments), stream)
    return builder.operator(node, MatchRecognize(**arguments, watermark_lag=node.timing.watermark_lag), stream)


def _term(term: nodes.MatchTerm) -> Term:
    aggregate = OverCall(**call_arguments(term.aggregate)) if term.aggregate else None
    return Term(term.kind, term.output.name, term.variable, name_of(term.argument), term.offset, term.final, aggregate)


class _Translator:
    """Turns conditions into code, and collects the operands and aggregates that the code reads."""

    def __init__(self, terms: Mapping[Column, nodes.MatchTerm], all_rows: int) -> None:
        self._terms = terms
        self._all_rows = all_rows
        self.operands: dict[Expression, int] = {}
        self.aggregates: dict[tuple[int, int, int, int], int] = {}

    def code(self, value: Expression) -> Code:
        if value == TRUE:
            return [(Op.CONSTANT, 1, 0, 0)]
        if value.type.members or value.type.kind == TypeKind.BYTES:
            return _GIVE_UP
        terms = [self._terms[column] for column in columns_of(value)]
        rows = {(term.kind, term.variable, term.offset) for term in terms} or {("last", None, 0)}
        kind, variable, offset = rows.pop()
        # A user's function is called only for the rows that it is meant for.
        if not rows and kind in ("first", "last") and not (calls_python(value) and variable is not None):
            operand = self._operand(substitute(value, {t.output: t.argument for t in terms if t.argument}))
            return [(Op.LOAD, operand, self._variable(variable), offset if kind == "last" else -1 - offset)]
        return self._call(value) if isinstance(value, Call) else self._aggregate(terms[0])

    def _operand(self, value: Expression) -> int:
        return self.operands.setdefault(value, len(self.operands))

    def _variable(self, variable: int | None) -> int:
        return self._all_rows if variable is None else variable

    def _aggregate(self, term: nodes.MatchTerm) -> Code:
        call = term.aggregate
        if call is None or call.function not in _FOLDS or call.distinct or call.filter:
            return _GIVE_UP
        argument, result, variable = call.argument or TRUE, call.output.type, self._variable(term.variable)
        if argument.type.members or argument.type.kind in (TypeKind.BYTES, TypeKind.FLOAT):
            return _GIVE_UP
        key = _FOLDS[call.function], variable, self._operand(argument), int(argument.type.is_float)
        slot = self.aggregates.setdefault(key, len(self.aggregates))
        total: Code = [(Op.AGGREGATE, slot, variable, 0)]
        count: Code = [(Op.COUNT, slot, variable, 0)]
        if call.function != "avg":
            return count if call.function == "count" else total
        if result == types.DOUBLE:
            return [*total, *_cast(argument.type, result), *count, (Op.TO_FLOAT, 0, 0, 0), (Op.DIVIDE, 1, 0, 0)]
        return [*total, *_cast(argument.type, result), *count, (Op.DIVIDE_ROUNDED, 0, LARGEST, 0)]

    def _call(self, call: Call) -> Code:
        name, given, result = call.function, [argument.type for argument in call.arguments], call.type
        floats, largest = int(given[0].is_float), _largest(result)
        if name in ("and", "or"):
            first, *others = map(self.code, call.arguments)
            return first + [step for other in others for step in (*other, (Op[name.upper()], 0, 0, 0))]
        if name == "cast":
            return self.code(call.arguments[0]) + _cast(given[0], result)
        if name == "timestampdiff" and given[1].is_timestamp and given[1] == given[2]:
            unit, start, end = call.arguments
            if isinstance(unit, Literal) and (unit_us := MICROSECONDS.get(str(unit.value))):
                divided = [(Op.SUBTRACT, 0, LARGEST, 0), (Op.CONSTANT, unit_us, 0, 0), (Op.DIVIDE, 0, LARGEST, 0)]
                return [*self.code(end), *self.code(start), *divided]
        steps: Code
        if name in _OUTCOMES:
            steps = [(Op.COMPARE, floats, _OUTCOMES[name], 0)]
        elif name in ("not", "is_null", "is_not_null"):
            steps = [(op, 0, 0, 0) for op, word in ((Op.IS_NULL, "null"), (Op.NOT, "not")) if word in name]
        elif largest is None or not all(_largest(each) is not None and each.is_float == floats for each in given):
            return _GIVE_UP
        elif name in ("+", "-"):
            steps = [(Op.ADD if name == "+" else Op.SUBTRACT, floats, largest, 0)]
        elif name == "*" and result.scale == given[0].scale + given[1].scale:
            steps = [(Op.MULTIPLY, floats, largest, 0)]
        elif name == "/" and result.kind != TypeKind.DECIMAL:
            steps = [(Op.DIVIDE, floats, largest, 0)]
        elif name == "abs":
            steps = [(Op.ABS, floats, largest, 0)]
        else:
            return _GIVE_UP
        return [step for argument in call.arguments for step in self.code(argument)] + steps


def _largest(type_: SqlType) -> int | None:
    """The greatest size of a value that the machine may compute. None for a type whose arithmetic it lacks."""
    if type_.is_integer:
        return min(integer_range(type_)[-1], LARGEST)
    if type_.kind == TypeKind.DECIMAL:
        return min(int(10**type_.precision) - 1, LARGEST)
    return _SAFE_TIME_US if type_.is_timestamp or type_ in (types.INTERVAL, types.DOUBLE) else None


def _cast(source: SqlType, target: SqlType) -> Code:
    """What follows a value's code. Multiplying by what is unknown gives what is unknown."""
    if source == target:
        return []
    if source.is_integer and target == types.DOUBLE:
        return [(Op.TO_FLOAT, 0, 0, 0)]
    are_exact = all(each.is_integer or each.kind == TypeKind.DECIMAL for each in (source, target))
    is_lossless = are_exact and 0 <= target.scale - source.scale <= 18
    factor: Code = [(Op.CONSTANT, 10 ** (target.scale - source.scale), 0, 0)] if is_lossless else _GIVE_UP
    return [*factor, (Op.MULTIPLY, 0, _largest(target) or 0, 0)]
