"""Maps the catalogs and databases of a Flink script onto the one namespace that there is."""

import re

from lark import Token

from rsqldb.common.errors import SqlError, SqlText
from rsqldb.sql.parser import lexer

_MENTION = re.compile(r"\b(?:USE|CATALOG|DATABASE|default_catalog|default_database)\b", re.IGNORECASE)
_BEFORE_A_NAME = {"FROM", "JOIN", "INTO", "TABLE", "VIEW", "FUNCTION", "EXISTS", "LIKE", "DESCRIBE", "DESC", "UPDATE"}
_DEFINITION = re.compile(
    r"(?:CREATE|DROP|ALTER) (?:OR REPLACE )?(?:TEMP |TEMPORARY |MATERIALIZED |SYSTEM )*"
    r"(TABLE|VIEW|FUNCTION|CATALOG|DATABASE) (?:IF (?:NOT )?EXISTS )?"
)
_DEFAULT = "default_catalog", "default_database"

Database = tuple[str, str]
"""With its catalog first."""


def without_qualifiers(script: SqlText) -> SqlText:
    """Blanks out the qualifiers that name the script's databases, so that offsets hold.

    A script that gives one name to things in two databases is refused, as those would become one.
    """
    if not _MENTION.search(script.text):
        return script
    current = _DEFAULT
    known = {current}
    homes: dict[str, Database] = {}
    pieces, copied = [], 0
    for tokens in lexer.split(script):
        words = [token.upper() for token in tokens]
        defined = _DEFINITION.match(" ".join(words[:10]) + " ")
        defined_at = defined[0].count(" ") if defined else None
        if words[:2] == ["USE", "CATALOG"] and (names := _path(tokens, 2)):
            known.add(current := (names[0], _DEFAULT[1]))
        elif words[0] == "USE" and (names := _path(tokens, 1)):
            known.add(current := _database(names, current))
        elif defined and defined[1] in ("CATALOG", "DATABASE"):
            if names := _path(tokens, defined[0].count(" ")):
                known.add((names[0], _DEFAULT[1]) if defined[1] == "CATALOG" else _database(names, current))
            continue
        for at in range(1, len(tokens)):
            if words[at - 1] not in _BEFORE_A_NAME and words[at - 1] != ",":
                continue
            names = _path(tokens, at)
            if not 0 < len(names) <= 3 or (words[at - 1] == "," and len(names) < 3):
                continue
            if (home := _database(names[:-1], current)) not in known:
                continue
            pieces.append(script.text[copied : (start := lexer.start_of(tokens[at]))])
            copied = lexer.start_of(tokens[at + 2 * len(names) - 2])
            pieces.append(" " * (copied - start))
            if at == defined_at and homes.setdefault(names[-1], home) != home:
                both = f"{names[-1]} is in both {'.'.join(homes[names[-1]])} and {'.'.join(home)}"
                reason = f"separate catalogs and databases are not supported, and {both}; rename one"
                raise SqlError(reason, script.place(start))
    return SqlText("".join(pieces) + script.text[copied:], script.start)


def _path(tokens: list[Token], at: int) -> list[str]:
    """The parts of the dotted name that starts at a token."""
    names: list[str] = []
    while at < len(tokens) and tokens[at].type in ("WORD", "QUOTED") and (not names or tokens[at - 1] == "."):
        names.append(lexer.unquoted(tokens[at]).casefold())
        at += 2
    return names


def _database(names: list[str], current: Database) -> Database:
    return names[-2] if len(names) > 1 else current[0], names[-1] if names else current[1]
