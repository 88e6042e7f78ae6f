"""An Avro schema as a tree of types: parsed from its JSON, or derived from a table's columns."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Any, NoReturn

import polars as pl

from rsqldb_engine.core.batch import INSTANT, TIMESTAMP
from rsqldb_engine.formats.protocols import FormatError
from rsqldb_engine.formats.text.types import instance

_MAX_TYPES, _MAX_DEPTH = 10_000, 50
_MAX_DIGITS = 38
_FLINK_NAMESPACE = "org.apache.flink.avro.generated"
_PRIMITIVES: dict[str, pl.DataType] = {
    "null": pl.Null(),
    "boolean": pl.Boolean(),
    "int": pl.Int32(),
    "long": pl.Int64(),
    "float": pl.Float32(),
    "double": pl.Float64(),
    "bytes": pl.Binary(),
    "string": pl.String(),
}
_PRECISIONS_NS = {"millis": 10**6, "micros": 10**3, "nanos": 1}
# What each logical type of time is written as, what it is read as, and its unit in nanoseconds.
TIMES: dict[str, tuple[str, pl.DataType, int]] = {
    "date": ("int", pl.Date(), 86_400 * 10**9),
    "time-millis": ("int", pl.Time(), 10**6),
    "time-micros": ("long", pl.Time(), 10**3),
    **{f"timestamp-{name}": ("long", INSTANT, unit_ns) for name, unit_ns in _PRECISIONS_NS.items()},
    **{f"local-timestamp-{name}": ("long", TIMESTAMP, unit_ns) for name, unit_ns in _PRECISIONS_NS.items()},
}


@dataclass(frozen=True)
class Type:
    """One node of a schema."""

    kind: str
    members: tuple["Type", ...] = ()
    """A record's fields, a union's branches, or the one type of an array's or a map's items."""
    names: tuple[str, ...] = ()
    """A record's field names, or an enum's symbols."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    size: int = 0
    logical: str | None = None
    digits: tuple[int, int] = (0, 0)
    aliases: Mapping[str, list[Any]] = field(default_factory=dict)
    """The former names of a record's fields."""

    @cached_property
    def dtype(self) -> pl.DataType:
        """What holds its values. A union of several kinds of value gives their text."""
        if self.logical is not None:
            return pl.Decimal(*self.digits) if self.logical == "decimal" else TIMES[self.logical][1]
        match self.kind:
            case "record":
                return pl.Struct({name: member.dtype for name, member in zip(self.names, self.members, strict=True)})
            case "array":
                return pl.List(self.members[0].dtype)
            case "map":
                return pl.Map(pl.String(), self.members[0].dtype)
            case "union":
                filled = [member.dtype for member in self.members if member.kind != "null"] or [pl.Null()]
                return filled[0] if len(filled) == 1 else pl.String()
        return _PRIMITIVES[{"enum": "string", "fixed": "bytes"}.get(self.kind, self.kind)]

    @cached_property
    def extent(self) -> tuple[int, int]:
        """How many types it has, and how deep, with each use of a name spelled out."""
        inner = [member.extent for member in self.members]
        return 1 + sum(types for types, _ in inner), 1 + max((depth for _, depth in inner), default=0)

    @property
    def is_nullable(self) -> bool:
        return self.kind == "null" or (self.kind == "union" and any(each.is_nullable for each in self.members))


STRING = Type("string")


def parse(text: str, references: Sequence[str] = ()) -> Type:
    """`references` are schemas whose named types it may use."""
    parser = _Parser()
    try:
        for reference in references:
            parser.parse(json.loads(reference), "", "")
        record = parser.parse(json.loads(text.removeprefix("\ufeff")), "", "")
    except json.JSONDecodeError as error:
        raise FormatError(f"The Avro schema is not JSON: {error}.") from None
    except RecursionError:
        record = None
    if record is None or record.extent[0] > _MAX_TYPES or record.extent[1] > _MAX_DEPTH:
        raise FormatError(f"An Avro schema may have up to {_MAX_TYPES:,} types, nested up to {_MAX_DEPTH} deep.")
    return record


