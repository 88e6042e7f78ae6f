"""Parses the names of types, as Flink and the Java RSQLDB write them."""

import re
from dataclasses import dataclass

from rsqldb.common import types
from rsqldb.common.errors import SqlError, SqlText, near_miss
from rsqldb.common.types import MAX_DECIMAL_DIGITS, SqlType, TypeKind
from rsqldb.sql.parser.unsupported import naming_unsupported, type_substitute

MAX_TYPE_NESTING = 32
MAX_SECOND_DIGITS = 9

_SPELLINGS = {
    types.BOOLEAN: "BOOLEAN BOOL",
    types.TINYINT: "TINYINT",
    types.SMALLINT: "SMALLINT",
    types.INT: "INT INTEGER",
    types.BIGINT: "BIGINT LONG",
    types.FLOAT: "FLOAT REAL",
    types.DOUBLE: "DOUBLE",
    types.STRING: "STRING VARCHAR CHAR CHARACTER TEXT",
    types.BYTES: "BYTES VARBINARY BINARY",
    types.DATE: "DATE",
    types.TIME: "TIME",
    types.TIMESTAMP: "TIMESTAMP DATETIME",
    types.TIMESTAMP_LTZ: "TIMESTAMP_LTZ TIMESTAMPTZ",
}
_PLAIN = {name: type_ for type_, names in _SPELLINGS.items() for name in names.split()}
_DECIMALS = ("DECIMAL", "DEC", "NUMERIC")
_TOKEN = re.compile(r"""(?:\s+|--[^\n]*|/\*.*?\*/)*(\w+|`(?:[^`]|``)*`|"(?:[^"]|"")*"|'(?:[^']|'')*'|.|)""", re.DOTALL)


@dataclass(frozen=True)
class WrittenType:
    """A type, with what a CAST heeds beyond it."""

    type: SqlType
    size: int | None = None
    """The n of VARCHAR(n) or TIMESTAMP(n)."""
    padded: bool = False
    """Whether it is CHAR, whose values all have that size."""


def parse_type(text: SqlText) -> SqlType:
    reader = TypeReader(text)
    with naming_unsupported(text):
        written = reader.read()
        if reader.peek():
            raise reader.error(f"unexpected {reader.peek()} after the type")
    return written.type


