"""The list of functions, for SHOW FUNCTIONS and for docs/reference/functions.md."""

from typing import NamedTuple

from rsqldb.sql.functions.calls import is_callable_by_name
from rsqldb.sql.functions.library import CHAPTERS
from rsqldb.sql.functions.registry import FUNCTIONS, Function

_INTRODUCTION = """\
# Functions

<!-- Generated: python -m rsqldb.sql.functions.reference > docs/reference/functions.md -->

Names match in any letter case. Unless its line says otherwise, a function gives NULL where an argument is NULL. A row
whose expression *fails* goes to `sys.rejects` with the reason, and the job goes on.

```sql
SELECT UPPER('fjord') AS shout, ROUND(2.5) AS whole, DATE_FORMAT(TIMESTAMP '2025-01-31 08:30:00', 'EEE HH:mm') AS day;
```
"""


class Listed(NamedTuple):
    name: str
    signature: str
    doc: str


def listed_functions() -> list[Listed]:
    """Those that are called by name; operators are left out."""
    named = [entry for entry in _public() if is_callable_by_name(entry.name)]
    return sorted(Listed(entry.name.upper(), _usage(entry), _doc(entry)) for entry in named)


def reference_page() -> str:
    lines = [_INTRODUCTION]
    for chapter in CHAPTERS:
        if entries := [entry for entry in _public() if entry.module == chapter.__name__]:
            lines += [f"## {(chapter.__doc__ or '').strip()}\n", "| function | result |", "|---|---|"]
            lines += [f"| `{_cell(_usage(entry))}` | {_cell(_doc(entry))} |" for entry in entries]
            lines.append("")
    return "\n".join(lines)


def _public() -> list[Function]:
    return [entry for name, entry in FUNCTIONS.items() if name == entry.name and not entry.internal]


def _usage(entry: Function) -> str:
    required = ", ".join(parameter.name for parameter in entry.parameters if not parameter.optional)
    rest = ""
    for index, parameter in reversed(list(enumerate(entry.parameters))):
        if parameter.optional:
            shown = parameter.name + (f" = {parameter.default}" if parameter.default else "")
            rest = ", ..." if parameter.repeats else f" [, {shown}{rest}]" if index else f"[{shown}{rest}]"
    return entry.syntax or f"{entry.name.upper()}({required}{rest})"


def _doc(entry: Function) -> str:
    return entry.doc + (f" Also called {' and '.join(entry.aliases)}." if entry.aliases else "")


def _cell(text: str) -> str:
    return text.replace("|", "\\|")


if __name__ == "__main__":
    print(reference_page(), end="")
