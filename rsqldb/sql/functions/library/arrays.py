"""Arrays

Positions count from 1.
"""

import polars as pl

from rsqldb.common import types
from rsqldb.common.errors import SqlError
from rsqldb.common.types import TypeKind
from rsqldb.sql.functions.calls import TypeContext
from rsqldb.sql.functions.kernel_context import KernelContext
from rsqldb.sql.functions.registry import function, shorthand
from rsqldb.sql.ir.expressions import Expression, Literal

_FAR = 2**31


def _size(array: pl.Expr) -> pl.Expr:
    return array.list.len().cast(pl.Int64)


@function("array(elements T...) ARRAY<T>", "An array.", strict=False, syntax="ARRAY[a, b, ...]")
def _array(context: KernelContext, *elements: pl.Expr) -> pl.Expr:
    return pl.list(*elements) if elements else pl.lit([], context.type.dtype)


def _subscript(request: TypeContext, collection: Expression, key: Expression) -> Expression:
    if collection.type.kind == TypeKind.MAP:
        return request.call("map_get", collection, key)
    if collection.type.kind != TypeKind.ARRAY or not (key.type.is_integer or key.type == types.NULL):
        raise SqlError(f"{collection.type} cannot be indexed by {key.type}")
    if isinstance(key, Literal) and isinstance(key.value, int) and key.value < 1:
        raise SqlError("the elements of an array are counted from 1")
    return request.typed(collection.type.members[0], collection, request.cast(key, types.BIGINT))


@function(
    "item(collection ANY, key ANY) T",
    "An array's element or a map's value, or NULL where there is none.",
    rule=_subscript,
    syntax="array[position], map[key]",
)
def _item(_: KernelContext, array: pl.Expr, position: pl.Expr) -> pl.Expr:
    return pl.when(position > 0).then(array.list.get(position.clip(1, _FAR) - 1, null_on_oob=True))


def _counting(request: TypeContext, collection: Expression) -> Expression:
    if collection.type.kind not in (TypeKind.ARRAY, TypeKind.MAP, TypeKind.NULL):
        raise request.mismatch(collection.type)
    return Literal(None, types.INT) if collection.type == types.NULL else request.typed(types.INT, collection)


@function("CARDINALITY(collection ANY) INT", "The number of elements or entries.", rule=_counting)
def _cardinality(context: KernelContext, collection: pl.Expr) -> pl.Expr:
    return (collection.map.len() if context.types[0].kind == TypeKind.MAP else collection.list.len()).cast(pl.Int32)


@function("ELEMENT(array ARRAY<T>) T", "The only element, or NULL. An array of several fails its row.")
def _element(context: KernelContext, array: pl.Expr) -> pl.Expr:
    context.fail(_size(array) > 1, "ELEMENT needs an array of one element, not of ", _size(array))
    return array.list.first()


@function("ARRAY_CONTAINS(array ARRAY<T>, value T) BOOLEAN", "Whether it holds the value, even NULL.", strict=False)
def _contains(context: KernelContext, array: pl.Expr, value: pl.Expr) -> pl.Expr:
    return array.list.eval(pl.element().eq_missing(context.keep(value))).list.any()


@function("ARRAY_POSITION(array ARRAY<T>, value T) INT", "Where the value first stands, or 0.")
def _position(context: KernelContext, array: pl.Expr, value: pl.Expr) -> pl.Expr:
    equal = context.keep(array.list.eval(pl.element().eq_missing(context.keep(value))))
    position = (equal.list.eval(pl.element().arg_true()).list.first() + 1).fill_null(0)
    return pl.when(array.is_not_null(), value.is_not_null()).then(position).cast(pl.Int32)


@function("ARRAY_CONCAT(array ARRAY<T>, more ARRAY<T>...) ARRAY<T>", "Joined together; NULL if any is NULL.")
def _concat(context: KernelContext, *arrays: pl.Expr) -> pl.Expr:
    return pl.concat_list(map(context.keep, arrays))


@shorthand("ARRAY_APPEND(array ARRAY<T>, value T) ARRAY<T>", "With the value at the end.")
def _append(request: TypeContext, array: Expression, value: Expression) -> Expression:
    return request.call("array_concat", array, request.call("array", value))


@shorthand("ARRAY_PREPEND(array ARRAY<T>, value T) ARRAY<T>", "With the value at the start.")
def _prepend(request: TypeContext, array: Expression, value: Expression) -> Expression:
    return request.call("array_concat", request.call("array", value), array)


@function("ARRAY_REMOVE(array ARRAY<T>, value T) ARRAY<T>", "Without the elements that equal the value.", strict=False)
def _remove(context: KernelContext, array: pl.Expr, value: pl.Expr) -> pl.Expr:
    return array.list.eval(pl.element().filter(pl.element().ne_missing(context.keep(value))))


@function("ARRAY_DISTINCT(array ARRAY<T>) ARRAY<T>", "Without repeats, in the same order.")
def _distinct(_: KernelContext, array: pl.Expr) -> pl.Expr:
    return array.list.unique(maintain_order=True)


