"""Formats values as the text that Flink's casts and JSON functions give."""

import polars as pl

from rsqldb.common import types
from rsqldb.common.types import SqlType, TypeKind
from rsqldb.sql.functions.kernel_context import KernelContext, any_error, fields_of, quoted
from rsqldb_engine.formats.text.to_text import to_text

_TAIL = "[89ab]."
_UTF8_IN_HEX = (
    rf"^(?:[0-7].|(?:c[2-9a-f]|d.){_TAIL}|(?:e0[ab].|ed[89].|e[1-9a-cef]{_TAIL}){_TAIL}"
    rf"|(?:f0[9ab].|f48.|f[1-3]{_TAIL}){_TAIL}{_TAIL})*$"
)


def utf8_text(data: pl.Expr) -> pl.Expr:
    """NULL where the bytes are not UTF-8, on which Polars's own cast would raise."""
    is_text = data.bin.encode("hex").str.contains(_UTF8_IN_HEX)
    return pl.when(is_text).then(pl.when(is_text).then(data).otherwise(pl.lit(b"")).cast(pl.String))


def as_string(
    context: KernelContext, value: pl.Expr, type_: SqlType, zone: str, second_digits: int | None = None
) -> pl.Expr:
    match type_.kind:
        case TypeKind.BOOLEAN:
            return value.cast(pl.String).str.to_uppercase()
        case TypeKind.FLOAT | TypeKind.DOUBLE:
            return _float_text(context, value)
        case TypeKind.BYTES:
            text = context.keep(utf8_text(value))
            context.fail(
                text.is_null() & value.is_not_null(), "the bytes X", quoted(value.bin.encode("hex")), " are not UTF-8"
            )
            return text
        case TypeKind.MONTHS:
            sign = pl.when(value < 0).then(pl.lit("-")).otherwise(pl.lit("+"))
            months = value.cast(pl.Int64).abs()
            return pl.concat_str(sign, months // 12, pl.lit("-"), (months % 12).cast(pl.String).str.zfill(2))
        case TypeKind.ROW:
            fields = (
                _member(context, field, t, zone, second_digits)
                for field, t in zip(fields_of(value, type_), type_.members, strict=True)
            )
            return pl.when(value.is_not_null()).then("(" + pl.concat_str(fields, separator=", ") + ")")
        case TypeKind.ARRAY | TypeKind.MAP:
            return _collection_text(context, value, type_, zone, second_digits)
        case TypeKind.TIMESTAMP | TypeKind.TIMESTAMP_LTZ if second_digits is not None:
            shortest = to_text(value, type_.dtype, zone).str.strip_chars_end("0")
            return shortest.str.pad_end(len("1970-01-01 00:00:00.") + second_digits, "0").str.strip_suffix(".")
    return to_text(value, type_.dtype, zone)


def _member(context: KernelContext, value: pl.Expr, type_: SqlType, zone: str, second_digits: int | None) -> pl.Expr:
    return as_string(context, value, type_, zone, second_digits).fill_null("NULL")


def _collection_text(
    context: KernelContext, value: pl.Expr, type_: SqlType, zone: str, second_digits: int | None
) -> pl.Expr:
    inner, (opener, closer) = context.for_elements(), "{}" if type_.kind == TypeKind.MAP else ("[", "]")
    if type_.kind == TypeKind.MAP:
        value = value.map.entries()
        parts = (pl.element().struct.field("key"), pl.element().struct.field("value"))
    members = zip(parts if type_.kind == TypeKind.MAP else [pl.element()], type_.members, strict=True)
    element = pl.concat_str(
        (_member(inner, part, member, zone, second_digits) for part, member in members), separator="="
    )
    if inner.errors:
        context.fail(value.list.eval(any_error(inner.errors)).list.any(), "some of the bytes are not UTF-8")
    return opener + value.list.eval(element).list.join(", ") + closer


def _float_text(context: KernelContext, value: pl.Expr) -> pl.Expr:
    """As Java writes it: plain from 0.001 up to ten million, and otherwise like 1.5E10."""
    plain = context.keep(value.cast(pl.String).str.replace("inf", "Infinity", literal=True))
    is_far = value.is_finite() & (value != 0) & ~value.abs().is_between(1e-3, 1e7, closed="left")
    pattern = r"^(?<sign>-?)0*(?<whole>[0-9]*)\.?(?<fraction>[0-9]*)(?:e\+?(?<power>-?[0-9]+))?$"
    part = context.keep(pl.when(is_far).then(plain).str.extract_groups(pattern)).struct.field
    digits = context.keep((part("whole") + part("fraction")).str.strip_chars_start("0"))
    power = digits.str.len_bytes().cast(pl.Int32) - part("fraction").str.len_bytes().cast(pl.Int32) - 1
    power += part("power").cast(pl.Int32).fill_null(0)
    rest = digits.str.slice(1).str.strip_chars_end("0").str.pad_end(1, "0")
    return pl.concat_str(part("sign"), digits.str.head(1), pl.lit("."), rest, pl.lit("E"), power).fill_null(plain)


def json_text(context: KernelContext, value: pl.Expr, type_: SqlType) -> pl.Expr:
    """NULL for NULL. An object's keys are sorted."""
    match type_.kind:
        case TypeKind.ARRAY:
            return (
                "["
                + value.list.eval(_json_member(context.for_elements(), pl.element(), type_.members[0])).list.join(",")
                + "]"
            )
        case TypeKind.MAP:
            key, item = (pl.element().struct.field(name) for name in ("key", "value"))
            name = json_string(as_string(context.for_elements(), key, type_.members[0], "UTC"))
            members = value.map.entries().list.eval(
                name + ":" + _json_member(context.for_elements(), item, type_.members[1])
            )
            return "{" + members.list.sort().list.join(",") + "}"
        case TypeKind.ROW:
            fields = sorted(
                zip(type_.names, fields_of(value, type_), type_.members, strict=True), key=lambda field: field[0]
            )
            parts = (json_string(pl.lit(n)) + ":" + _json_member(context, field, t) for n, field, t in fields)
            return pl.when(value.is_not_null()).then("{" + pl.concat_str(parts, separator=",") + "}")
        case TypeKind.FLOAT | TypeKind.DOUBLE:
            text = context.keep(_float_text(context, value))
            return pl.when(value.is_finite()).then(text).otherwise('"' + text + '"')
    if type_.is_numeric or type_ in (types.BOOLEAN, types.NULL, types.MONTHS):
        return value.cast(pl.String)
    text = to_text(value, type_.dtype, None)
    return json_string(text.str.replace(" ", "T", literal=True) if type_.is_timestamp else text)


def _json_member(context: KernelContext, value: pl.Expr, type_: SqlType) -> pl.Expr:
    return json_text(context, value, type_).fill_null("null")


def json_string(text: pl.Expr) -> pl.Expr:
    encoded = pl.struct(text.alias("s")).struct.json_encode().str.strip_prefix('{"s":').str.strip_suffix("}")
    return pl.when(text.is_not_null()).then(encoded)
