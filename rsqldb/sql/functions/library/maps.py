"""Maps and rows

A key that is NULL fails its row. Of equal keys, the last wins.
"""

import polars as pl

from rsqldb.common import types
from rsqldb.common.errors import SqlError, near_miss
from rsqldb.common.names import match_name
from rsqldb.common.types import SqlType, TypeKind
from rsqldb.sql.functions import literals
from rsqldb.sql.functions.algorithms.java_regex import from_java, group_count
from rsqldb.sql.functions.calls import TypeContext
from rsqldb.sql.functions.kernel_context import KernelContext, fields_of
from rsqldb.sql.functions.registry import function
from rsqldb.sql.ir.expressions import Call, Expression, Literal
from rsqldb_engine.core.pieces import CELL_BYTES

_KEY = pl.element().struct.field("key")


def _map_type(key: SqlType, value: SqlType) -> SqlType:
    return types.map_of(types.STRING if key == types.NULL else key, value)


def _from_entries(context: KernelContext, entries: pl.Expr) -> pl.Expr:
    entries = context.keep(entries)
    context.fail(entries.list.eval(_KEY.is_null()).list.any(), "a map's key is NULL")
    return entries.list.filter(_KEY.is_not_null()).list.to_map()


def _pairs(request: TypeContext, *parts: Expression) -> Expression:
    if len(parts) % 2:
        raise SqlError("MAP takes keys and values in turn, so an even number of them")
    to = _map_type(*(request.shared_type([part.type for part in parts[side::2]]) for side in (0, 1)))
    return request.typed(to, *(request.cast(part, to.members[index % 2]) for index, part in enumerate(parts)))


@function("map(parts ANY...) MAP", "A map.", rule=_pairs, strict=False, syntax="MAP[key, value, ...]")
def _map(context: KernelContext, *parts: pl.Expr) -> pl.Expr:
    entries = [pl.struct(key=key, value=value) for key, value in zip(parts[::2], parts[1::2], strict=True)]
    if not entries:
        return pl.lit([], types.entries_of(context.type).dtype).list.to_map()
    if all(context.constant(index) is not None for index in range(0, len(parts), 2)):
        return pl.list(*entries).list.to_map()
    return _from_entries(context, pl.list(*entries))


def _lookup(request: TypeContext, entries: Expression, key: Expression) -> Expression:
    key_type, value_type = entries.type.members
    if key.type.is_numeric != key_type.is_numeric and key.type not in (types.STRING, types.NULL):
        raise SqlError(f"{entries.type} cannot be indexed by {key.type}")
    to = request.shared_type([key_type, key.type]) if key.type.is_numeric else key_type
    result = types.BOOLEAN if request.function.name == "map_contains_key" else value_type
    return request.typed(result, request.cast(entries, types.map_of(to, value_type)), request.cast(key, to))


@function("map_get(map MAP, key ANY) T", "The value for a key.", rule=_lookup, internal=True)
def _get(_: KernelContext, entries: pl.Expr, key: pl.Expr) -> pl.Expr:
    return entries.map.get(key)


@function("MAP_CONTAINS_KEY(map MAP, key ANY) BOOLEAN", "Whether it has the key.", rule=_lookup)
def _contains_key(_: KernelContext, entries: pl.Expr, key: pl.Expr) -> pl.Expr:
    return pl.when(key.is_not_null()).then(entries.map.contains_key(key))


@function(
    "MAP_KEYS(map MAP) ARRAY",
    "The keys.",
    rule=lambda request, entries: request.typed(types.array_of(entries.type.members[0]), entries),
)
def _keys(_: KernelContext, entries: pl.Expr) -> pl.Expr:
    return entries.map.keys()


@function(
    "MAP_VALUES(map MAP) ARRAY",
    "The values.",
    rule=lambda request, entries: request.typed(types.array_of(entries.type.members[1]), entries),
)
def _values(_: KernelContext, entries: pl.Expr) -> pl.Expr:
    return entries.map.values()


