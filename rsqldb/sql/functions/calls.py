"""Type-checks a call against its function's signature."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from rsqldb.common import types
from rsqldb.common.errors import SqlError, SqlText, near_miss
from rsqldb.common.types import SqlType, TypeKind
from rsqldb.sql.functions import literals
from rsqldb.sql.functions.coercion import can_cast, cast, common_type
from rsqldb.sql.functions.compiler import compile_expressions
from rsqldb.sql.functions.folding import fold
from rsqldb.sql.functions.registry import FUNCTIONS, Function, Parameter
from rsqldb.sql.ir.expressions import Call, Column, Expression, Literal
from rsqldb.sql.parser.type_names import parse_type
from rsqldb.sql.parser.unsupported import unsupported_arguments, unsupported_function

_TIMES = (TypeKind.DATE, TypeKind.TIME, TypeKind.TIMESTAMP, TypeKind.TIMESTAMP_LTZ)


def _keeping(is_kept: Callable[[SqlType], bool], text: SqlType, null: SqlType) -> Callable[[SqlType], SqlType | None]:
    return lambda given: given if is_kept(given) else {types.STRING: text, types.NULL: null}.get(given)


def _becoming(
    to: SqlType, is_taken: Callable[[SqlType], bool] = lambda _: False
) -> Callable[[SqlType], SqlType | None]:
    return lambda given: to if given in (to, types.NULL) or is_taken(given) else None


_FITS: dict[str, Callable[[SqlType], SqlType | None]] = {
    "ANY": lambda given: given,
    "BOOLEAN": _becoming(types.BOOLEAN),
    "STRING": _becoming(types.STRING),
    "TEXT": _becoming(types.STRING, lambda given: not given.members),
    "BYTES": _becoming(types.BYTES, lambda given: given == types.STRING),
    "INTEGER": _becoming(types.BIGINT, lambda t: t.is_integer or (t.kind == TypeKind.DECIMAL and t.scale == 0)),
    "DOUBLE": _becoming(types.DOUBLE, lambda given: given.is_numeric or given == types.STRING),
    "NUMBER": _keeping(lambda given: given.is_numeric, text=types.DOUBLE, null=types.INT),
    "TIMESTAMP": _becoming(types.TIMESTAMP, lambda given: given.kind in _TIMES or given == types.STRING),
    "TIMEPOINT": _keeping(lambda given: given.kind in _TIMES, text=types.TIMESTAMP, null=types.TIMESTAMP),
    "ARRAY": lambda given: (
        types.array_of(given) if given == types.NULL else given if given.kind == TypeKind.ARRAY else None
    ),
    "MAP": lambda given: given if given.kind == TypeKind.MAP else None,
}
_FITS |= {"T": _FITS["ANY"], "ARRAY<T>": _FITS["ARRAY"]}
_WANTED = {"TEXT": "a single value", "TIMEPOINT": "a date or a time", "ARRAY<T>": "ARRAY"}


@dataclass(frozen=True)
class TypeContext:
    """The call that a type rule is checking."""

    function: Function
    written: str
    zone: str

    def typed(self, type_: SqlType, *arguments: Expression) -> Call:
        return Call(self.function.name, arguments, type_)

    def call(self, name: str, *arguments: Expression) -> Expression:
        return call(name, *arguments, zone=self.zone)

    def cast(self, expression: Expression, to: SqlType) -> Expression:
        """A cast that the user did not write. Quoted text that cannot be read as the type is refused at once."""
        converted = cast(expression, to, self.zone)
        if isinstance(expression, Literal) and not isinstance(converted := fold(converted), Literal):
            raise SqlError(f"{expression.value!r} is not a valid {to}")
        return converted

    def unify(self, *values: Expression) -> list[Expression]:
        to = self.shared_type([value.type for value in values])
        return [self.cast(value, to) for value in values]

    def shared_type(self, given: Sequence[SqlType]) -> SqlType:
        """Beside text, a number becomes text; a date or a truth value is read from the text."""
        if (common := common_type(*given)) is not None:
            return common
        others = common_type(*(type_ for type_ in given if type_ != types.STRING))
        if others is None or not can_cast(types.STRING, others):
            raise self.mismatch(*dict.fromkeys(given))
        return types.STRING if others.is_numeric else others

    def mismatch(self, *given: SqlType) -> SqlError:
        return SqlError(f"{self.written} cannot be applied to {' and '.join(map(str, given))}")


def call(name: str, *arguments: Expression, zone: str = "UTC") -> Expression:
    """A type-checked call, with its implicit casts spelt out."""
    entry = FUNCTIONS.get(name.lower())
    if entry is None:
        raise unknown_function(name)
    request = TypeContext(entry, name.upper(), zone)
    given = _with_defaults(request, arguments)
    fitted = [_fit(request, entry.parameter(index), argument) for index, argument in enumerate(given)]
    shared, fitted = _unify_generics(request, fitted)
    result = entry.rule(request, *fitted) if entry.rule else request.typed(_result(entry, shared, fitted), *fitted)
    if (entry.constant or entry.per_value) and isinstance(result, Call) and result.function == entry.name:
        _check_constants(result)
    return result


def unknown_function(name: str, others: Iterable[str] = ()) -> SqlError:
    known = map(str.upper, (*filter(is_callable_by_name, FUNCTIONS), *others))
    return unsupported_function(name) or SqlError(f"unknown function {name}{near_miss(name, known)}")


def is_callable_by_name(name: str) -> bool:
    """False for operators, and for the planner's own functions."""
    entry = FUNCTIONS.get(name)
    if entry is None or entry.internal:
        return False
    return not entry.syntax or entry.syntax.startswith(f"{entry.name.upper()}(")


