"""How a table's CSV is written: what its options say, and what a file's first lines show."""

import csv
import io
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Final

from rsqldb_engine.formats.options import choice, flag
from rsqldb_engine.formats.protocols import FormatError

OPTIONS = frozenset(
    f"csv.{name}"
    for name in (
        "field-delimiter",
        "quote-character",
        "disable-quote-character",
        "header",
        "null-literal",
        "decimal-separator",
        "escape-formulas",
        "allow-comments",
        "ignore-parse-errors",
    )
)
FORMULA = r"'*[=+\-@\t\r]"
"""How a cell starts that a spreadsheet would compute, or that would be taken for one with its guard."""

_SEPARATORS = ",;\t|"
_HEADER_WITHIN_ROWS = 50


@dataclass(frozen=True)
class Dialect:
    names: tuple[str, ...]
    """The declared column that each cell of a row holds, or "" for none."""
    separator: str = ","
    quote: str = '"'
    """Empty where nothing is quoted."""
    null: str | None = None
    decimal_separator: str | None = None
    guards_formulas: bool = False
    has_comments: bool = False
    in_file: bool = False
    padded: bool = False
    """Spaces stand around the separators, and are no part of the cells."""
    quotes_all: bool = False
    """Even NULL is quoted, since the header is with no need."""
    header: tuple[str, ...] = ()

    @staticmethod
    def of(options: Mapping[str, str], declared: Sequence[str], *, in_file: bool = False) -> "Dialect":
        guards_formulas = flag(options, "csv.escape-formulas")
        flag(options, "csv.header")
        dialect = Dialect(
            tuple(declared),
            _character(options, "csv.field-delimiter", ","),
            "" if flag(options, "csv.disable-quote-character") else _character(options, "csv.quote-character", '"'),
            options.get("csv.null-literal"),
            choice(options, "csv.decimal-separator", (".", ",")),
            in_file if guards_formulas is None else guards_formulas,
            bool(flag(options, "csv.allow-comments")),
            in_file,
            header=tuple(declared),
        )
        if dialect.separator == dialect.quote:
            raise FormatError("'csv.field-delimiter' and 'csv.quote-character' must differ.")
        return dialect

    def patterns(self) -> tuple[str, str, str]:
        """Regular expressions for the separator, for a whole cell, and for what may stand between a cell's quotes."""
        separator = f"\\x{ord(self.separator):02x}"
        if not self.quote:
            return separator, f"[^{separator}]*", ""
        quote, spaces = f"\\x{ord(self.quote):02x}", "" if self.separator == " " else " *"
        inside = f"(?:[^{quote}]|{quote}{quote})*"
        bare = f"{spaces}(?:[^ {quote}{separator}][^{separator}]*)?"
        return separator, f"(?:{spaces}{quote}{inside}{quote}{spaces}|{bare})", inside


def find_header(head: str, options: Mapping[str, str], declared: Sequence[str]) -> tuple[Dialect, int]:
    """A file's dialect, and how many of its lines stand above the data. `head` is the start of the file."""
    dialect = Dialect.of(options, declared, in_file=True)
    separators = (
        dialect.separator if "csv.field-delimiter" in options else _SEPARATORS.replace(dialect.quote or "?", "")
    )
    tables = {separator: _rows(head, replace(dialect, separator=separator)) for separator in separators}
    has_header = flag(options, "csv.header")
    headers = [
        (sum(map(bool, names)), separator, names, cells, line)
        for separator, rows in tables.items()
        for number, (cells, line) in enumerate(rows if has_header is not False else ())
        if _is_header(names := _match_names(cells, declared), cells, declared, sure=bool(has_header) or not number)
    ]
    if headers:
        _, separator, names, cells, line = max(headers, key=lambda header: header[0])
        return _under_header(replace(dialect, separator=separator), names, cells, head.split("\n")[line - 1]), line
    separator = max(tables, key=lambda each: any(len(cells) == len(declared) for cells, _ in tables[each][:1]))
    rows = tables[separator]
    return replace(dialect, separator=separator), rows[0][1] if has_header and rows else 0


def _under_header(dialect: Dialect, names: tuple[str, ...], cells: list[str], line: str) -> Dialect:
    width = max(number for number, cell in enumerate(cells) if cell.strip()) + 1
    padded = width > 1 and all(cell != cell.strip() for cell in cells[1:width])
    all_quoted = dialect.separator.join(dialect.quote + cell + dialect.quote for cell in cells)
    quotes_all = line.startswith(all_quoted) and any(dialect.separator not in cell for cell in cells)
    return replace(dialect, names=names[:width], padded=padded, quotes_all=quotes_all, header=tuple(cells[:width]))


def _match_names(cells: Sequence[str], declared: Sequence[str]) -> tuple[str, ...]:
    """The declared name that each cell spells: exactly, else in another case, else with other spaces and dashes."""
    names = [""] * len(cells)
    for simplify in (str, _folded, lambda name: re.sub(r"[\s_-]+", "", _folded(name))):
        unmatched = {simplify(name): name for name in declared if name not in names}
        names = [name or unmatched.pop(simplify(cell), "") for name, cell in zip(names, cells, strict=True)]
    return tuple(names)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().strip('"').casefold()


def _is_header(names: Sequence[str], cells: Sequence[str], declared: Sequence[str], *, sure: bool) -> bool:
    """A row of data may hold a column's name by chance, but hardly two, or one in the first row under that column."""
    matches = sum(map(bool, names))
    in_place = any(name == column for name, column in zip(names, declared, strict=False))
    return matches >= min(2, len(declared)) or (sure and matches == 1 and (in_place or len(cells) != len(declared)))


def _rows(head: str, dialect: Dialect) -> list[tuple[list[str], int]]:
    """The first rows that are not empty, each with the number of its last line."""
    quoting: Final = csv.QUOTE_MINIMAL if dialect.quote else csv.QUOTE_NONE
    reader = csv.reader(
        io.StringIO(head), delimiter=dialect.separator, quotechar=dialect.quote or None, quoting=quoting
    )
    rows: list[tuple[list[str], int]] = []
    try:
        while len(rows) < _HEADER_WITHIN_ROWS:
            if any(map(str.strip, cells := next(reader))):
                rows.append((cells, reader.line_num))
    except (csv.Error, StopIteration):
        pass  # What cannot be read here is no header. The decoder will say what is wrong with it.
    return rows


def _character(options: Mapping[str, str], name: str, default: str) -> str:
    character = options.get(name, default).replace("\\t", "\t")
    if len(character) != 1 or not character.isascii() or character in "\r\n":
        raise FormatError(f"'{name}' is '{character}', but must be one ASCII character; write a tab as '\\t'.")
    return character