@shorthand("ARRAY_UNION(a ARRAY<T>, b ARRAY<T>) ARRAY<T>", "The distinct elements of both.")
def _union(request: TypeContext, a: Expression, b: Expression) -> Expression:
    return request.call("array_distinct", request.call("array_concat", a, b))


def _only_in_first(context: KernelContext, a: pl.Expr, b: pl.Expr) -> pl.Expr:
    """After b's distinct elements, those of both go on with what is new in a."""
    b = context.keep(b.list.unique(maintain_order=True))
    return pl.concat_list(b, a).list.unique(maintain_order=True).list.slice(_size(b).fill_null(0))


@function("ARRAY_EXCEPT(a ARRAY<T>, b ARRAY<T>) ARRAY<T>", "The distinct elements of a that are not in b.")
def _except(context: KernelContext, a: pl.Expr, b: pl.Expr) -> pl.Expr:
    return _only_in_first(context, a, b)


@function("ARRAY_INTERSECT(a ARRAY<T>, b ARRAY<T>) ARRAY<T>", "The distinct elements of a that are in b too.")
def _intersect(context: KernelContext, a: pl.Expr, b: pl.Expr) -> pl.Expr:
    return _only_in_first(context, a, _only_in_first(context, a, b))


@function("ARRAY_REVERSE(array ARRAY<T>) ARRAY<T>", "Back to front.")
def _reverse(_: KernelContext, array: pl.Expr) -> pl.Expr:
    return array.list.reverse()


@function(
    "ARRAY_SLICE(array ARRAY<T>, start INTEGER, end INTEGER?) ARRAY<T>",
    "The elements from start to end, both included. A negative position counts from the end.",
)
def _slice(context: KernelContext, array: pl.Expr, start: pl.Expr, end: pl.Expr | None = None) -> pl.Expr:
    def absolute(position: pl.Expr) -> pl.Expr:
        near = position.clip(-_FAR, _FAR)
        return pl.when(near < 0).then(_size(array) + near + 1).otherwise(near + (near == 0))

    first = context.keep(absolute(start).clip(1))
    length = context.keep(((_size(array) if end is None else absolute(end)) - first + 1).clip(0))
    return pl.when(length.is_not_null()).then(array.list.slice(first.fill_null(1) - 1, length.fill_null(0)))


def _require_order(request: TypeContext, array: Expression) -> None:
    if array.type.members[0].members:
        raise request.mismatch(array.type)


def _sorting(request: TypeContext, array: Expression, *options: Expression) -> Expression:
    _require_order(request, array)
    return request.typed(array.type, array, *options)


@function(
    "ARRAY_SORT(array ARRAY, ascending BOOLEAN = TRUE, nulls_first BOOLEAN?) array",
    "Sorted. By default NULLs count as the least.",
    rule=_sorting,
    per_value=("ascending", "nulls_first"),
)
def _sort(context: KernelContext, array: pl.Expr, *_: pl.Expr) -> pl.Expr:
    ascending, nulls_first = context.constant(1), context.constant(2)
    return array.list.sort(descending=not ascending, nulls_last=not (ascending if nulls_first is None else nulls_first))


def _extreme(request: TypeContext, array: Expression) -> Expression:
    _require_order(request, array)
    return request.typed(array.type.members[0], array)


@function("ARRAY_MAX(array ARRAY<T>) T", "The greatest element that is not NULL.", rule=_extreme)
def _max(_: KernelContext, array: pl.Expr) -> pl.Expr:
    return array.list.sort().list.last()


@function("ARRAY_MIN(array ARRAY<T>) T", "The least element that is not NULL.", rule=_extreme)
def _min(_: KernelContext, array: pl.Expr) -> pl.Expr:
    return array.list.sort(nulls_last=True).list.first()


def _joining(request: TypeContext, array: Expression, *texts: Expression) -> Expression:
    return request.typed(types.STRING, request.cast(array, types.array_of(types.STRING)), *texts)


def _joined_size(context: KernelContext, array: pl.Expr, *texts: pl.Expr) -> float | pl.Expr:
    if all(len(context.constant(index + 1) or "") in range(1, 17) for index in range(len(texts))):
        return 1  # An element counts for as much.
    between = pl.sum_horizontal(text.str.len_bytes().cast(pl.Float64) for text in texts)
    return array.list.len() * between + array.list.eval(pl.element().str.len_bytes()).list.sum()


@function(
    "ARRAY_JOIN(array ARRAY, separator STRING, for_null STRING?) STRING",
    "The elements as one string. NULLs are left out, unless a text is given for them.",
    rule=_joining,
    growth=_joined_size,
)
def _join(context: KernelContext, array: pl.Expr, separator: pl.Expr, for_null: pl.Expr | None = None) -> pl.Expr:
    if for_null is None:
        return array.list.join(separator)
    filled = array.list.eval(pl.element().fill_null(context.keep(for_null)))
    return pl.when(for_null.is_not_null()).then(filled.list.join(separator))
