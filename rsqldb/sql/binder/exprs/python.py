"""Binds calls of Python functions."""

from collections.abc import Sequence

from rsqldb.common import types
from rsqldb.common.errors import SqlError
from rsqldb.common.types import SqlType, TypeKind
from rsqldb.sql.functions import cast, common_type
from rsqldb.sql.functions.coercion import as_decimal
from rsqldb.sql.functions.compiler import PYTHON, VOLATILE_PYTHON
from rsqldb.sql.ir.expressions import Expression, Literal, PythonCall, PythonFunction, PythonParameter, PythonRole
from rsqldb.sql.udf.declaring import ANY_DECIMAL, usage

_TIMES = (TypeKind.DATE, TypeKind.TIME, TypeKind.TIMESTAMP, TypeKind.TIMESTAMP_LTZ)


def python_call(function: PythonFunction, arguments: Sequence[Expression], zone: str) -> PythonCall:
    """For an aggregate, it gives the accumulator of one row."""
    parameters = function.parameters
    too_many = len(arguments) > len(parameters) and not any(parameter.repeats for parameter in parameters)
    if too_many or len(arguments) < sum(not parameter.optional for parameter in parameters):
        raise SqlError(f"{usage(function)} cannot take {len(arguments)} argument{'s' * (len(arguments) != 1)}")
    fitted = [_fitted(function, function.parameter(index), value, zone) for index, value in enumerate(arguments)]
    if function.kind == "aggregate":
        return _call(function, fitted, types.BYTES, "add")
    return _call(function, fitted, function.result, "call")


def result_of(function: PythonFunction | None, merged: Expression) -> Expression:
    """An aggregate's value from its operator's column, which for a built-in one is the value."""
    return merged if function is None else _call(function, [merged], function.result, "result")


def _call(function: PythonFunction, arguments: Sequence[Expression], type_: SqlType, role: PythonRole) -> PythonCall:
    return PythonCall(PYTHON if function.deterministic else VOLATILE_PYTHON, tuple(arguments), type_, function, role)


def _fitted(function: PythonFunction, parameter: PythonParameter, value: Expression, zone: str) -> Expression:
    given, wanted = value.type, parameter.type or value.type
    if wanted == ANY_DECIMAL:
        wanted = as_decimal(given if given.is_numeric and not given.is_float else types.BIGINT)
    is_written_time = isinstance(value, Literal) and given == types.STRING and wanted.kind in _TIMES
    if not (is_written_time or _becomes(given, wanted)):
        name = "DECIMAL" if parameter.type == ANY_DECIMAL else wanted
        raise SqlError(f"the {parameter.name} of {function.name.upper()} must be {name}, not {given}")
    return cast(value, wanted, zone)


def _becomes(given: SqlType, wanted: SqlType) -> bool:
    if given.members and given.kind == wanted.kind and len(given.members) == len(wanted.members):
        return all(map(_becomes, given.members, wanted.members))
    if given.is_numeric and wanted.is_numeric:
        return given.is_integer or wanted.is_float or given.kind == wanted.kind
    return common_type(given, wanted) == wanted or (given.is_timestamp and wanted.is_timestamp)
