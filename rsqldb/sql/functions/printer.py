"""Prints expressions as text, for EXPLAIN and for messages."""

from datetime import timedelta

from rsqldb.common.types import TypeKind
from rsqldb.sql.functions.literals import EPOCH
from rsqldb.sql.ir.expressions import Call, Column, Expression, Literal, PythonCall

_INFIX = {
    "or": 1,
    "and": 2,
    "is_distinct_from": 4,
    "is_not_distinct_from": 4,
    **dict.fromkeys(("=", "<>", "<", "<=", ">", ">=", "like", "ilike", "similar_to"), 5),
    "+": 6,
    "-": 6,
    "*": 7,
    "/": 7,
}
_POSTFIX = ("is_null", "is_not_null")
_STRENGTHS = _INFIX | dict.fromkeys(_POSTFIX, 4) | {"not": 3, "in": 5, "negate": 8}
_TIGHTEST = 9
_UNITS_US = {"DAY": 86_400_000_000, "HOUR": 3_600_000_000, "MINUTE": 60_000_000, "SECOND": 1_000_000}


def show(expression: Expression) -> str:
    if isinstance(expression, Column):
        return expression.label or expression.name
    return _literal(expression) if isinstance(expression, Literal) else _call(expression)


def _operand(expression: Expression, strength: int) -> str:
    is_weaker = isinstance(expression, Call) and _STRENGTHS.get(expression.function, _TIGHTEST) < strength
    return f"({show(expression)})" if is_weaker else show(expression)


def _call(call: Call) -> str:
    name, parts = call.function, call.arguments
    if isinstance(call, PythonCall):
        step = "" if call.role == "call" else f".{call.role}"
        return f"{call.python.name.upper()}{step}({', '.join(map(show, parts))})"
    words = name.upper().replace("_", " ")
    if name in _INFIX and (len(parts) == 2 or name in ("and", "or")):
        return f" {words} ".join(_operand(part, _INFIX[name] + (index > 0)) for index, part in enumerate(parts))
    if name in _POSTFIX:
        return f"{_operand(parts[0], _STRENGTHS['+'])} {words}"
    match name:
        case "not" | "negate":
            return ("NOT " if name == "not" else "-") + _operand(parts[0], _TIGHTEST)
        case "in":
            return f"{_operand(parts[0], _STRENGTHS['+'])} IN ({', '.join(map(show, parts[1:]))})"
        case "cast" | "try_cast":
            return f"{name.upper()}({show(parts[0])} AS {call.type})"
        case "case":
            branches = (f"WHEN {show(a)} THEN {show(b)}" for a, b in zip(parts[:-1:2], parts[1::2], strict=True))
            return f"CASE {' '.join(branches)} ELSE {show(parts[-1])} END"
        case "field" if isinstance(parts[1], Literal):
            return f"{_operand(parts[0], _TIGHTEST)}.{parts[1].value!s}"
        case "item":
            return f"{_operand(parts[0], _TIGHTEST)}[{show(parts[1])}]"
        case "array" | "map":
            return f"{words}[{', '.join(map(show, parts))}]"
    return f"{name.upper()}({', '.join(map(show, parts))})"


def _literal(literal: Literal) -> str:
    value, kind = literal.value, literal.type.kind
    if value is None or isinstance(value, bool):
        return "NULL" if value is None else str(value).upper()
    if isinstance(value, bytes):
        return f"X'{value.hex().upper()}'"
    if literal.type.is_numeric:
        return str(value)
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    if kind == TypeKind.MONTHS:
        return f"INTERVAL '{value}' MONTH"
    if kind == TypeKind.INTERVAL:
        unit = next((unit for unit, size in _UNITS_US.items() if value and value % size == 0), "SECOND")
        return f"INTERVAL '{value / _UNITS_US[unit]:.6f}".rstrip("0").rstrip(".") + f"' {unit}"
    moment = EPOCH + (timedelta(days=value) if kind == TypeKind.DATE else timedelta(microseconds=value))
    return f"{kind} '{moment.date() if kind == TypeKind.DATE else moment.time() if kind == TypeKind.TIME else moment}'"