@function(
    "MAP_ENTRIES(map MAP) ARRAY",
    "The entries, as rows of `key` and `value`.",
    rule=lambda request, entries: request.typed(types.entries_of(entries.type), entries),
)
def _entries(_: KernelContext, entries: pl.Expr) -> pl.Expr:
    return entries.map.entries()


def _zipping(request: TypeContext, keys: Expression, values: Expression) -> Expression:
    to = _map_type(keys.type.members[0], values.type.members[0])
    return request.typed(to, request.cast(keys, types.array_of(to.members[0])), values)


@function("MAP_FROM_ARRAYS(keys ARRAY, values ARRAY) MAP", "A map from two arrays of one length.", rule=_zipping)
def _from_arrays(context: KernelContext, keys: pl.Expr, values: pl.Expr) -> pl.Expr:
    values = context.keep(values)
    is_even = keys.list.len() == values.list.len()
    context.fail(~is_even, "MAP_FROM_ARRAYS needs as many keys as values")
    entry = pl.struct(key=pl.element(), value=values.list.get(pl.int_range(pl.element().len()), null_on_oob=True))
    return _from_entries(context, pl.when(is_even).then(keys).list.eval(entry))


def _alike(request: TypeContext, *maps: Expression) -> Expression:
    alike = request.unify(*maps)
    return request.typed(alike[0].type, *alike)


@function("MAP_UNION(map MAP, more MAP...) MAP", "The entries of all.", rule=_alike)
def _union(_: KernelContext, *maps: pl.Expr) -> pl.Expr:
    return pl.concat_list(each.map.entries() for each in maps).list.to_map()


@function(
    "STR_TO_MAP(text STRING, between STRING = ',', within STRING = '=') MAP<STRING, STRING>",
    "A map from text such as `a=1,b=2`. Both separators are regular expressions.",
    per_value=("between", "within"),
    growth=CELL_BYTES,
)
def _from_text(context: KernelContext, text: pl.Expr, *_: pl.Expr) -> pl.Expr:
    separators = from_java(context.constant(1)), from_java(context.constant(2))
    if any(separator.needs_backtracking for separator in separators):
        raise SqlError("patterns that backtrack, such as look-around, are not supported in STR_TO_MAP")
    between, within = (separator.linear for separator in separators)
    key = pl.element().str.split(within, literal=False).list.first().fill_null("")
    value = pl.element().str.extract(f"(?:{within})((?s:.*))", group_count(within) + 1)
    pairs = text.str.split(between, literal=False).list.filter(pl.element() != "")
    return pairs.list.eval(pl.struct(key=key, value=value)).list.to_map()


def _row_type(request: TypeContext, *fields: Expression) -> Expression:
    return request.typed(types.row_of({f"EXPR${index}": field.type for index, field in enumerate(fields)}), *fields)


@function(
    "row(field ANY, more ANY...) ROW",
    "A row. `CAST` gives its fields names.",
    rule=_row_type,
    strict=False,
    syntax="ROW(a, b, ...), (a, b, ...)",
)
def _row(context: KernelContext, *fields: pl.Expr) -> pl.Expr:
    return pl.struct(field.alias(name) for name, field in zip(context.type.names, fields, strict=True))


def _selection(request: TypeContext, row: Expression, written: Literal) -> Expression:
    name, names = str(written.value), row.type.names
    if row.type.kind != TypeKind.ROW:
        raise SqlError(f"{row.type} has no fields, so no field {name}")
    if (known := match_name(name, names)) is None:
        raise SqlError(f"{row.type} has no field {name}{near_miss(name, names)}")
    index = names.index(known)
    if isinstance(row, Call) and row.function == "row":
        return row.arguments[index]
    return request.typed(row.type.members[index], row, literals.string(names[index]))


@function("field(row ANY, name STRING) T", "A row's field.", rule=_selection, constant=("name",), syntax="row.name")
def _field(context: KernelContext, row: pl.Expr, _: pl.Expr) -> pl.Expr:
    return fields_of(row, context.types[0])[context.types[0].names.index(context.constant(1))]
