"""Fills a script's variables (`${name}`) and parameters (`?`, `$1`) with their values."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from rsqldb.common.errors import SqlError, SqlText, near_miss
from rsqldb.sql.parser.lexer import COMMENT, QUOTED, STRING, end_of, split, start_of

_VARIABLE = re.compile(r"\$\{([\w.-]+)\}")
_UNCLOSED_COMMENT = r"/\*(?!\+)[\s\S]*"  # Taken whole, or each later one would be searched to the end again.
_PIECE = re.compile(
    rf"(?P<quoted>{STRING}|{QUOTED})|{COMMENT}|{_UNCLOSED_COMMENT}"
    rf"|(?P<variable>{_VARIABLE.pattern})|(?P<parameter>\?|(?<![\w$])\$[0-9]{{1,5}}\b)"
)
_PIECE_OR_PATTERN = re.compile(
    rf"{_PIECE.pattern}|(?P<clause>\bMATCH_RECOGNIZE\b)|(?P<pattern>\bPATTERN\s*\()|[()]", re.IGNORECASE
)
_UNSAFE = re.compile(rf"""{STRING}|{QUOTED}|(--|/\*|\*/|[;'"`])""")
_UNSAFE_USES = {";": "end the statement", "--": "open a comment", "/*": "open a comment", "*/": "close a comment"}


def fill(
    script: SqlText, variables: Mapping[str, str], literals: Mapping[str, str], parameters: Sequence[str]
) -> SqlText:
    """`parameters` are literals. Outside quotes, a variable stands for its entry in `literals` if it has one.

    All are filled in one pass, so no value is searched for placeholders.
    """
    text = script.text
    if not (parameters or "$" in text or "?" in text):
        return script
    numbers = _parameter_numbers(script, len(parameters))
    filled = _FilledText()
    pasted: list[tuple[range, re.Match[str]]] = []
    done = 0
    for piece in _PIECE.finditer(text):
        filled.add(text[done : piece.start()])
        done = piece.end()
        if piece["quoted"]:
            filled.add(_fill_quoted(piece, variables, script))
        elif piece.start() in numbers:
            filled.add_literal(parameters[numbers[piece.start()]], text[done : done + 2])
        elif piece["variable"]:
            value = _value(name := piece[0][2:-1], variables, script, piece.start())
            if name in literals and not re.fullmatch(r"\w+", value := literals[name]):
                filled.add_literal(value, text[done : done + 2])
                continue
            if unsafe := next((found[1] for found in _UNSAFE.finditer(value) if found[1]), None):
                raise _refusal(piece, _UNSAFE_USES.get(unsafe, "leave a quote open"), script)
            filled.add(value)
            pasted.append((range(filled.length - len(value), filled.length), piece))
        else:
            filled.add(piece[0])
    filled.add(text[done:])
    result = SqlText.of("".join(filled.parts), script.start.file)
    if pasted:
        _check_statement_starts(result, pasted, script)
    return result


class _FilledText:
    def __init__(self) -> None:
        self.parts: list[str] = []
        self.length = 0
        self._last = " "

    def add(self, text: str) -> None:
        """Two pieces never join into the start of a comment, as `10-` and `-5` would."""
        if text:
            text = " " + text if self._last + text[0] in ("--", "/*") else text
            self.parts.append(text)
            self.length += len(text)
            self._last = text[-1]

    def add_literal(self, literal: str, following: str) -> None:
        before = "" if self._last in " \n(,[" else " "
        after = "" if following[:1] in " \n),];" else " "
        self.add(f"({literal})" if following == "::" else before + literal + after)


def _parameter_numbers(script: SqlText, given: int) -> dict[int, int]:
    """The number of each parameter, from 0, by its offset."""
    marks = list(_parameter_marks(script.text))
    if len({mark[0] == "?" for mark in marks}) > 1:
        raise SqlError("parameters are written either as ? or as $1, $2 and so on", script.place(marks[-1].start()))
    numbers = {mark.start(): at if mark[0] == "?" else int(mark[0][1:]) - 1 for at, mark in enumerate(marks)}
    for offset, number in numbers.items():
        if not 0 <= number < given:
            raise SqlError(f"parameter {number + 1} has no value, as {given} were given", script.place(offset))
    if (wanted := max(numbers.values(), default=-1) + 1) < given:
        raise SqlError(f"{given} parameters were given, and the SQL takes {wanted}")
    return numbers


def _parameter_marks(text: str) -> Iterator[re.Match[str]]:
    """Within the parentheses of a row pattern, `?` is a quantifier."""
    has_clause, depth = False, 0
    for piece in _PIECE_OR_PATTERN.finditer(text):
        has_clause = has_clause or bool(piece["clause"])
        if (piece["pattern"] and has_clause) or (depth and piece[0] in "()"):
            has_clause, depth = False, depth + (-1 if piece[0] == ")" else 1)
        elif piece["parameter"] and not depth:
            yield piece


def _fill_quoted(piece: re.Match[str], variables: Mapping[str, str], script: SqlText) -> str:
    quote = piece[0][0]

    def escaped(variable: re.Match[str]) -> str:
        return _value(variable[1], variables, script, piece.start() + variable.start()).replace(quote, quote * 2)

    return _VARIABLE.sub(escaped, piece[0])


def _value(name: str, variables: Mapping[str, str], script: SqlText, offset: int) -> str:
    if name not in variables:
        advice = near_miss(name, variables) or f"; give it with --var {name}=VALUE"
        raise SqlError(f"the variable {name} has no value{advice}", script.place(offset))
    return variables[name]


def _check_statement_starts(filled: SqlText, pasted: Sequence[tuple[range, re.Match[str]]], script: SqlText) -> None:
    """A statement can also end with no semicolon, where a word such as INSERT starts the next."""
    for before, statement in pairwise(split(filled)):
        if ";" in re.sub(COMMENT, "", filled.text[end_of(before[-1]) : start_of(statement[0])]):
            continue
        for span, variable in pasted:
            if start_of(statement[0]) in span:
                raise _refusal(variable, "end the statement", script)


def _refusal(variable: re.Match[str], effect: str, script: SqlText) -> SqlError:
    return SqlError(
        f"the value of {variable[0]} would {effect}; put it in quotes, or use a parameter",
        script.place(variable.start()),
    )
