#!/usr/bin/env python3
"""The whole race in one command. It installs Flink in an environment of its own (Java 17 must be there), generates the
events, checks our answers against DuckDB, times Flink with both kinds of state and then us, and prints the table.

A query's decoding share is the time that merely reading its columns takes, as a part of its own time.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from statistics import geometric_mean

from chart import bar_chart
from measuring import Stopwatch, discarded
from race import flink_seconds
from suite import HERE, QUERIES, command

FLINK = "apache-flink==2.3.*"
BACKENDS = {"rocksdb": "Flink, RocksDB state", "hashmap": "Flink, heap state"}
TARGETS = {"rocksdb": (2.5, 7), "hashmap": (2, 5)}
"""The least ratio for every query, and for their geometric mean."""


def install_flink(folder: Path) -> str:
    python = folder / "bin" / "python"
    if not (python.exists() and subprocess.call([python, "-c", "import pyflink"], stderr=subprocess.DEVNULL) == 0):
        venv.create(folder, with_pip=True, symlinks=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", FLINK], check=True)
    return str(python)


def generate(folder: Path, events: int) -> Path:
    data = folder / f"events-{events}"
    if not data.exists():
        subprocess.run(
            [sys.executable, HERE / "generate.py", unfinished := folder / "unfinished", str(events)], check=True
        )
        unfinished.rename(data)
    return data


def reading_alone(name: str, data: Path) -> str:
    """A script that decodes the columns which a query reads, and does nothing with them."""
    with tempfile.TemporaryDirectory() as scratch:
        plan = subprocess.check_output(command(f"EXPLAIN {QUERIES[name]};", data, Path(scratch)), text=True)
    scans = re.findall(r"\] Scan (\w+) \((.*?)\)", plan)
    queries = {table: f"SELECT `{columns.replace(', ', '`, `')}` FROM {table}" for table, columns in scans}
    return "\n".join(discarded(query).replace("discard", f"read_{table}") for table, query in queries.items())


def race(data: Path, flink_python: str, names: list[str]) -> dict[str, dict[str, float | None]]:
    flink = {backend: flink_seconds(data, flink_python, backend, names) for backend in BACKENDS}
    stopwatch, readings = Stopwatch(data), {}
    ours: dict[str, float | None] = {}
    ratios: dict[str, list[float]] = {backend: [] for backend in BACKENDS}
    print("| query | RSQLDB s | MiB | decoding share | Flink RocksDB s | ratio | Flink heap s | ratio |")
    print("|---|" + "--:|" * 7)
    for name in names:
        seconds, peak_mib = stopwatch.measure(discarded(QUERIES[name]))
        ours[name] = seconds
        if (reading := reading_alone(name, data)) not in readings:
            readings[reading] = stopwatch.measure(reading).seconds
        cells = [name, f"{seconds:.2f}", str(peak_mib), f"{min(readings[reading] / seconds, 1):.0%}"]
        for backend, times in flink.items():
            theirs = times[name]
            ratios[backend] += [theirs / seconds] if theirs else []
            cells += [f"{theirs:.1f}", f"{theirs / seconds:.1f}"] if theirs else ["refused", ""]
        print(f"| {' | '.join(cells)} |", flush=True)
    for backend, (least, least_mean) in TARGETS.items():
        worst, mean = min(ratios[backend]), geometric_mean(ratios[backend])
        verdict = "" if worst >= least and mean >= least_mean else "   MISSED"
        print(
            f"{BACKENDS[backend]}: mean {mean:.1f} (target {least_mean}), worst {worst:.1f} (target {least}){verdict}"
        )
    return {"RSQLDB": ours} | {BACKENDS[backend]: times for backend, times in flink.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("queries", nargs="*", default=list(QUERIES))
    parser.add_argument("--events", type=int, default=2_000_000)
    parser.add_argument(
        "--folder", type=Path, default=Path.home() / ".cache/rsqldb/nexmark", help="for Flink and the data"
    )
    parser.add_argument("--chart", type=Path, help="where to write an SVG")
    parser.add_argument("--no-check", action="store_true")
    given = parser.parse_args()
    flink_python, data = install_flink(given.folder / "flink"), generate(given.folder, given.events)
    checked = [name for name in given.queries if name != "q12"]
    if not given.no_check and checked and subprocess.call([sys.executable, HERE / "check.py", data, *checked]):
        sys.exit("wrong answers are not worth timing")
    seconds = race(data.resolve(), flink_python, given.queries)
    if given.chart:
        given.chart.write_text(bar_chart(seconds))


if __name__ == "__main__":
    main()
