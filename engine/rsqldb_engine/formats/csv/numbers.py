"""Numbers as spreadsheets save them, with a decimal comma or with their thousands set apart."""

import polars as pl

from rsqldb_engine.formats.csv.dialect import Dialect

ADVICE = "it is ambiguous whether the mark sets decimals or thousands apart; set 'csv.decimal-separator' to '.' or ','"

_GAPS = r" '\x{2019}\x{A0}\x{202F}"
_ASCII = {"\N{MINUS SIGN}": "-"} | {chr(ord(plain) + 0xFEE0): plain for plain in "0123456789+-.,"}
"""Full-width characters lie a fixed distance from their ASCII twins."""


def plain_number(text: pl.Expr, dialect: Dialect) -> pl.Expr:
    """The number with a decimal point and nothing else; "?" where only a guess could tell what it is."""
    text = _undressed(text)
    with_point = text.str.replace_all(f"[,{_GAPS}]", "")
    with_comma = text.str.replace_all(f"[.{_GAPS}]", "").str.replace(",", ".", literal=True)
    has_point, has_comma = (text.str.contains(_number(*marks)) for marks in ((r"\.", ","), (",", r"\.")))
    if dialect.decimal_separator == ".":
        return pl.when(has_point).then(with_point).otherwise(text)
    if dialect.decimal_separator == ",":
        return pl.when(has_comma).then(with_comma).otherwise(text)
    return (
        pl.when(is_ambiguous(text, dialect))
        .then(pl.lit("?"))
        .when(has_point)
        .then(with_point)
        .when(has_comma)
        .then(with_comma)
        .otherwise(text)
    )


def is_ambiguous(text: pl.Expr, dialect: Dialect) -> pl.Expr:
    """`1,234` always is. `1.234` is in a file with semicolons, which are the custom where the comma marks decimals."""
    marks = ",." if dialect.separator == ";" else ","
    return _undressed(text).str.contains(rf"^\s*[+-]?[1-9][0-9]{{0,2}}[{marks}][0-9]{{3}}\s*$") & (
        dialect.decimal_separator is None
    )


def _undressed(text: pl.Expr) -> pl.Expr:
    """In ASCII, with no currency sign, and with a minus in front where accountants write brackets or put it last."""
    text = text.str.replace_many(_ASCII).str.strip_chars()
    text = text.str.replace(r"^\((.+)\)$|^([^-]+)-$", "-${1}${2}")
    return text.str.replace(r"^([+-]?)\p{Sc}\s*(\S)|(\S)\s*\p{Sc}$", "${1}${2}${3}")


def _number(decimal: str, thousands: str) -> str:
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{thousands}{_GAPS}][0-9]{{2}})*(?:[{thousands}{_GAPS}][0-9]{{3}})+"
    return rf"^[+-]?(?:[0-9]*|{grouped})(?:{decimal}[0-9]+)?(?:[eE][+-]?[0-9]+)?$"
