"""Encodes rows as CSV."""

import io

import polars as pl

from rsqldb_engine.formats.csv.dialect import FORMULA, Dialect
from rsqldb_engine.formats.json.writer import plain_text
from rsqldb_engine.formats.protocols import EncodeOptions
from rsqldb_engine.formats.text.spans import values_of
from rsqldb_storage.common.values import Values

_SIGNED_NUMBER = r"^[+-][0-9]*\.?[0-9]+$"


class CsvWriter:
    def __init__(self, writing: EncodeOptions, *, in_file: bool = False) -> None:
        self._names = list(writing.columns)
        self._dialect = Dialect.of(writing.options, self._names, in_file=in_file or writing.for_people)
        self._cells = [
            self._cell(pl.nth(number), dtype, writing.shown_zone).alias(str(number))
            for number, dtype in enumerate(writing.columns.values())
        ]

    def write(self, frame: pl.DataFrame) -> Values:
        return self._join(pl.DataFrame([frame[name] for name in self._names]).select(self._cells))

    def header(self) -> bytes:
        names = (self._cell(pl.lit(name), pl.String(), None).alias(str(n)) for n, name in enumerate(self._names))
        return self._join(pl.select(names)).data.tobytes()

    def _join(self, cells: pl.DataFrame) -> Values:
        separator, null = self._dialect.separator, self._dialect.null or ""
        buffer = io.BytesIO()
        cells.write_csv(buffer, include_header=False, separator=separator, null_value=null, quote_style="never")
        if len(values := Values.from_lines(buffer.getbuffer())) == cells.height:
            return values
        # Some cell has a line break, so lines are not rows.
        return values_of(
            cells.select(pl.concat_str(pl.all().cast(pl.String).fill_null(null), separator=separator))[:, 0]
        )

    def _cell(self, value: pl.Expr, dtype: pl.DataType, zone: str | None) -> pl.Expr:
        dialect = self._dialect
        if dtype.is_integer() and dialect.separator in ",;\t|" and dialect.null is None:
            return value
        text = plain_text(value, dtype, zone)
        if dtype.is_numeric() and dialect.decimal_separator == ",":
            text = text.str.replace(".", ",", literal=True)
        if dtype == pl.String and dialect.guards_formulas:
            is_formula = text.str.contains(f"^{FORMULA}") & ~text.str.contains(_SIGNED_NUMBER)
            text = pl.when(is_formula).then("'" + text).otherwise(text)
        if not (quote := dialect.quote):
            return text
        needs_quotes = text.str.contains(rf"[{dialect.patterns()[0]}\x{ord(quote):02x}\r\n]|^\s*$|^[#\x{{FEFF}}]")
        if dialect.null is not None:
            needs_quotes |= text == dialect.null
        quoted = quote + text.str.replace_all(quote, quote * 2, literal=True) + quote
        return pl.when(needs_quotes).then(quoted).otherwise(text)


def header_line(writing: EncodeOptions) -> bytes:
    """The columns' names, with the newline."""
    return CsvWriter(writing).header()
