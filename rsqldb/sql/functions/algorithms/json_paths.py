"""Evaluates JSON paths on columns of JSON text."""

from functools import partial

import polars as pl

from rsqldb.sql.functions.algorithms.json_path_parser import Path
from rsqldb_engine.formats.json import paths

ROOT = Path(None, ())


def scalar(document: pl.Expr, path: Path) -> pl.Expr:
    """The string, number or truth value at a definite path, as text."""
    if path.is_length:
        return find_all(document, path).list.first()
    return document.map_batches(partial(paths.scalar_at, steps=path.steps), pl.String, is_elementwise=True)


def find(document: pl.Expr, path: Path = ROOT) -> pl.Expr:
    """The value at a definite path, as JSON with no spaces between its tokens."""
    if path.is_length:
        return find_all(document, path).list.first()
    return document.map_batches(partial(paths.json_at, steps=path.steps), pl.String, is_elementwise=True)


def find_all(document: pl.Expr, path: Path) -> pl.Expr:
    """A list of the values at any path, each as JSON."""
    run = partial(paths.all_at, steps=path.steps, lengths=path.is_length)
    return document.map_batches(run, pl.List(pl.String), is_elementwise=True)


def elements(array: pl.Expr) -> pl.Expr:
    """A list of an array's elements: the contents of strings, and other values as they are written."""
    return array.map_batches(paths.elements, pl.List(pl.String), is_elementwise=True)


def is_valid(document: pl.Expr) -> pl.Expr:
    return find(document).is_not_null()
