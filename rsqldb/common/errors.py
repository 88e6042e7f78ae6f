"""SQL errors, with their location in the script."""

from collections.abc import Iterable
from dataclasses import dataclass

from rsqldb.common.redaction import hide_secrets, hide_secrets_of
from rsqldb.common.serde import stored
from rsqldb_storage.common.suggestions import did_you_mean
from rsqldb_storage.errors import Error

SHOWN_LINE_CHARACTERS = 160


@stored("Place")
@dataclass(frozen=True)
class SourceLocation:
    """A position in a script."""

    file: str
    script: str
    offset: int

    def __str__(self) -> str:
        line, column = self.line_and_column()
        return f"{self.file}:{line}:{column}"

    def line_and_column(self) -> tuple[int, int]:
        return self.script.count("\n", 0, self.offset) + 1, self.offset - self.script.rfind("\n", 0, self.offset)

    def source_line(self) -> str:
        return hide_secrets(self.script, keep_length=True).split("\n")[self.line_and_column()[0] - 1]

    def excerpt(self) -> str:
        """The line, with a caret under the character."""
        _, column = self.line_and_column()
        skipped = max(column - SHOWN_LINE_CHARACTERS // 2, 0) if column > SHOWN_LINE_CHARACTERS else 0
        shown = self.source_line()[skipped : skipped + SHOWN_LINE_CHARACTERS].replace("\t", " ")
        return f"  {shown.rstrip()}\n  {' ' * (column - 1 - skipped)}^"


@stored("SqlText")
@dataclass(frozen=True)
class SqlText:
    """A piece of a script, such as a query or an expression, with its location."""

    text: str
    start: SourceLocation

    @classmethod
    def of(cls, text: str, file: str = "<sql>") -> "SqlText":
        return cls(text, SourceLocation(file, text, 0))

    def place(self, offset: int = 0) -> SourceLocation:
        return SourceLocation(self.start.file, self.start.script, self.start.offset + offset)


class SqlError(Error):
    """A statement that cannot be run as written."""

    def __init__(self, reason: str, place: SourceLocation | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.place = place

    def __str__(self) -> str:
        return f"{self.place}: {self.told_reason}\n{self.place.excerpt()}" if self.place else self.reason

    @property
    def told_reason(self) -> str:
        """Without the script's secrets."""
        return hide_secrets_of(self.place.script, self.reason) if self.place else self.reason


def near_miss(name: str, known: Iterable[str]) -> str:
    """`did_you_mean` for SQL, where a name in quotes would be a string."""
    return did_you_mean(name, known, quote="")
