"""Evaluates JSON paths on columns of JSON text."""

import json
import re
from dataclasses import dataclass
from functools import lru_cache

import polars as pl

from rsqldb.common.errors import SqlError
from rsqldb.sql.functions.kernel_context import KernelContext

_START = re.compile(r"\s*(?:(lax|strict)\s+)?\$", re.IGNORECASE)
_STEP = re.compile(
    r"""\.?\[\s*(?:(?P<index>-?[0-9]{1,9})|'(?P<single>[^']*)'|"(?P<double>[^"]*)"|\*)\s*\]"""
    r"""|\.(?:\*|"(?P<quoted>[^"]*)"|(?P<bare>[^\s.\[\]()*"']+))"""
)
_TOKEN = r'"(?:[^"\\]|\\.)*"|[\[\]{},]|[^"\[\]{},]+'
_KEY = r'^"(?:[^"\\]|\\.)*":'
_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
_UP_TO_NUMBER = rf'((?:"(?:[^"\\]|\\.)*"|[^"0-9-])*)({_NUMBER}|$)'
_MARK = "\ufdd0\ufdef"
"""Two noncharacters, which Unicode reserves for such uses. They start a string that stands for a number."""
_HAS_DOUBLE = r"(?:^|[\[:,])-?[0-9]+[.e]"

Step = str | int | None
"""A key, an index, or None for every member."""


@dataclass(frozen=True)
class Path:
    mode: str | None
    steps: tuple[Step, ...]

    @property
    def is_definite(self) -> bool:
        return None not in self.steps


@lru_cache(maxsize=1024)
def parse_path(text: str) -> Path:
    start = _START.match(text)
    if start is None:
        raise SqlError(f"the JSON path '{text}' must start with $, as in '$.items[0].name'")
    steps: list[Step] = []
    offset = start.end()
    while offset < len(text.rstrip()):
        step = _STEP.match(text, offset)
        if step is None:
            raise SqlError(f"in the JSON path '{text}', {text[offset:]} is not supported; use keys, indexes and *")
        steps.append(int(step["index"]) if step["index"] else step[step.lastgroup] if step.lastgroup else None)
        offset = step.end()
    return Path(start[1] and start[1].lower(), tuple(steps))


def _bracket(step: Step) -> str:
    return "['" + step.replace("\\", "\\\\").replace("'", "\\'") + "']" if isinstance(step, str) else f"[{step}]"


def first_match(document: pl.Expr, path: Path) -> pl.Expr:
    """The value at a definite path, a string without its quotes."""
    return document.str.json_path_match("$" + "".join(map(_bracket, path.steps)))


def exact_match(context: KernelContext, document: pl.Expr, path: Path) -> pl.Expr:
    """As `first_match`, with every number as it is written.

    Polars passes a number that is no 64-bit integer through a double. Where a match shows one, the path is followed
    again, in the document with its numbers turned into marked strings.
    """
    found = context.keep(first_match(document, path))
    marked = pl.when(found.str.contains(_HAS_DOUBLE)).then(document).str.replace_all(_UP_TO_NUMBER, f'$1"{_MARK}$2"')
    exact = first_match(marked.str.strip_suffix(f'"{_MARK}"'), path).str.strip_prefix(_MARK)
    return context.keep(exact.str.replace_all(f'"{_MARK}([^"]+)"', "$1").fill_null(found))


def compact(context: KernelContext, document: pl.Expr) -> pl.Expr:
    """A valid document as the one element of an array, with no spaces between its tokens."""
    return exact_match(context, "[" + document + "]", Path(None, ()))


def is_valid(document: pl.Expr) -> pl.Expr:
    return document.str.json_path_match("$").is_not_null() | (document.str.strip_chars() == "null")


def find(context: KernelContext, document: pl.Expr, path: Path) -> tuple[pl.Expr, pl.Expr]:
    """The first match, and whether it is an object or an array."""
    found = exact_match(context, document, path)
    # Polars gives the string "[1]" just as it gives the array. A second look, with such strings spoilt, tells which.
    spoilt = pl.when(_looks_nested(found)).then(document).str.replace_all(r'"(?:[\[{]|\\u00[57][bB])', '"_')
    return found, context.keep(_looks_nested(first_match(spoilt, path)).fill_null(False))


def _looks_nested(text: pl.Expr) -> pl.Expr:
    return text.str.starts_with("{") | text.str.starts_with("[")


def find_all(context: KernelContext, document: pl.Expr, path: Path) -> pl.Expr:
    """A list of the values at any path, each as JSON."""
    values = context.keep(members(compact(context, context.keep(pl.when(is_valid(document)).then(document)))))
    for step in path.steps:
        each = _step(pl.element(), step).explode(empty_as_null=False, keep_nulls=False)
        values = context.keep(values.list.eval(each))
    return values


def _step(value: pl.Expr, step: Step) -> pl.Expr:
    if step is None:
        return members(pl.when(_looks_nested(value)).then(value)).list.eval(pl.element().str.replace(_KEY, ""))
    if isinstance(step, int):
        element = members(pl.when(value.str.starts_with("[")).then(value)).list.get(step, null_on_oob=True)
        return pl.list(element).list.drop_nulls()
    key = json.dumps(step, ensure_ascii=False) + ":"
    entries = members(pl.when(value.str.starts_with("{")).then(value)).list.filter(pl.element().str.starts_with(key))
    return entries.list.eval(pl.element().str.strip_prefix(key))


def members(container: pl.Expr) -> pl.Expr:
    """The elements of a compact JSON array, or the `"key":value` entries of an object."""
    token = pl.element()
    depth = (token.is_in(["[", "{"]).cast(pl.Int32) - token.is_in(["]", "}"]).cast(pl.Int32)).cum_sum()
    parted = pl.when(token == ",", depth == 0).then(pl.lit("\n")).otherwise(token)
    lines = container.str.slice(1).str.head(-1).str.extract_all(_TOKEN).list.eval(parted).list.join("")
    return lines.str.extract_all(r"[^\n]+")
