"""How fast JSON is decoded, against the plain readers of Polars, Arrow and DuckDB, and on untidy input.

usage: python benchmarks/decoding.py [--rows N]

The messages are shaped like Nexmark's bids. Times are CPU seconds, the best of a few rounds taken in turn.
"""

import argparse
import io
import math
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pyarrow.json

from rsqldb_engine.formats import registry
from rsqldb_engine.formats.protocols import DecodeOptions, Field
from rsqldb_storage.common.values import Values

COLUMNS: dict[str, pl.DataType] = {
    "auction": pl.Int64(),
    "price": pl.Int64(),
    "dateTime": pl.Datetime("us"),
    "bidder": pl.Int64(),
    "extra": pl.String(),
    "channel": pl.String(),
    "url": pl.String(),
}
BATCH_ROWS = 100_000
ROUNDS = 3
LEAST_UNTIDY_SHARE = 0.5


def bids(rows: int, *, mixed: bool = False, missing_share: float = 0, broken_share: float = 0) -> pl.Series:
    rng = np.random.default_rng(1)

    def chance(share: float) -> pl.Expr:
        return pl.lit(pl.Series(rng.random(rows) < share))

    def number(most: int) -> pl.Expr:
        text = pl.lit(pl.Series(rng.integers(most // 1000, most, rows))).cast(pl.String)
        return pl.when(chance(0.5 * mixed)).then('"' + text + '"').otherwise(text)

    time_ms = pl.int_range(rows) // 10 + 1_740_815_940_000
    spellings = ['"%Y-%m-%d %H:%M:%S%.3f"', '"%Y-%m-%dT%H:%M:%S%.3fZ"', '"%Y-%m-%dT%H:%M:%S%.3f"', "%s%3f"]
    spelling = pl.lit(pl.Series(rng.integers(0, len(spellings), rows) * mixed))
    times = (
        pl.when(spelling == n).then(time_ms.cast(pl.Datetime("ms")).dt.strftime(s)) for n, s in enumerate(spellings)
    )
    word = pl.lit(pl.Series(rng.integers(0, 10**5, rows))).cast(pl.String)
    values = {
        "auction": number(10**5),
        "bidder": number(10**5),
        "price": number(10**8),
        "channel": '"channel-' + word + '"',
        "url": '"https://www.example.com/' + word + "/abcde/" + word + '/item.htm?query=1"',
        "dateTime": pl.coalesce(times),
        "extra": '"' + word + "x" * 60 + '"',
    }
    members = (pl.when(~chance(missing_share)).then(f'"{name}":' + value) for name, value in values.items())
    line = "{" + pl.concat_str(members, separator=",", ignore_nulls=True) + "}"
    return pl.select(pl.when(chance(broken_share)).then(line.str.head(100)).otherwise(line)).to_series()


def batches(lines: pl.Series) -> list[bytes]:
    return [(lines.slice(at, BATCH_ROWS) + "\n").str.join().item().encode() for at in range(0, len(lines), BATCH_ROWS)]


def ours(parts: list[bytes], columns: dict[str, pl.DataType]) -> Callable[[], int]:
    decoder = registry.decoder(DecodeOptions(tuple(Field(name, name, dtype) for name, dtype in columns.items())))
    return lambda: sum(decoder.decode(Values.from_lines(part)).frame.height for part in parts)


def with_polars(parts: list[bytes], columns: dict[str, pl.DataType]) -> int:
    """It parses times far more quickly after the reading than during it."""
    times = [pl.col(name).str.to_datetime("%F %T%.f") for name, dtype in columns.items() if dtype.is_temporal()]
    schema = {name: pl.String() if dtype.is_temporal() else dtype for name, dtype in columns.items()}
    return sum(pl.read_ndjson(part, schema=schema).with_columns(times).height for part in parts)


def with_arrow(parts: list[bytes], columns: dict[str, pl.DataType]) -> int:
    schema = pl.DataFrame(schema=columns).to_arrow().schema
    options = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
    return sum(len(pyarrow.json.read_json(io.BytesIO(part), parse_options=options)) for part in parts)


def with_duckdb(path: Path, columns: dict[str, pl.DataType]) -> int:
    types = {pl.Int64: "BIGINT", pl.String: "VARCHAR", pl.Datetime: "TIMESTAMP"}
    declared = {name: types[type(dtype)] for name, dtype in columns.items()}
    return len(duckdb.read_json(str(path), columns=declared, format="newline_delimited").to_arrow_table())


def cpu_seconds(works: dict[str, Callable[[], int]], least_rows: float) -> dict[str, float]:
    best = dict.fromkeys(works, math.inf)
    for _ in range(ROUNDS):
        for name, work in works.items():
            start = time.process_time()
            rows = work()
            best[name] = min(best[name], time.process_time() - start)
            assert rows >= least_rows, f"{name} gave only {rows} rows"
    return best


def compare_readers(parts: list[bytes], rows: int) -> None:
    print(f"{rows:,} bids, {sum(map(len, parts)) >> 20} MiB: CPU seconds, and each reader's time over ours")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "bids.jsonl")
        path.write_bytes(b"".join(parts))
        for count in (1, 3, 5, 7):
            columns = dict(list(COLUMNS.items())[:count])
            works = {
                "ours": ours(parts, columns),
                "Polars": partial(with_polars, parts, columns),
                "Arrow": partial(with_arrow, parts, columns),
                "DuckDB": partial(with_duckdb, path, columns),
            }
            times = cpu_seconds(works, rows)
            print(
                f"  {count} of 7 columns:",
                *(f"{n} {s:.2f} ({s / times['ours']:.2f})" for n, s in times.items()),
                sep="  ",
            )


def compare_inputs(clean: list[bytes], rows: int) -> bool:
    inputs = {
        "clean": clean,
        "1% broken lines": batches(bids(rows, broken_share=0.01)),
        "quoted numbers, mixed timestamps": batches(bids(rows, mixed=True)),
        "half of the fields missing": batches(bids(rows, missing_share=0.5)),
    }
    times = cpu_seconds({name: ours(parts, COLUMNS) for name, parts in inputs.items()}, rows * 0.98)
    clean_seconds = times.pop("clean")
    print("Share of the speed on clean input:")
    for name, seconds in times.items():
        print(f"  {name}: {clean_seconds / seconds:.2f} (target: at least {LEAST_UNTIDY_SHARE})")
    return clean_seconds / max(times.values()) >= LEAST_UNTIDY_SHARE


def time_trickle() -> None:
    for rows in (1, 100):
        seconds = cpu_seconds({"trickle": ours(batches(bids(rows)) * 200, COLUMNS)}, rows * 200)["trickle"]
        print(f"A batch of {rows}: {seconds / 200 * 1000:.2f} ms")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    clean = batches(bids(rows))
    compare_readers(clean, rows)
    met = compare_inputs(clean, rows)
    time_trickle()
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