class TypeReader:
    """Reads one type from `offset` on, and leaves `offset` just past it."""

    def __init__(self, text: SqlText, offset: int = 0) -> None:
        self.text = text
        self.offset = offset

    def read(self, depth: int = 0) -> WrittenType:
        written = self._named(self._deeper(depth))
        while True:
            if self._accept("ARRAY"):
                depth = self._deeper(depth)
                written = WrittenType(types.array_of(written.type))
            elif not (self._accept("NOT", "NULL") or self._accept("NULL")):
                return written

    def peek(self) -> str:
        return self._token()[1].upper()

    def error(self, reason: str) -> SqlError:
        return SqlError(reason, self.text.place(self._token().start(1)))

    def _deeper(self, depth: int) -> int:
        if depth > MAX_TYPE_NESTING:
            raise self.error(f"a type may be nested at most {MAX_TYPE_NESTING} deep")
        return depth + 1

    def _named(self, depth: int) -> WrittenType:
        name = self.peek()
        if name in _PLAIN:
            return self._plain(self._take().upper())
        if any(self._accept(spelling) for spelling in _DECIMALS):
            return WrittenType(self._decimal())
        if self._accept("INTERVAL"):
            return WrittenType(self._interval())
        if self._accept("ROW"):
            return WrittenType(self._row(depth))
        if self._accept("ARRAY"):
            return WrittenType(types.array_of(*self._members(1, depth)))
        if self._accept("MAP"):
            return WrittenType(types.map_of(*self._members(2, depth)))
        if self._accept("MULTISET"):  # Each element with its count, as Flink stores and writes one.
            return WrittenType(types.map_of(self._members(1, depth)[0], types.INT))
        if name in ("RAW", "VARIANT"):
            raise self.error(f"the type {name} is not supported")
        if substitute := type_substitute(name):
            raise self.error(f"the type {name} is not supported; use {substitute}")
        known = [*_PLAIN, *_DECIMALS, "INTERVAL", "ROW", "ARRAY", "MAP"]
        raise self.error(f"unknown type {name}{near_miss(name, known)}" if name.isidentifier() else "expected a type")

    def _plain(self, name: str) -> WrittenType:
        type_, size = _PLAIN[name], None
        varying = type_ in (types.STRING, types.BYTES) and self._accept("VARYING")
        if name == "DOUBLE":
            self._accept("PRECISION")
        is_time = type_.is_timestamp or type_.kind == TypeKind.TIME
        if (is_time or type_.is_integer or type_ in (types.STRING, types.BYTES)) and self._accept("("):
            size = self._number("precision", 0, MAX_SECOND_DIGITS) if is_time else self._number("length", 1, 2**31 - 1)
            self._expect(")")
        if is_time:
            self._accept("WITHOUT", "TIME", "ZONE")
        if name == "TIMESTAMP" and any(self._accept("WITH", *local, "TIME", "ZONE") for local in ([], ["LOCAL"])):
            type_ = types.TIMESTAMP_LTZ
        return WrittenType(type_, size, padded=name in ("CHAR", "CHARACTER") and not varying)

    def _decimal(self) -> SqlType:
        if not self._accept("("):
            return types.decimal(10, 0)
        precision = self._number("precision", 1, MAX_DECIMAL_DIGITS)
        scale = self._number("scale", 0, precision) if self._accept(",") else 0
        self._expect(")")
        return types.decimal(precision, scale)

    def _interval(self) -> SqlType:
        in_months = self.peek() in ("YEAR", "MONTH")
        units = ("YEAR", "MONTH") if in_months else ("DAY", "HOUR", "MINUTE", "SECOND")
        self._interval_unit(units)
        if self._accept("TO"):
            self._interval_unit(units)
        return types.MONTHS if in_months else types.INTERVAL

    def _interval_unit(self, units: tuple[str, ...]) -> None:
        if not any(self._accept(unit) for unit in units):
            raise self.error("expected a unit, as in INTERVAL DAY TO SECOND or INTERVAL YEAR TO MONTH")
        if self._accept("("):
            self._number("precision", 0, MAX_SECOND_DIGITS)
            self._expect(")")

    def _members(self, count: int, depth: int) -> list[SqlType]:
        members = []
        for opener in "<,"[:count]:
            self._expect(opener)
            members.append(self.read(depth).type)
        self._expect(">")
        return members

    def _row(self, depth: int) -> SqlType:
        closer = ")" if self.peek() == "(" else ">"
        self._expect("(" if closer == ")" else "<")
        fields: dict[str, SqlType] = {}
        while not fields or self._accept(","):
            name = self._field_name(set(fields))
            fields[name] = self.read(depth).type
            self._accept("COMMENT")
            if self.peek().startswith("'"):  # The field's description.
                self._take()
        self._expect(closer)
        return types.row_of(fields)

    def _field_name(self, taken: set[str]) -> str:
        name = self._token()[1]
        if len(name) > 2 and name[0] in '`"':
            name = name[1:-1].replace(name[0] * 2, name[0])
        elif not name.isidentifier():
            raise self.error("expected the name of a field")
        if name in taken:
            raise self.error(f"the field {name} is declared twice")
        self._take()
        return name

    def _number(self, role: str, lowest: int, highest: int) -> int:
        if not re.fullmatch(r"[0-9]{1,10}", self.peek()) or not lowest <= int(self.peek()) <= highest:
            raise self.error(f"the {role} must be a number from {lowest} to {highest}")
        return int(self._take())

    def _token(self) -> re.Match[str]:
        token = _TOKEN.match(self.text.text, self.offset)
        assert token is not None
        return token

    def _take(self) -> str:
        token = self._token()
        self.offset = token.end()
        return token[1]

    def _accept(self, *words: str) -> bool:
        start = self.offset
        if all(self._take().upper() == word for word in words):
            return True
        self.offset = start
        return False

    def _expect(self, word: str) -> None:
        if not self._accept(word):
            raise self.error(f"expected {word} in the type")
