"""What checkpoints cost, how jobs fare with ten times more state than memory, and how soon they restart.

    python benchmarks/state_memory.py [--limit-mib 256] [--random-limit-mib 16] [--only PART]

Every figure comes from a process of `rsqldb run` that reads JSON Lines of about 500 bytes a row. With recent keys, four
rows in five bring a new key, and the others, like all references, go to one of the last 10,000. Random keys meet all of
the cold state, and have a limit of their own. `growth` times them on a state of four times the size.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

MIB = 1 << 20
TEXT_BYTES = 420
STATE_BYTES_PER_ROW = 0.78 * (TEXT_BYTES + 40)
"""At least: both kinds of keys leave about four distinct ones in five rows."""
RECENT_KEYS = 10_000
FILE_ROWS = 200_000

EVENTS = "CREATE TABLE events (k BIGINT, ref BIGINT, price BIGINT, note STRING) WITH ({});"
FILES = "'connector' = 'filesystem', 'format' = 'json', 'path' = '{}'"
QUERIES = {
    "join": "SELECT a.k, b.price AS n, a.note FROM events a JOIN events b ON a.k = b.ref",
    "aggregate": "SELECT k, COUNT(*) AS n, MAX(note) AS note FROM events GROUP BY k",
    "narrow join": "SELECT a.k, a.price + b.price AS n, '' AS note FROM events a JOIN events b ON a.k = b.ref",
    "narrow aggregate": "SELECT k, SUM(price) AS n, '' AS note FROM events GROUP BY k",
}
DISCARDING = (
    "CREATE TABLE sink (k BIGINT, n BIGINT, note STRING) WITH ('connector' = 'blackhole'); INSERT INTO sink {};"
)
ALERTING = """
CREATE TABLE asked (k BIGINT) WITH ('topic' = 'asked', 'format' = 'json');
CREATE TABLE sink (k BIGINT, note STRING) WITH ('connector' = 'print');
INSERT INTO sink SELECT a.k, e.note FROM asked a JOIN events e ON a.k = e.k;
"""


@dataclass(frozen=True)
class Measured:
    seconds: float
    first_output_s: float
    peak_mib: float


def rsqldb(*arguments: str | Path, given: str = "") -> Measured:
    started = time.perf_counter()
    command = [sys.executable, "-m", "rsqldb_cli", *map(str, arguments)]
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, text=True)
        assert process.stdin and process.stdout
        with process.stdin, process.stdout:
            process.stdin.write(given)
            process.stdin.close()
            first_output_s = time.perf_counter() - started if process.stdout.readline() else float("nan")
            process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = status
        if status:
            errors.seek(0)
            sys.exit(errors.read().decode())
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Measured(time.perf_counter() - started, first_output_s, peak_bytes / MIB)


def write_events(folder: Path, rows: int, recent: bool = True) -> Path:
    """Parts that want the same events share a file. Notes repeat only far apart, and nothing here compresses them."""
    path = folder / f"events-{rows}-{recent}.jsonl"
    if path.exists():
        return path
    random = np.random.default_rng(0)
    letters = random.integers(ord("a"), ord("z") + 1, (min(rows, FILE_ROWS), TEXT_BYTES), np.uint8)
    notes = pl.Series(letters.view(f"S{TEXT_BYTES}").ravel()).cast(pl.String)
    with path.open("wb") as file:
        for start in range(0, rows, FILE_ROWS):
            ids = np.arange(start, min(rows, start + FILE_ROWS))
            if recent:
                key, ref = ids - random.integers(0, RECENT_KEYS, (2, len(ids)))
                key = np.where(ids % 5, ids, key)
            else:
                key, ref = random.integers(0, 2 * rows, (2, len(ids)))
            price = random.integers(0, 10_000, len(ids))
            pl.DataFrame({"k": key, "ref": ref, "price": price, "note": notes[: len(ids)]}).write_ndjson(file)
        os.fsync(file.fileno())
    return path


def run_query(name: str, events: Path, *options: str | Path) -> Measured:
    return rsqldb("run", "-", *options, given=EVENTS.format(FILES.format(events)) + DISCARDING.format(QUERIES[name]))


def report(what: str, figure: str, target: str, met: bool | None) -> bool:
    print(f"{what:<50} {figure:<40} {target:<14} {'' if met is None else 'ok' if met else 'MISSED'}", flush=True)
    return met is not False


def checkpoints(folder: Path, rows: int) -> list[bool]:
    """Without a data folder there is no checkpoint at all; with one, the last is counted too."""
    events, results = write_events(folder, rows), []
    for name in QUERIES:
        plain = run_query(name, events).seconds
        kept = run_query(name, events, "--data", folder / "data", "--set", "checkpoint.interval=1s").seconds
        shutil.rmtree(folder / "data")
        figure = f"{kept / plain - 1:+.0%} ({kept:.1f} s against {plain:.1f} s)"
        results.append(report(f"{name}: checkpoints every second", figure, "at most +25%", kept <= 1.25 * plain))
    return results


def limit(folder: Path, limit_mib: int, recent: bool) -> list[bool]:
    events, results = write_events(folder, rows_for(10 * limit_mib), recent), []
    for name in ("join", "aggregate"):
        free = run_query(name, events)
        bound = run_query(name, events, "--set", f"state.memory-limit={limit_mib}MiB")
        what = f"{name}, {'recent' if recent else 'random'} keys, {limit_mib} MiB limit"
        figure = f"{bound.peak_mib:.0f} MiB ({free.peak_mib:.0f} MiB without)"
        results.append(report(f"{what}: peak", figure, "under 1 GiB", bound.peak_mib < 1024))
        share = free.seconds / bound.seconds
        figure = f"{share:.2f} ({bound.seconds:.1f} s against {free.seconds:.1f} s)"
        results.append(report(f"{what}: speed", figure, "at least 0.33" * recent, share >= 1 / 3 if recent else None))
    events.unlink()
    return results


def growth(folder: Path, limit_mib: int) -> list[bool]:
    sizes, results = [write_events(folder, rows_for(times * limit_mib), recent=False) for times in (40, 160)], []
    for name in ("join", "aggregate"):
        small, large = (run_query(name, each, "--set", f"state.memory-limit={limit_mib}MiB").seconds for each in sizes)
        figure = f"{large / small:.1f} ({large:.1f} s against {small:.1f} s)"
        results.append(report(f"{name}, random keys: four times the state", figure, "at most 6", large <= 6 * small))
    return results


def restart(folder: Path, rows: int) -> list[bool]:
    """A join has stored all the events when it is started again, with 100 keys to look up all over them."""
    seconds = []
    for size in (rows // 10, rows):
        data = ("--data", folder / f"data-{size}")
        script = EVENTS.format(FILES.format(write_events(folder, size))) + ALERTING
        rsqldb("produce", "asked", *data, given='{"k": -1000000}\n')
        rsqldb("run", "-", *data, given=script)
        rsqldb("produce", "asked", *data, given="".join(f'{{"k": {k}}}\n' for k in range(1, size, size // 100)))
        seconds.append(rsqldb("run", "-", *data, given=script).first_output_s)
    figure = f"{seconds[1] / seconds[0]:.2f} ({seconds[1]:.2f} s against {seconds[0]:.2f} s)"
    return [
        report("restart to first output, at ten times the state", figure, "at most 3", seconds[1] <= 3 * seconds[0])
    ]


def rows_for(state_mib: float) -> int:
    return int(state_mib * MIB / STATE_BYTES_PER_ROW)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--limit-mib", type=int, default=256, help="the state is ten times this; other parts scale too")
    parser.add_argument("--random-limit-mib", type=int, default=16)
    parser.add_argument("--only", choices=["checkpoints", "limit", "random", "growth", "restart"])
    options = parser.parse_args()
    parts = {
        "checkpoints": lambda folder: checkpoints(folder, rows_for(3 * options.limit_mib)),
        "limit": lambda folder: limit(folder, options.limit_mib, recent=True),
        "random": lambda folder: limit(folder, options.random_limit_mib, recent=False),
        "growth": lambda folder: growth(folder, options.random_limit_mib),
        "restart": lambda folder: restart(folder, rows_for(3 * options.limit_mib)),
    }
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for name, part in parts.items():
            if options.only in (None, name):
                results += part(Path(folder))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
