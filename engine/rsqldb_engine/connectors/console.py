"""A sink that prints each change as Flink does: `+I[1, a]`."""

import sys

import polars as pl

from rsqldb_engine.connectors.protocols import Sink
from rsqldb_engine.core.batch import WEIGHT
from rsqldb_engine.core.step import Step
from rsqldb_engine.formats.changes import OP, label_changes
from rsqldb_engine.formats.json.writer import plain_text
from rsqldb_engine.formats.options import flag
from rsqldb_engine.formats.protocols import EncodeOptions

OPTIONS = frozenset({"print-identifier", "standard-error"})

_VISIBLE = {chr(code): repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160))}
"""Control characters are shown as escapes, so that a row keeps to its line and cannot steer the terminal."""


class PrintSink(Sink):
    def __init__(self, writing: EncodeOptions) -> None:
        self._aliases = {name: f"column{number}" for number, name in enumerate(writing.columns)} | {WEIGHT: WEIGHT}
        self._key = writing.key and [self._aliases[name] for name in writing.key]
        self._to_standard_error = flag(writing.options, "standard-error")
        identifier = writing.options.get("print-identifier")
        cells = [
            plain_text(pl.nth(number), dtype, writing.zone).fill_null("null")
            for number, dtype in enumerate(writing.columns.values(), 1)
        ]
        row = pl.concat_str(cells, separator=", ").str.replace_many(_VISIBLE)
        self._line = pl.concat_str(pl.lit(f"{identifier}> " if identifier else ""), OP, pl.lit("["), row, pl.lit("]\n"))

    def encode(self, frame: pl.DataFrame, step: Step) -> str:
        rows = pl.DataFrame({alias: frame[name] for name, alias in self._aliases.items() if name in frame.columns})
        return str(label_changes(rows, self._key).select(self._line.str.join()).item())

    def write(self, encoded: str, sequence: int) -> None:
        print(encoded, end="", file=sys.stderr if self._to_standard_error else sys.stdout, flush=True)
