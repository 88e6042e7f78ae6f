"""Hashes, encodings and URLs

Where a function takes BYTES, text stands for its UTF-8.
"""

from functools import partial
from importlib import import_module

import polars as pl

from rsqldb.common import types
from rsqldb.common.errors import SqlError
from rsqldb.sql.functions.algorithms.java_regex import literally
from rsqldb.sql.functions.algorithms.to_string import utf8_text
from rsqldb.sql.functions.algorithms.urls import url_encode
from rsqldb.sql.functions.calls import TypeContext
from rsqldb.sql.functions.kernel_context import KernelContext, quoted
from rsqldb.sql.functions.registry import function, register, shorthand
from rsqldb.sql.ir.expressions import Expression, Literal

_SHA2_BITS = (224, 256, 384, 512)
_URL = (
    r"^(?<PROTOCOL>[A-Za-z][A-Za-z0-9+.-]*):(?://(?<AUTHORITY>(?:(?<USERINFO>[^/?#@]*)@)?"
    r"(?<HOST>\[[^\]]*\]|[^/?#:]*)(?::[0-9]*)?))?(?<FILE>(?<PATH>[^?#]*)(?:\?(?<QUERY>[^#]*))?)(?:#(?<REF>.*))?$"
)
_URL_GROUPS = ("PROTOCOL", "AUTHORITY", "USERINFO", "HOST", "FILE", "PATH", "QUERY", "REF")


def _by_plugin(value: pl.Expr, namespace: str, method: str) -> pl.Expr:
    import_module("polars_hash")  # Adds the namespaces. Few queries need it, so it loads late.
    result: pl.Expr = getattr(getattr(value, namespace), method)()
    return result


def _digest(family: str, algorithm: str, _: KernelContext, data: pl.Expr) -> pl.Expr:
    return _by_plugin(data, family, algorithm)


for _name, _family, _algorithm in (
    ("MD5", "nchash", "md5"),
    ("SHA1", "nchash", "sha1"),
    *((f"SHA{bits}", "chash", f"sha2_{bits}") for bits in _SHA2_BITS),
):
    _doc = f"The {_name.replace('SHA', 'SHA-')} hash, in hexadecimal."
    register(f"{_name}(data BYTES) STRING", _doc, __name__, kernel=partial(_digest, _family, _algorithm))


@function("SHA2(data BYTES, bits INTEGER) STRING", "The SHA-2 hash of 224, 256, 384 or 512 bits.", per_value=("bits",))
def _sha2(context: KernelContext, data: pl.Expr, _: pl.Expr) -> pl.Expr:
    if context.constant(1) not in _SHA2_BITS:
        raise SqlError(f"SHA2 gives 224, 256, 384 or 512 bits, not {context.constant(1)}")
    return _digest("chash", f"sha2_{context.constant(1)}", context, data)


@function("TO_BASE64(data BYTES) STRING", "In Base64.", growth=1.4)
def _to_base64(_: KernelContext, data: pl.Expr) -> pl.Expr:
    return data.bin.encode("base64")


