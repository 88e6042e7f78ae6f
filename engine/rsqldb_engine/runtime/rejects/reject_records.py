"""Turning a step's errors and rejected rows into the records of the rejects topic."""

from collections.abc import Mapping, Sequence

import polars as pl

from rsqldb_engine.connectors.protocols import DecodedBatch
from rsqldb_engine.core.batch import INDEX, ORIGIN, ORIGIN_INDEX_BITS, WEIGHT
from rsqldb_engine.core.step import REASON, Rejected
from rsqldb_engine.formats.protocols import EncodeOptions
from rsqldb_engine.formats.registry import encoder
from rsqldb_engine.formats.text.spans import readable
from rsqldb_engine.runtime.rejects.rejects import FIELDS

MAX_REASON_CHARS = 2000
MAX_MESSAGE_CHARS = 8 << 20
"""With each character escaped in six bytes, a record still fits the decoder's limit."""


class RejectRecords:
    """Builds the reject records of one step."""

    def __init__(self, job: str, source_names: Sequence[str], rows: Sequence[DecodedBatch | None]) -> None:
        self._job = job
        self._source_names = source_names
        self._readers = readers_of(source_names)
        self._rows = rows
        self._origins = pl.Series(dtype=pl.Int64)

    def of_errors(self, rank: int, errors: pl.DataFrame) -> pl.DataFrame:
        known = self._describe(rank, errors[INDEX])
        return self._records(known.with_columns(reason=errors[REASON], reader=self._readers[rank]))

    def of_node(self, rejected: Sequence[Rejected], whole_messages: bool) -> pl.DataFrame:
        """What one node rejected, less the messages that an earlier node has."""
        parts, origins = [], []
        for each in rejected:
            rows = each.rows
            # A removal comes from another message than its row, yet must give the same record.
            if WEIGHT in rows.columns or ORIGIN not in rows.columns:
                parts.append(self._by_values(rows, each.labels))
                continue
            origin = pl.col(ORIGIN)
            parts.append(self._by_values(rows.filter(origin.is_null()), each.labels))
            rows = rows.filter(~origin.is_in(self._origins.implode()))
            origins.append(rows[ORIGIN])
            for (rank,), group in rows.group_by(origin // (1 << ORIGIN_INDEX_BITS), maintain_order=True):
                parts.append(self._by_messages(group, int(str(rank)), each.labels, whole_messages))
        self._origins = pl.concat([self._origins, *origins])
        return pl.concat(parts)

    def _by_values(self, rows: pl.DataFrame, labels: Mapping[str, str]) -> pl.DataFrame:
        if not rows.height:
            return pl.DataFrame(schema=FIELDS)
        known = pl.DataFrame({"reason": rows[REASON], "message": _as_json(rows, labels)})
        return self._records(known.with_columns(withdrawn=rows[WEIGHT] < 0) if WEIGHT in rows.columns else known)

    def _by_messages(self, rows: pl.DataFrame, rank: int, labels: Mapping[str, str], whole: bool) -> pl.DataFrame:
        known = self._describe(rank, rows[ORIGIN] - (rank << ORIGIN_INDEX_BITS)).with_columns(reason=rows[REASON])
        if known["message"].has_nulls():
            known = known.with_columns(pl.col("message").fill_null(_as_json(rows, labels)))
        return self._records(known.with_columns(reader=self._readers[rank]) if whole else known)

    def _describe(self, rank: int, index: pl.Series) -> pl.DataFrame:
        rows = self._rows[rank]
        assert rows is not None, "an origin outlived its step"
        return rows.describe(index).with_columns(source=pl.lit(self._source_names[rank]))

    def _records(self, known: pl.DataFrame) -> pl.DataFrame:
        defaults = {"job": self._job, "withdrawn": False}
        missing = (pl.lit(defaults.get(name), dtype).alias(name) for name, dtype in FIELDS.items() if name not in known)
        records = known.with_columns(missing).select(pl.col(name).cast(dtype) for name, dtype in FIELDS.items())
        return records.with_columns(
            pl.col("reason").str.head(MAX_REASON_CHARS), pl.col("message").str.head(MAX_MESSAGE_CHARS)
        )


def readers_of(source_names: Sequence[str]) -> list[int]:
    """For each source, how many before it have its name. Unlike a rank, this outlasts most changes to a job."""
    return [source_names[:rank].count(name) for rank, name in enumerate(source_names)]


def explain(record: Mapping[str, object]) -> str:
    """A reject in one line."""
    known = (name for name in ("shard", "offset") if record[name] not in (None, record["source"]))  # A file is both.
    place = [f"{name} {record[name]}" for name in known]
    shown = str(record["message"])
    shown = shown if len(shown) <= 200 else f"{shown[:200]}..."
    where = "" if record["source"] is None else f"{', '.join([str(record['source']), *place])}: "
    return f"{where}{record['reason']}" + ("" if record["message"] is None else f", in {shown}")


def _as_json(rows: pl.DataFrame, labels: Mapping[str, str]) -> pl.Series:
    shown: dict[str, pl.Series] = {}
    for column, label in labels.items():
        if column in rows.columns:
            # The two sides of a join may use the same name.
            names = (label, *(f"{label}_{number}" for number in range(1, len(labels) + 1)))
            shown[next(name for name in names if name not in shown)] = rows.get_column(column)
    if not shown:
        return pl.repeat("{}", rows.height, eager=True)
    frame = pl.DataFrame(shown)
    return readable(encoder(EncodeOptions(frame.schema, {"format": "json"})).encode(frame).messages.values)
