"""How an expression depends on the clock, which decides whether timers can keep a condition current."""

import re
from collections.abc import Iterator
from decimal import Decimal

from rsqldb.common.errors import SqlError
from rsqldb.common.types import BOOLEAN, STRING, TIMESTAMP_LTZ, SqlType, TypeKind
from rsqldb.sql.functions.printer import show
from rsqldb.sql.ir.expressions import Call, Expression, Literal, columns_of, walk

NOW = Call("current_timestamp", (), TIMESTAMP_LTZ)
JUDGE_ONCE = "to test each row once, as it arrives, write PROCTIME() in place of the clock"

_INEQUALITIES = ("<", "<=", ">", ">=")
_EQUALITIES = ("=", "<>", "in", "is_distinct_from", "is_not_distinct_from")
_FOLLOW_ALL_ARGUMENTS = ("+", "greatest", "least", "coalesce")
_FOLLOW_FIRST_ARGUMENT = (
    *("floor_to", "ceil_to", "date_trunc", "last_day", "floor", "ceil", "round", "truncate"),
    *("epoch_millis", "epoch_micros", "from_epoch_millis", "to_timestamp_ltz", "require"),
)
_RISING_FIELDS = ("EPOCH", "YEAR", "ISOYEAR", "DECADE", "CENTURY", "MILLENNIUM")


def reads_clock(value: Expression) -> bool:
    """Whether it reads NOW(), of which CURRENT_DATE and the like are made. PROCTIME() belongs to the row instead."""
    return NOW in walk(value)


def tests_clock(value: Expression) -> bool:
    """Whether some condition in it reads the clock."""
    return any(part.type == BOOLEAN and reads_clock(part) for part in walk(value))


def clock_comparisons(value: Expression) -> list[Call]:
    """Inequalities that each change at most once as time passes, and without which the value does not change.

    It raises `SqlError` where there are none such. See `setbacks` for the exceptions to "once".
    """
    return list(dict.fromkeys(_comparisons(value, value)))


def setbacks(value: Expression) -> list[Expression]:
    """Its functions of the clock that rise but for a few instants a year: local times, and times some months away."""
    return list(dict.fromkeys(part for part in walk(value) if _has_setbacks(part) and reads_clock(part)))


def _comparisons(value: Expression, condition: Expression) -> Iterator[Call]:
    if not isinstance(value, Call) or not reads_clock(value):
        return
    if value == NOW:
        raise SqlError(
            f"{show(condition)} cannot be kept current as time passes. Compare a row's value with a function of the"
            f" clock that only rises, as in ts > NOW() - INTERVAL '1' HOUR; or, {JUDGE_ONCE}"
        )
    first, *others = value.arguments
    if value.function in ("is_null", "is_not_null") and _direction(first) is not None:
        return
    if value.function in _INEQUALITIES + _EQUALITIES and all(_difference(first, other) is not None for other in others):
        tests = (value.function,) if value.function in _INEQUALITIES else ("<", ">")
        pairs = ((first, other) for other in others if _difference(first, other))
        yield from (Call(test, pair, BOOLEAN) for pair in pairs for test in tests)
        return
    for argument in value.arguments:
        yield from _comparisons(argument, value if value.type == BOOLEAN else condition)


def _direction(value: Expression) -> int | None:
    """1 if it never falls as time passes, -1 if it never rises, 0 if it stays, and None if it may do either."""
    if not isinstance(value, Call) or not reads_clock(value):
        return 0
    if value.type == STRING:
        return _direction(value.arguments[0]) if _is_date_as_text(value) else None
    if not _is_ordered(value.type) or (_has_setbacks(value) and columns_of(value)):
        return None
    match value.function, value.arguments:
        case "current_timestamp", _:
            return 1
        case "-", (left, right):
            return _difference(left, right)
        case "timestampdiff", (_, start, end):
            return _difference(end, start)
        case "single_row", (_, inner):
            return _direction(inner)
        case "negate", (inner,):
            return _scaled(inner, -1)
        case ("*", (Literal() as factor, inner)) | ("*" | "/", (inner, Literal() as factor)):
            return _scaled(inner, -1 if Decimal(str(factor.value or 0)) < 0 else 1)
        case "extract", (Literal(field), time) if field in _RISING_FIELDS:
            return _direction(time)
        case "cast" | "try_cast" | "sized", (inner, *_):
            return _direction(inner)
        case "case", arguments if not any(map(reads_clock, arguments[:-1:2])):
            return _alike(*map(_direction, arguments))
        case function, arguments if function in _FOLLOW_ALL_ARGUMENTS:
            return _alike(*map(_direction, arguments))
        case function, (inner, *rest) if function in _FOLLOW_FIRST_ARGUMENT and not any(map(reads_clock, rest)):
            return _direction(inner)
    return None


def _difference(left: Expression, right: Expression) -> int | None:
    return _alike(_direction(left), _scaled(right, -1))


def _scaled(value: Expression, sign: int) -> int | None:
    direction = _direction(value)
    return None if direction is None else direction * sign


def _alike(*directions: int | None) -> int | None:
    moving = set(directions) - {0}
    return None if len(moving) > 1 else next(iter(moving), 0)


def _is_ordered(type_: SqlType) -> bool:
    return type_.is_numeric or type_.is_timestamp or type_.kind in (TypeKind.DATE, TypeKind.INTERVAL)


def _is_date_as_text(value: Call) -> bool:
    """With the year first, so that the texts sort as the dates do."""
    match value:
        case Call("date_format", (_, Literal(str(pattern)), *_)):
            return bool(re.fullmatch(r"yyyy([-/.]?MM([-/.]?dd)?)?", pattern))
    return value.function == "cast" and value.arguments[0].type.kind == TypeKind.DATE


def _has_setbacks(value: Expression) -> bool:
    """A zone's clocks are put back. A month before 30 March is 28 February, which 29 March has been through too."""
    match value:
        case Call("cast" | "try_cast", (time, Literal(zone))) if zone != "UTC":
            return time.type == TIMESTAMP_LTZ and value.type.kind == TypeKind.TIMESTAMP
        case Call("+" | "-", arguments) if value.type.is_timestamp:
            return any(part.type.kind == TypeKind.MONTHS for part in arguments)
    return False
