"""Parses messages that each hold one row of CSV."""

from collections.abc import Mapping, Sequence

import polars as pl

from rsqldb_engine.core.arrays import frame_of
from rsqldb_engine.formats.cells import read_cells
from rsqldb_engine.formats.csv import numbers
from rsqldb_engine.formats.csv.dialect import FORMULA, Dialect
from rsqldb_engine.formats.parsed import Faults, Parsed, faults_at, misfit, nulls, set_aside_invalid_text
from rsqldb_engine.formats.protocols import Field
from rsqldb_engine.formats.text.from_text import read_text
from rsqldb_engine.formats.text.spans import Spans, cut, without_byte_order_marks
from rsqldb_engine.formats.text.value_format import ValueFormat, computed, overlay
from rsqldb_storage.common.values import Mask, Values

_CELL = pl.first()
_NO_VALUE = ["", "NULL", "null", "\\N"]
_SERIAL_DATE = r"^\s*[2-6][0-9]{4}([.,][0-9]+)?\s*$"
_SERIAL_ADVICE = "it looks like a spreadsheet's count of days; save the column as dates, or set 'timestamp.unit'"
_ROUNDED = r"^\s*-?[0-9][.,][0-9]{1,5}E\+1[1-8]\s*$"
_ROUNDED_ADVICE = "a spreadsheet has rounded it; save the column as text or as whole numbers"


