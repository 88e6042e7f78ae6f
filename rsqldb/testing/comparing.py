"""Compares rows and rejects with what a test expects. Both sides are JSON lines, as `rsqldb run` prints them."""

import json
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, time
from decimal import Decimal
from typing import Any

from rsqldb.common.errors import near_miss
from rsqldb.common.names import match_name
from rsqldb.common.types import SqlType, TypeKind
from rsqldb.results.stream import ResultStream
from rsqldb_engine.core.zones import zone_info
from rsqldb_engine.formats.protocols import EncodeOptions
from rsqldb_engine.formats.registry import encoder
from rsqldb_storage.errors import Error

FLOAT_DIGITS = {TypeKind.FLOAT: 6, TypeKind.DOUBLE: 12}
MAX_SHOWN_LINES = 20

Row = tuple[Hashable, ...]


class MismatchError(AssertionError):
    def __init__(self, text: str, found: Sequence[str]) -> None:
        super().__init__(text)
        self.found = found
        """The lines that would have been right."""


def check_rows(what: str, expected: Sequence[str], result_stream: ResultStream) -> None:
    """In any order, unless the query has one."""
    shape = result_stream.shape
    dtypes = {name: type_.dtype for name, type_ in shape.columns.items()}
    encode = encoder(EncodeOptions(dtypes, {"format": "json"}, shape.zone, for_people=True)).encode
    messages = (message for frame in result_stream.result() for message in encode(frame).messages.values.to_list())
    found = [message.decode().strip() for message in messages if message]
    wanted, got = ([_row(line, shape.columns, shape.zone) for line in lines] for lines in (expected, found))
    missing, extra = _unmatched(wanted, got), _unmatched(got, wanted)
    if missing or extra:
        text = _diff(f"the rows of {what}", [expected[at] for at in missing], [found[at] for at in extra], len(wanted))
        if len(missing) == len(extra):
            text += _differing(list(shape.columns), [wanted[at] for at in missing], [got[at] for at in extra])
        raise MismatchError(text, found)
    if shape.order and wanted != got:
        raise MismatchError(f"the rows of {what} come in this order:\n" + "\n".join(_marked(" ", found)), found)


def with_rejects(mismatch: MismatchError, rejects: Sequence[str]) -> MismatchError:
    """They are the likeliest reason why a row is missing."""
    lines = ["the rejects so far:", *_marked("!", rejects)] if rejects else []
    return MismatchError("\n".join([str(mismatch), *lines]), mismatch.found)


def check_rejects(expected: Sequence[str], texts: Sequence[str]) -> None:
    """Each expected text must stand in the reason or the message of a reject of its own."""
    owners: dict[int, str] = {}

    def claim(part: str, tried: set[int]) -> bool:
        for at, text in enumerate(texts):
            if at not in tried and " ".join(part.split()) in text:
                tried.add(at)
                if at not in owners or claim(owners[at], tried):
                    owners[at] = part
                    return True
        return False

    missing = [part for part in expected if not claim(part, set())]
    if (extra := [text for at, text in enumerate(texts) if at not in owners]) or missing:
        raise MismatchError(_diff("the rejects", missing, extra, len(expected)), texts)


def _diff(what: str, missing: Sequence[str], extra: Sequence[str], expected: int) -> str:
    counts = f"{len(missing)} missing (-), {len(extra)} unexpected (+), {expected - len(missing)} as expected"
    return "\n".join([f"{what} differ: {counts}", *_marked("-", missing), *_marked("+", extra)])


def _marked(mark: str, lines: Sequence[str]) -> list[str]:
    more = [f"  {mark} and {len(lines) - MAX_SHOWN_LINES:,} more"] * (len(lines) > MAX_SHOWN_LINES)
    return [*(f"  {mark} {line}" for line in lines[:MAX_SHOWN_LINES]), *more]


def _differing(names: Sequence[str], missing: Sequence[Row], extra: Sequence[Row]) -> str:
    columns = zip(names, zip(*missing, strict=True), zip(*extra, strict=True), strict=True)
    differing = [name for name, wanted, got in columns if Counter(wanted) != Counter(got)]
    return f"\n  look at: {', '.join(differing)}" if 0 < len(differing) < len(names) else ""


def _unmatched(rows: Sequence[Row], others: Sequence[Row]) -> list[int]:
    left, places = Counter(others), []
    for at, row in enumerate(rows):
        left[row] -= 1
        if left[row] < 0:
            places.append(at)
    return places


def _row(line: str, columns: Mapping[str, SqlType], zone: str) -> Row:
    try:
        given = json.loads(line, parse_float=Decimal)
    except (ValueError, RecursionError) as error:
        raise Error(f"an expected row is no JSON ({error}): {line:.200}") from None
    if not isinstance(given, dict):
        raise Error(f"an expected row must be a JSON object: {line:.200}")
    for name in given:
        if match_name(name, columns) is None:
            advice = near_miss(name, columns) or f"; there are {', '.join(columns)}"
            raise Error(f"there is no column {name}{advice}")
    values = {match_name(name, columns): value for name, value in given.items()}
    return tuple(_value(values.get(name), type_, zone) for name, type_ in columns.items())


def _value(value: Any, type_: SqlType, zone: str) -> Hashable:
    """Equal for two spellings of one value. One that is not of the type equals nothing that is."""
    kind, members = type_.kind, type_.members
    if isinstance(value, list) and kind == TypeKind.ARRAY:
        return tuple(_value(item, members[0], zone) for item in value)
    if isinstance(value, dict) and kind == TypeKind.MAP:
        return frozenset((key, _value(item, members[1], zone)) for key, item in value.items())
    if isinstance(value, dict) and kind == TypeKind.ROW and value.keys() <= set(type_.names):
        return tuple(_value(value.get(name), member, zone) for name, member in zip(type_.names, members, strict=True))
    if isinstance(value, bool | list | dict):
        return "JSON", repr(value)
    with suppress(ValueError, TypeError, ArithmeticError):
        if type_.is_float:
            return f"{float(value) + 0.0:.{FLOAT_DIGITS[kind]}g}"
        if kind == TypeKind.DECIMAL and (number := Decimal(value)).is_finite():
            return number
        if kind == TypeKind.TIME:
            return time.fromisoformat(value)
        if type_.is_timestamp:
            moment = datetime.fromisoformat(value)
            return moment.astimezone(zone_info(zone)).replace(tzinfo=None) if moment.tzinfo else moment
    plain: Hashable = value
    return plain
