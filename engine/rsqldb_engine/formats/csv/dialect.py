"""The dialect of a table's CSV: its separator, quoting and header."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Dialect:
    """The separator, quoting and columns of one CSV input or output."""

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
    """A row of these cells is skipped wherever it stands."""

    @staticmethod
    def of(options: Mapping[str, str], declared: Sequence[str], *, in_file: bool = False) -> "Dialect":
        guards_formulas = flag(options, "csv.escape-formulas")
        dialect = Dialect(
            tuple(declared),
            _character(options, "csv.field-delimiter", ","),
            "" if flag(options, "csv.disable-quote-character") else _character(options, "csv.quote-character", '"'),
            options.get("csv.null-literal"),
            choice(options, "csv.decimal-separator", (".", ",")),
            in_file if guards_formulas is None else guards_formulas,
            bool(flag(options, "csv.allow-comments")),
            in_file,
            header=() if flag(options, "csv.header") is False else tuple(declared),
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


def _character(options: Mapping[str, str], name: str, default: str) -> str:
    character = options.get(name, default).replace("\\t", "\t")
    if len(character) != 1 or not character.isascii() or character in "\r\n":
        raise FormatError(f"'{name}' is '{character}', but must be one ASCII character; write a tab as '\\t'.")
    return character
