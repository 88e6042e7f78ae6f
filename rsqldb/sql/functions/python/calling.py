"""The kernel of a call to Python."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import polars as pl

from rsqldb.sql.functions.kernel_context import KernelContext, any_error
from rsqldb.sql.functions.python.accumulators import Accumulator
from rsqldb.sql.functions.python.results import fit_to, needs_fitting
from rsqldb.sql.ir.expressions import PythonCall
from rsqldb_engine.api.udf.calling import Called, call_batch, call_each
from rsqldb_engine.operators.common.groups import take_or_null

_VALUE, _REASON = "value", "reason"


def python_kernel(context: KernelContext, arguments: Sequence[pl.Expr], reached: pl.Expr) -> pl.Expr:
    """The function is called only where SQL reaches the call, and its arguments are valid and such as it takes."""
    call = context.call
    assert isinstance(call, PythonCall)
    needed = () if call.role == "result" else call.python.needed(len(arguments))
    wanted = pl.all_horizontal(
        reached, ~any_error(context.errors), *(arguments[index].is_not_null() for index in needed)
    )
    inputs = [column.alias(f"c{place}") for place, column in enumerate([context.keep(wanted), *arguments])]
    dtype = pl.Struct({_VALUE: call.type.dtype, _REASON: pl.String})
    # Not declared elementwise, which would let Polars call it on several threads at once.
    outcome = context.keep(pl.map_batches(inputs, partial(_run, call), dtype))
    reason = outcome.struct.field(_REASON)
    context.fail(reason.is_not_null(), f"{call.python.name}: ", reason)
    return outcome.struct.field(_VALUE)


def _run(call: PythonCall, inputs: Sequence[pl.Series]) -> pl.Series:
    wanted = inputs[0].fill_null(False).to_numpy()
    places = np.flatnonzero(wanted)
    columns = inputs[1:] if wanted.all() else [column.filter(wanted) for column in inputs[1:]]
    called = _by_batch(call, columns) if call.python.kind == "batch" else _by_row(call, columns, len(places))
    values, reasons = called.values, pl.Series(dtype=pl.String).clear(len(wanted))
    if called.errors:
        reasons = reasons.scatter(places[called.failed], called.reasons)
    if not wanted.all():
        values = take_or_null(values, np.where(wanted, np.cumsum(wanted) - 1, -1))
    return pl.DataFrame({_VALUE: values, _REASON: reasons}).to_struct()


def _by_row(call: PythonCall, columns: Sequence[pl.Series], count: int) -> Called:
    code: Callable[..., Any] = call.python.code
    if call.python.kind == "aggregate":
        code = Accumulator(code).add if call.role == "add" else Accumulator(code).result
    rows = zip(*(column.to_list() for column in columns), strict=True) if columns else repeat((), count)
    if not needs_fitting(call.type):
        return call_each(lambda row: code(*row), rows, call.type.dtype)
    fit = fit_to(call.type)
    return call_each(lambda row: fit(code(*row)), rows, call.type.dtype)


def _by_batch(call: PythonCall, columns: Sequence[pl.Series]) -> Called:
    def run(rows: pl.DataFrame) -> Any:
        given = call.python.code(*rows.get_columns())
        if needs_fitting(call.type) and isinstance(given, list | pl.Series):
            is_typed = isinstance(given, pl.Series) and given.dtype == call.type.dtype
            return given if is_typed else list(map(fit_to(call.type), list(given)))
        return given

    return call_batch(run, pl.DataFrame(columns), call.type.dtype)
