"""The values that `MEASURES` and `DEFINE` take from the rows of a match: navigations and aggregates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import NO_INDICES, Indices, Mask, expand, gather, project
from rsqldb_engine.operators.aggregates.accumulators import AggResults
from rsqldb_engine.operators.aggregates.partials import is_true
from rsqldb_engine.operators.common.groups import take_or_null
from rsqldb_engine.operators.over.calls import ALL_ROWS, Frame, OverCall
from rsqldb_engine.operators.over.functions import Seeds, WindowFunction
from rsqldb_engine.operators.over.layout import FrameLayout

_COUNTS = "_counts"
_SO_FAR = Frame("rows", -ALL_ROWS, 0)


@dataclass(frozen=True)
class Term:
    """A value of the rows that a variable has so far or, if `final`, in the whole match."""

    kind: Literal["first", "last", "classifier", "aggregate"]
    output: str
    variable: int | None = None
    """None for all rows."""
    argument: str | None = None
    offset: int = 0
    final: bool = False
    aggregate: OverCall | None = None


@dataclass(frozen=True)
class Matches:
    """Runs of consecutive rows, with each row's variable. A *position* counts the rows of all runs, end to end."""

    starts: Indices
    lengths: Indices
    variables: Indices

    @cached_property
    def ends(self) -> Indices:
        """The position after each run."""
        return self.lengths.cumsum()

    @cached_property
    def members(self) -> tuple[Indices, Indices]:
        """Each position's run and row."""
        return expand(self.starts, self.lengths)


class Terms:
    """Computes some terms at any positions of some matches."""

    def __init__(self, terms: Sequence[Term], schema: Mapping[str, pl.DataType], names: Sequence[str]) -> None:
        self._terms = terms
        self._names = pl.Series(names, dtype=pl.String)
        counted = {**schema, _COUNTS: pl.Boolean()}
        self._functions = {
            term.output: WindowFunction(replace(term.aggregate, frame=_SO_FAR, filter=_COUNTS), counted, "_a")
            for term in terms
            if term.aggregate
        }

    def compute(self, rows: pl.DataFrame, matches: Matches, positions: Indices) -> AggResults:
        runs, members = matches.members
        ends = matches.ends[runs[positions]]
        firsts = ends - matches.lengths[runs[positions]]
        columns, overflows = [], {}
        for term in self._terms:
            lasts = ends - 1 if term.final else positions
            if term.kind == "classifier":
                columns.append(take_or_null(self._names, matches.variables[lasts]).alias(term.output))
            elif term.aggregate is None:
                assert term.argument is not None
                found = _navigate(term, matches.variables, firsts, lasts)
                values = take_or_null(rows.get_column(term.argument), np.where(found < 0, -1, members[found]))
                columns.append(values.alias(term.output))
            else:
                layout = FrameLayout(_arguments(term, term.aggregate, rows, matches), runs, ())
                result, _ = self._functions[term.output].compute(layout, Seeds(NO_INDICES, rows.clear()), lasts)
                columns.append(result.values.alias(term.output))
                if result.overflowed is not None:
                    overflows[term.output] = result.overflowed
        return AggResults(columns, overflows)


def _navigate(term: Term, variables: Indices, firsts: Indices, lasts: Indices) -> Indices:
    """The position of the term's row in each range of positions, or -1."""
    places, low, high = None, firsts, lasts + 1
    if term.variable is not None:
        is_own = variables == term.variable
        before = np.append(0, is_own.cumsum())
        places, low, high = np.append(np.flatnonzero(is_own), -1), before[low], before[high]
    nth = low + term.offset if term.kind == "first" else high - 1 - term.offset
    nth = np.where((nth >= low) & (nth < high), nth, -1)
    return nth if places is None else places[nth]


def _arguments(term: Term, call: OverCall, rows: pl.DataFrame, matches: Matches) -> pl.DataFrame:
    members = matches.members[1]
    counts: Mask = np.ones(len(members), np.bool_) if term.variable is None else matches.variables == term.variable
    if call.filter is not None:
        counts &= is_true(rows.get_column(call.filter))[members]
    chosen = pl.Series(_COUNTS, counts)
    read = list(dict.fromkeys(filter(None, [call.argument, *(key.column for key in call.order)])))
    return gather(project(rows, read), members).hstack([chosen]) if read else chosen.to_frame()
