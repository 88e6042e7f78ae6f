"""The benchmark's tables: seeded rows, in a file of each format, and their definitions for us and for DuckDB."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

ROWS_PER_KEY = 20
WORDS = 1000

_EVENT = "id BIGINT, k BIGINT, n BIGINT, x DOUBLE, price DECIMAL(10, 2), word STRING, line STRING, ts TIMESTAMP(3)"
_RICH = "id BIGINT, x DOUBLE, price DECIMAL(10, 2), flag BOOLEAN, quote STRING, day DATE"
CHANGE = "id BIGINT, k BIGINT, word STRING, ts TIMESTAMP(3)"
_CHANGE_ROW = "STRUCT(id BIGINT, k BIGINT, word STRING, ts TIMESTAMP)"


@dataclass(frozen=True)
class Table:
    format: str
    columns: str
    duckdb_columns: str = ""
    """Where they differ."""
    watermark: bool = False

    def definition(self, name: str, folder: Path) -> str:
        watermark = ", WATERMARK FOR ts AS ts - INTERVAL '1' SECOND" * self.watermark
        options = f"'connector' = 'filesystem', 'path' = '{folder / name}', 'format' = '{self.format}'"
        return f"CREATE TABLE {name} ({self.columns}{watermark}) WITH ({options});"

    def duckdb_scan(self, path: Path, types: dict[str, str]) -> str:
        if self.format == "parquet":
            return f"read_parquet('{path}')"
        if self.format in ("csv", "raw"):
            dialect = "header = true" if self.format == "csv" else "header = false, delim = '\t', quote = ''"
            return f"read_csv('{path}', columns = {types}, auto_detect = false, {dialect})"
        return f"read_json('{path}', format = 'nd', columns = {types})"


TABLES = {
    "events": Table("json", _EVENT, watermark=True),
    "keys": Table("json", "k BIGINT, name STRING"),
    "rich": Table("json", _RICH),
    "nested": Table(
        "json",
        "id BIGINT, owner ROW<name STRING, age INT>, tags ARRAY<STRING>, scores MAP<STRING, INT>",
        "id BIGINT, owner STRUCT(name STRING, age INT), tags STRING[], scores MAP(STRING, INT)",
    ),
    "documents": Table("json", "id BIGINT, document STRING"),
    "plain_csv": Table("csv", _EVENT),
    "quoted_csv": Table("csv", _RICH),
    "columnar": Table("parquet", _EVENT),
    "raw_lines": Table("raw", "line STRING"),
    "debezium": Table("debezium-json", CHANGE, f"before {_CHANGE_ROW}, after {_CHANGE_ROW}, op STRING"),
    "canal": Table("canal-json", CHANGE, f"data {_CHANGE_ROW}[], type STRING"),
    "maxwell": Table("maxwell-json", CHANGE, f"data {_CHANGE_ROW}, type STRING"),
}


def write_files(folder: Path, rows: int) -> None:
    random, keys = np.random.default_rng(0), max(rows // ROWS_PER_KEY, 1)
    id_, k, n, word = pl.col("id"), pl.col("k"), pl.col("n"), pl.col("word")
    numbers = {"k": keys, "n": 10**6, "word": WORDS}
    frame = pl.DataFrame(
        {"id": np.arange(rows)} | {name: random.integers(0, top, rows) for name, top in numbers.items()}
    )
    frame = frame.with_columns(x=random.random(rows) * 1000, price=n / 100, word=pl.format("w{}", word))
    time = (id_ + 1_740_000_000_000).cast(pl.Datetime("ms"))
    frame = frame.with_columns(
        line=pl.format("https://example.com/{}/{}/item={}", word, k, n),
        ts=time.dt.strftime("%F %T%.3f"),
        flag=n % 2 == 0,
        quote=pl.format('she said "{}", and\tleft \\ {}', word, n),
        day=(n % 20_000).cast(pl.Date),
    )
    events = frame.select("id", "k", "n", "x", "price", "word", "line", "ts")
    rich = frame.select("id", "x", "price", "flag", "quote", "day")
    change, user = pl.struct("id", "k", "word", "ts"), pl.struct(name=word, age=n % 90)
    tags = pl.concat_list(word, pl.format("w{}", k % 10), pl.lit("last")).list.head(n % 4)
    in_json = {
        "events": events,
        "keys": pl.select(k=pl.int_range(keys)).with_columns(name=pl.format("name of {}", k)),
        "rich": rich,
        "nested": frame.select("id", owner=user, tags=tags, scores=pl.struct(a=k, b=n)),
        "documents": frame.select(
            "id", document=pl.struct("line", user=user, items=pl.concat_list(k, n)).struct.json_encode()
        ),
        "debezium": frame.select(before=None, after=change, op=pl.lit("c"), ts_ms=id_),
        "canal": frame.select(data=pl.concat_list(change), old=None, type=pl.lit("INSERT")),
        "maxwell": frame.select(type=pl.lit("insert"), data=change),
    }
    folder.mkdir()
    for name, table in in_json.items():
        table.write_ndjson(folder / name)
    events.write_csv(folder / "plain_csv")
    rich.write_csv(folder / "quoted_csv")
    events.with_columns(pl.col("price").cast(pl.Decimal(10, 2)), ts=time).write_parquet(folder / "columnar")
    events.select("line").write_csv(folder / "raw_lines", include_header=False)
