"""Evaluates JSON paths on columns of JSON text."""

import re
from dataclasses import dataclass
from functools import lru_cache, partial

import polars as pl

from rsqldb.common.errors import SqlError
from rsqldb_engine.formats.json import paths
from rsqldb_engine.formats.json.paths import Step

_START = re.compile(r"\s*(?:(lax|strict)\s+)?\$", re.IGNORECASE)
_STEP = re.compile(
    r"""\.?\[\s*(?:(?P<index>-?[0-9]{1,9})|'(?P<single>[^']*)'|"(?P<double>[^"]*)"|\*)\s*\]"""
    r"""|\.(?:\*|"(?P<quoted>[^"]*)"|(?P<bare>[^\s.\[\]()*"']+))"""
)


@dataclass(frozen=True)
class Path:
    mode: str | None
    steps: tuple[Step, ...]

    @property
    def is_definite(self) -> bool:
        return None not in self.steps


ROOT = Path(None, ())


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


def scalar(document: pl.Expr, path: Path) -> pl.Expr:
    """The string, number or truth value at a definite path, as text."""
    return document.map_batches(partial(paths.scalar_at, steps=path.steps), pl.String, is_elementwise=True)


def find(document: pl.Expr, path: Path = ROOT) -> pl.Expr:
    """The value at a definite path, as JSON with no spaces between its tokens."""
    return document.map_batches(partial(paths.json_at, steps=path.steps), pl.String, is_elementwise=True)


def find_all(document: pl.Expr, path: Path) -> pl.Expr:
    """A list of the values at any path, each as JSON."""
    return document.map_batches(partial(paths.all_at, steps=path.steps), pl.List(pl.String), is_elementwise=True)


def elements(array: pl.Expr) -> pl.Expr:
    """A list of an array's elements: the contents of strings, and other values as they are written."""
    return array.map_batches(paths.elements, pl.List(pl.String), is_elementwise=True)


def is_valid(document: pl.Expr) -> pl.Expr:
    return find(document).is_not_null()
