"""The join in processing time with a table that stays in another database."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import gather, project
from rsqldb_engine.core.errors import JobError
from rsqldb_engine.core.step import Step
from rsqldb_engine.operators.distribution import Distribution
from rsqldb_engine.operators.joins.lookup import LookupJoin
from rsqldb_engine.operators.operator import Operator
from rsqldb_engine.state.probe_result import ProbeResult

_PROBE, _ROW = "_probe", "_row"


@dataclass(kw_only=True, eq=False)
class ExternalLookupJoin(LookupJoin):
    """Asks the table for each step's keys. It keeps none of the table's rows."""

    source_name: str
    look_up: Callable[[pl.DataFrame, Step], pl.DataFrame]
    """That of a `LookupSource`."""
    source_keys: Mapping[str, tuple[str, pl.DataType]]
    """For the source's columns that the join compares: the probes' column, and the source's type."""
    between: Sequence[Operator]
    """The filters and projections that make the join's rows of the source's."""

    def required_distribution(self) -> Distribution:
        raise JobError(f"a job that looks up rows in {self.source_name} runs in one process; RESET 'parallelism'")

    def _look_up(self, probes: pl.DataFrame, step: Step) -> tuple[ProbeResult, ProbeResult | None]:
        wanted = [
            probes[probe].cast(dtype, strict=False).alias(name) for name, (probe, dtype) in self.source_keys.items()
        ]
        rows: pl.DataFrame | None = self.look_up(pl.DataFrame(wanted).drop_nulls().unique(), step)
        for operator in self.between:
            rows = operator.process_batch([rows], step) if rows is not None and rows.height else None
        table = pl.DataFrame(schema=self.table.schema) if rows is None else project(rows, list(self.table.schema))
        left = self.probe.probes_for(self.table, probes).with_row_index(_PROBE)
        right = project(table, self.table.keys).with_row_index(_ROW)
        on, how = (list(self.table.keys), "inner") if self.table.keys else (None, "cross")
        pairs = left.join(right, on=on, how=how, maintain_order="left_right")  # type: ignore[arg-type]
        probe, row = (pairs[name].to_numpy().astype(np.int64) for name in (_PROBE, _ROW))
        return self._pairing.test(probes, ProbeResult(gather(table, row), probe, row, 0), step)