def _with_defaults(request: TypeContext, arguments: Sequence[Expression]) -> list[Expression]:
    parameters = request.function.parameters
    least = sum(not parameter.optional for parameter in parameters)
    repeats = any(parameter.repeats for parameter in parameters)
    if len(arguments) < least or (len(arguments) > len(parameters) and not repeats):
        if refusal := unsupported_arguments(request.function.name, len(arguments)):
            raise refusal
        count = f"at least {least}" if repeats else " to ".join(map(str, dict.fromkeys((least, len(parameters)))))
        plural = "" if count in ("1", "at least 1") else "s"
        raise SqlError(f"{request.written} takes {count} argument{plural}, not {len(arguments)}")
    return [*arguments, *(_default(p.default) for p in parameters[len(arguments) :] if p.default is not None)]


def _default(text: str) -> Literal:
    if text in ("TRUE", "FALSE"):
        return Literal(text == "TRUE", types.BOOLEAN)
    return literals.number(text) or literals.string(text[1:-1])


def _fit(request: TypeContext, parameter: Parameter, argument: Expression) -> Expression:
    to = _FITS[parameter.takes](argument.type)
    if to is None:
        wanted = _WANTED.get(parameter.takes, parameter.takes)
        raise SqlError(f"the {parameter.name} of {request.written} must be {wanted}, not {argument.type}")
    fitted = request.cast(argument, to)
    if parameter.name in request.function.constant + request.function.per_value:
        fitted = fold(fitted)
    if parameter.name in request.function.constant and not (isinstance(fitted, Literal) and fitted.value is not None):
        raise SqlError(f"the {parameter.name} of {request.written} must be a constant, and not NULL")
    return fitted


def _unify_generics(request: TypeContext, arguments: list[Expression]) -> tuple[SqlType, list[Expression]]:
    takes = [request.function.parameter(index).takes for index in range(len(arguments))]
    pairs = list(zip(takes, arguments, strict=True))
    shared = request.shared_type(
        [a.type if t == "T" else a.type.members[0] for t, a in pairs if t in ("T", "ARRAY<T>")]
    )
    targets = {"T": shared, "ARRAY<T>": types.array_of(shared)}
    return shared, [request.cast(argument, targets.get(t, argument.type)) for t, argument in pairs]


def _result(entry: Function, shared: SqlType, arguments: list[Expression]) -> SqlType:
    named = {parameter.name: argument.type for parameter, argument in zip(entry.parameters, arguments, strict=False)}
    named |= {"T": shared, "ARRAY<T>": types.array_of(shared)}
    return named.get(entry.result) or parse_type(SqlText.of(entry.result))


def _check_constants(call: Call) -> None:
    """Kernels refuse a bad pattern, unit or zone when compiled. Have that happen while its place is still known."""
    parts = (part if isinstance(part, Literal) else Column(i, part.type) for i, part in enumerate(call.arguments))
    compile_expressions({"value": replace(call, arguments=tuple(parts))})