class CsvParser:
    def __init__(self, fields: Sequence[Field], dialect: Dialect, options: Mapping[str, str], zone: str) -> None:
        self._fields = fields
        self._dialect = dialect
        self._value_format = ValueFormat.of(options, zone)
        self._has_unit = "timestamp.unit" in options

    def parse(self, values: Values) -> Parsed:
        spans, errors = set_aside_invalid_text(values.data, without_byte_order_marks(values.data, Spans.of(values)))
        text = pl.Series(cut(values.data, spans)).str.strip_chars_end("\r\n")
        cells, blank = self._cells(text), self._is_blank(text)
        unsound = self._shape_errors(cells, blank)
        columns = []
        for field in self._fields:
            column, found = self._column(cells, field)
            columns.append(column.alias(field.column))
            unsound += found
        if unsound and blank.any():
            unsound = [kept for frame in unsound if (kept := frame.filter(~blank[frame[:, 0].to_numpy()])).height]
        return Parsed(frame_of(columns, len(values)), blank, errors + unsound)

    def _cells(self, text: pl.Series) -> pl.Series:
        """Each row's cells, still with their quotes. Null where the quotes are not valid."""
        dialect = self._dialect
        cells = text.str.split(dialect.separator)
        if not dialect.quote or not (quoted := text.str.contains(dialect.quote, literal=True)).any():
            return cells
        separator, cell, _ = dialect.patterns()
        row = _CELL + dialect.separator
        found = row.str.extract_all(cell + separator).list.eval(pl.element().str.strip_suffix(dialect.separator))
        sound = row.str.contains(f"^(?:{cell}{separator})*$")
        return overlay(cells, quoted, computed(text.filter(quoted), pl.when(sound).then(found)))

    def _is_blank(self, text: pl.Series) -> Mask:
        """Empty rows, comments, and the header wherever it stands."""
        dialect = self._dialect
        separator = dialect.patterns()[0]
        quote = f"\\x{ord(dialect.quote):02x}" if dialect.quote else "(?:)"
        # In a topic, a row of bare separators is a row of NULLs. In a file, it is a spreadsheet's empty row.
        patterns = [rf"[\s{separator}]*" if dialect.in_file else " *"]
        if len(dialect.header) > 1:
            names = (f" *{quote}?{pl.escape_regex(name.strip())}{quote}? *" for name in dialect.header)
            patterns.append(f"(?i:{separator.join(names)}){separator}*")
            patterns += [f"(?:{quote}{quote}{separator})+{quote}{quote}"] * dialect.in_file
        if dialect.has_comments:
            patterns.append("#(?s:.*)")
        return text.str.contains(f"^(?:{'|'.join(patterns)})$").to_numpy()

    def _shape_errors(self, cells: pl.Series, blank: Mask) -> Faults:
        width, separator = len(self._dialect.names), self._dialect.separator
        counts = cells.list.len()
        if not counts.has_nulls() and counts.min() == counts.max() == width:
            return []
        surplus = _CELL.list.slice(width).list.join("").str.contains(r'[^\s"]')
        misshapen = computed(cells, (_CELL.list.len() < width) | surplus).fill_null(False).to_numpy() & ~blank
        advice = f"; if '{separator}' does not part the cells, set 'csv.field-delimiter'"
        reason = pl.format(f"the row has {{}} cells where {width} are expected", _CELL) + pl.when(_CELL == 1).then(
            pl.lit(advice)
        ).otherwise(pl.lit(""))
        return [
            *faults_at(cells.is_null().to_numpy(), "not valid CSV: a quote is not closed, or text follows it"),
            *faults_at(misshapen, computed(counts.filter(misshapen), reason)),
        ]

    def _column(self, cells: pl.Series, field: Field) -> tuple[pl.Series, Faults]:
        if field.name not in self._dialect.names:
            return nulls(field.dtype, len(cells)), []
        text = self._unquoted(cells.list.get(self._dialect.names.index(field.name), null_on_oob=True))
        if field.dtype == pl.String:
            return (text.str.replace(f"^'({FORMULA})", "$1") if self._dialect.guards_formulas else text), []
        if field.dtype.is_numeric():
            return self._numbers(text, field)
        if field.dtype != pl.Binary:
            text = _without_nulls(text)
        column, errors = read_cells(text, field.dtype, self._value_format, field.name)
        if isinstance(field.dtype, pl.Date | pl.Datetime) and not self._has_unit:
            errors = self._refuse(text, _CELL.str.contains(_SERIAL_DATE), field, _SERIAL_ADVICE) + errors
        return column, errors

    def _unquoted(self, cells: pl.Series) -> pl.Series:
        """An empty cell is NULL, and a pair of quotes is the empty string."""
        dialect, trimmed = self._dialect, _CELL.str.strip_chars(" ")
        bare = trimmed if dialect.padded else _CELL
        text: pl.Expr = pl.when((bare != "") & bare.ne_missing(pl.lit(dialect.null, pl.String))).then(bare)
        if (quote := dialect.quote) and cells.str.contains(quote, literal=True).any():
            inside = (
                trimmed.str.strip_prefix(quote).str.strip_suffix(quote).str.replace_all(quote * 2, quote, literal=True)
            )
            if dialect.quotes_all:
                inside = pl.when(~inside.is_in(["", dialect.null or ""])).then(inside)
            text = pl.when(trimmed.str.starts_with(quote)).then(inside).otherwise(text)
        return computed(cells, text)

    def _numbers(self, text: pl.Series, field: Field) -> tuple[pl.Series, Faults]:
        dialect = self._dialect
        may_group_by_points = dialect.decimal_separator == "," or dialect.separator == ";"
        unusual = ~text.str.contains("^-?[0-9]+$" if may_group_by_points else r"^-?[0-9]+\.?[0-9]*$").fill_null(True)
        if not unusual.any():
            return read_cells(text, field.dtype, self._value_format, field.name)
        text = _without_nulls(text)
        plain = overlay(text, unusual, computed(text.filter(unusual), numbers.plain_number(_CELL, dialect)))
        column = read_text(plain, field.dtype, self._value_format)
        errors = self._refuse(text, numbers.is_ambiguous(_CELL, dialect), field, numbers.ADVICE)
        if field.dtype.is_integer():
            errors += self._refuse(text, _CELL.str.contains(_ROUNDED), field, _ROUNDED_ADVICE)
        unread = column.is_null() & text.is_not_null()
        return column, errors + faults_at(unread.to_numpy(), self._misfit(text.filter(unread), field))

    def _refuse(self, text: pl.Series, where: pl.Expr, field: Field, advice: str) -> Faults:
        refused = computed(text, where.fill_null(False))
        if not refused.any():
            return []
        return faults_at(refused.to_numpy(), self._misfit(text.filter(refused), field) + f": {advice}")

    def _misfit(self, text: pl.Series, field: Field) -> pl.Series:
        return misfit(field.name, "'" + text + "'", field.dtype, self._value_format)


def _without_nulls(text: pl.Series) -> pl.Series:
    """Outside a text column, the usual ways to write NULL can mean nothing else."""
    return computed(text, pl.when(~_CELL.str.strip_chars().is_in(_NO_VALUE)).then(_CELL))
