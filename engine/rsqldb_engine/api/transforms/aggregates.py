"""The engine's aggregate functions, by the names that Polars has for them."""

from dataclasses import dataclass

import polars as pl

from rsqldb_engine.api.errors import PipelineError
from rsqldb_engine.api.udf.functions import Calculation, Calculator, calculation
from rsqldb_engine.api.udf.types import Fields
from rsqldb_engine.operators.aggregates.calls import AggregateCall

_FUNCTIONS = {
    "count": "count",
    "n_unique": "count",
    "sum": "sum",
    "mean": "avg",
    "min": "min",
    "max": "max",
    "std": "stddev_samp",
    "var": "var_samp",
}


@dataclass(frozen=True)
class Summary:
    """One aggregate function with its argument."""

    function: str
    argument: Calculation | None
    dtype: pl.DataType
    distinct: bool = False

    def call(self, argument: str, output: str) -> AggregateCall:
        column = argument if self.argument else None
        return AggregateCall(
            function=self.function, argument=column, output=output, dtype=self.dtype, distinct=self.distinct
        )


COUNT = Summary("count", None, pl.Int64())


def summary(name: str, given: Calculator | str, fields: Fields) -> Summary:
    argument = calculation(given, fields)
    if name == "sum" and isinstance(given, pl.Expr) and argument.dtype == pl.Boolean:
        argument = calculation(given.cast(pl.Int64), fields)
    return Summary(_FUNCTIONS[name], argument, _result_type(name, argument.dtype), distinct=name == "n_unique")


def summary_of(expression: object, fields: Fields) -> Summary:
    """From an expression such as `(pl.col("a") * 2).sum()`."""
    if isinstance(expression, pl.Expr):
        meta = expression.meta.undo_aliases().meta
        if meta.eq(pl.len()):
            return COUNT
        for inner in meta.pop()[:1]:
            for name in _FUNCTIONS:
                if meta.eq(getattr(inner, name)()):
                    return summary(name, inner, fields)
    raise PipelineError(
        f"{expression} cannot be kept up to date: an aggregate is pl.len(), or an expression that ends in one of "
        f"{', '.join(f'.{name}()' for name in _FUNCTIONS)}. For others, use aggregate(initial, function)"
    )


def _result_type(name: str, dtype: pl.DataType) -> pl.DataType:
    if name in ("count", "n_unique"):
        return pl.Int64()
    if name in ("min", "max") and not dtype.is_nested():
        return dtype
    if not dtype.is_numeric():
        raise PipelineError(f"there is no {name} of values of type {dtype}")
    if name != "sum" or dtype.is_float():
        return pl.Float64()
    return pl.Decimal(38, dtype.scale) if isinstance(dtype, pl.Decimal) else pl.Int64()