@function("FROM_BASE64(text STRING) STRING", "The text that the Base64 stands for. Anything else fails its row.")
def _from_base64(context: KernelContext, text: pl.Expr) -> pl.Expr:
    padded = text.str.pad_end((text.str.len_chars() + 3) // 4 * 4, "=")
    decoded = context.keep(utf8_text(context.keep(padded.str.decode("base64", strict=False))))
    context.fail(decoded.is_null() & text.is_not_null(), quoted(text), " is not text in Base64")
    return decoded


def _hex_digits(number: pl.Expr) -> pl.Expr:
    return _by_plugin(number, "bytes", "to_be").bin.encode("hex")


def _without_leading_zeros(digits: pl.Expr) -> pl.Expr:
    return digits.str.strip_chars_start("0").str.zfill(1)


def _number_or_bytes(request: TypeContext, value: Expression) -> Expression:
    if not value.type.is_integer and value.type not in (types.STRING, types.BYTES, types.NULL):
        raise request.mismatch(value.type)
    return request.typed(types.STRING, request.cast(value, types.BIGINT if value.type.is_integer else types.BYTES))


@function(
    "HEX(value ANY) STRING", "An integer, or the bytes of a text, in hexadecimal.", rule=_number_or_bytes, growth=2
)
def _hex(context: KernelContext, value: pl.Expr) -> pl.Expr:
    digits = _without_leading_zeros(_hex_digits(value)) if context.types[0].is_integer else value.bin.encode("hex")
    return digits.str.to_uppercase()


@function("UNHEX(text STRING) BYTES", "The bytes that hexadecimal digits stand for, or NULL.")
def _unhex(_: KernelContext, text: pl.Expr) -> pl.Expr:
    return text.str.pad_start((text.str.len_chars() + 1) // 2 * 2, "0").str.decode("hex", strict=False)


@function("BIN(number INTEGER) STRING", "In binary.")
def _bin(_: KernelContext, number: pl.Expr) -> pl.Expr:
    return _without_leading_zeros(_hex_digits(number).str.replace_many({f"{n:x}": f"{n:04b}" for n in range(16)}))


def _require_utf8(charset: Expression) -> None:
    if not isinstance(charset, Literal) or str(charset.value).upper() not in ("UTF-8", "UTF8"):
        raise SqlError("the character set must be the constant 'UTF-8'")


@shorthand("ENCODE(text STRING, charset STRING) BYTES", "The text's bytes. The charset must be `'UTF-8'`.")
def _encode(request: TypeContext, text: Expression, charset: Expression) -> Expression:
    _require_utf8(charset)
    return request.cast(text, types.BYTES)


@shorthand("DECODE(data BYTES, charset STRING) STRING", "The bytes as text. The charset must be `'UTF-8'`.")
def _decode(request: TypeContext, data: Expression, charset: Expression) -> Expression:
    _require_utf8(charset)
    return request.cast(data, types.STRING)


@function("UUID() STRING", "A random UUID, of version 4.", volatile=True)
def _uuid(context: KernelContext) -> pl.Expr:
    def marked(mask: int, mark: int) -> pl.Expr:
        return _hex_digits(context.random_bits() & pl.lit(2**64 - 1 - mask, pl.UInt64) | pl.lit(mark, pl.UInt64))

    digits = marked(0xF << 12, 4 << 12) + marked(3 << 62, 2 << 62)
    return digits.str.replace("(.{8})(.{4})(.{4})(.{4})", "$1-$2-$3-$4-")


@function("URL_ENCODE(text STRING) STRING", "As a web form sends it.", growth=3)
def _url_encode(_: KernelContext, text: pl.Expr) -> pl.Expr:
    return text.map_batches(url_encode, pl.String, is_elementwise=True)


@function("URL_DECODE(text STRING) STRING", "The reverse, or NULL where the text is not such an encoding.")
def _url_decode(context: KernelContext, text: pl.Expr) -> pl.Expr:
    is_escape = pl.element().str.starts_with("%")
    digits = pl.when(is_escape).then(pl.element().str.slice(1)).otherwise(pl.element().str.encode("hex"))
    pieces = text.str.replace_all("+", " ", literal=True).str.extract_all(r"%[0-9A-Fa-f]{2}|[^%]+")
    data = context.keep(pieces.list.eval(digits).list.join("").str.decode("hex", strict=False))
    return pl.when(text.str.contains(r"^(?:[^%]|%[0-9A-Fa-f]{2})*$")).then(utf8_text(data))


@function(
    "PARSE_URL(url STRING, part STRING, key STRING?) STRING",
    f"The URL's {', '.join(_URL_GROUPS[:-1])} or REF; with QUERY and a key, that parameter.",
    per_value=("part", "key"),
)
def _parse_url(context: KernelContext, url: pl.Expr, *_: pl.Expr) -> pl.Expr:
    part, key = context.constant(1).upper(), context.constant(2)
    if part not in _URL_GROUPS or (key is not None and part != "QUERY"):
        raise SqlError(f"the part of a URL is one of {', '.join(_URL_GROUPS)}, and only QUERY takes a key")
    found = url.str.extract(_URL, _URL_GROUPS.index(part) + 1)
    return found if key is None else found.str.extract(f"(?:^|&){literally(key)}=([^&]*)")