class _Parser:
    def __init__(self) -> None:
        self._named: dict[str, Type | None] = {}

    def parse(self, schema: Any, namespace: str, place: str) -> Type:
        match schema:
            case str(name) if name in _PRIMITIVES:
                return Type(name)
            case str(name):
                return self._find(name, namespace, place)
            case [_, *_]:
                parsed = Type("union", tuple(self.parse(branch, namespace, place) for branch in schema))
            case {"type": "array", "items": items} | {"type": "map", "values": items}:
                parsed = Type(schema["type"], (self.parse(items, namespace, place),))
            case {"type": "record" | "enum" | "fixed", "name": str(name)}:
                prefix = "" if "." in name else schema.get("namespace", namespace)
                full_name = f"{prefix}.{name}" if prefix else name
                self._named[full_name] = None
                parsed = self._named[full_name] = self._define(schema, full_name.rpartition(".")[0], place)
            case {"type": inner} if inner not in ("array", "map", "record", "enum", "fixed"):
                parsed = _with_logical_type(self.parse(inner, namespace, place), schema, place)
            case _:
                _refuse(place, f"{json.dumps(schema)[:80]} is no complete type")
        _ = parsed.extent  # Counted from the leaves up, it needs no deep recursion.
        return parsed

    def _find(self, name: str, namespace: str, place: str) -> Type:
        for full_name in (f"{namespace}.{name}", name):
            if full_name in self._named:
                return self._named[full_name] or _refuse(place, f"'{name}' contains itself, which no column can")
        return _refuse(place, f"there is no type '{name}'")

    def _define(self, schema: dict[str, Any], namespace: str, place: str) -> Type:
        match schema:
            case {"type": "enum", "symbols": [*symbols]} if symbols and _are_distinct_names(symbols):
                return Type("enum", names=tuple(symbols))
            case {"type": "fixed", "size": int(size)} if 0 <= size < 2**31:
                return _with_logical_type(Type("fixed", size=size), schema, place)
            case {"type": "record", "fields": [*fields]} if all(isinstance(f, dict) and "type" in f for f in fields):
                if _are_distinct_names(names := [each.get("name") for each in fields]):
                    members = [self.parse(f["type"], namespace, f"{place}.{f['name']}".lstrip(".")) for f in fields]
                    defaults = {each["name"]: each["default"] for each in fields if "default" in each}
                    aliases = {f["name"]: f["aliases"] for f in fields if isinstance(f.get("aliases"), list)}
                    return Type("record", tuple(members), tuple(names), defaults, aliases=aliases)
        needs = {"enum": "distinct symbols", "fixed": "a size", "record": "fields, each with a type and its own name"}
        return _refuse(place, f"the {schema['type']} '{schema['name']}' needs {needs[schema['type']]}")


def _with_logical_type(plain: Type, schema: dict[str, Any], place: str) -> Type:
    """One that is unknown or invalid is ignored, as the specification demands."""
    match {"scale": 0} | schema:
        case {"logicalType": str(logical)} if logical in TIMES and TIMES[logical][0] == plain.kind:
            return replace(plain, logical=logical)
        case {"logicalType": "decimal", "precision": int(precision), "scale": int(scale)} if (
            plain.kind in ("bytes", "fixed") and precision > 0 and 0 <= scale <= precision
        ):
            if scale > _MAX_DIGITS:
                _refuse(place, f"a decimal may have up to {_MAX_DIGITS} digits")
            return replace(plain, logical="decimal", digits=(min(precision, _MAX_DIGITS), scale))
    return plain


def _are_distinct_names(names: list[Any]) -> bool:
    return all(isinstance(name, str) for name in names) and len(set(names)) == len(names)


def _refuse(place: str, reason: str) -> NoReturn:
    raise FormatError(f"In the Avro schema{place and f', at the field {place}'}, {reason}.")


def derive(columns: Mapping[str, pl.DataType], not_null: Collection[str], units: Mapping[str, str]) -> str:
    """The schema whose messages are those that Flink writes for such a table. `units` are those of each column's times.

    It has Flink's name, and defaults, so that a registry takes it as a further version of Flink's or of itself.
    """
    numbers = count()

    def record(fields: Mapping[str, Any], column: str | None = None) -> dict[str, Any]:
        number, typed = next(numbers), []
        for name, dtype in fields.items():
            nullable = column is not None or name not in not_null
            default = {"default": None} if nullable else {}
            typed.append({"name": name, "type": of(column or name, dtype, nullable), **default})
        return {"type": "record", "name": f"record{number or ''}", "namespace": _FLINK_NAMESPACE, "fields": typed}

    def of(name: str, given: Any, nullable: bool = True) -> Any:
        precision = {"us": "micros", "ns": "nanos"}.get(units[name], "millis")
        dtype = instance(given)
        if nullable and dtype != pl.Null:
            return ["null", of(name, dtype, nullable=False)]
        match dtype:
            case pl.Struct():
                return record(dtype.to_schema(), name)
            case pl.List():
                return {"type": "array", "items": of(name, dtype.inner)}
            case pl.Map() if dtype.key == pl.String:
                return {"type": "map", "values": of(name, dtype.value)}
            case pl.Decimal():
                return {"type": "bytes", "logicalType": "decimal", "precision": dtype.precision, "scale": dtype.scale}
            case pl.Int8() | pl.Int16():
                return "int"
        for logical, (kind, held, _) in TIMES.items():
            time_precision = "millis" if precision == "millis" else "micros"
            if held == dtype and logical.endswith(("date", time_precision if dtype == pl.Time else precision)):
                return {"type": kind, "logicalType": logical}
        if kind := next((kind for kind, held in _PRIMITIVES.items() if held == dtype), ""):
            return kind
        raise FormatError(f"Avro has no type for the column {name}: no intervals, and only text as the keys of a map.")

    return json.dumps(record(columns))
