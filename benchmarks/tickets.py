"""The ticket job, topic to topic, beside a plain Polars script that decodes, joins and encodes the same JSON.

Each is a whole process, start-up included. usage: python benchmarks/tickets.py [--purchases N] [--users N]
"""

import argparse
import filecmp
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

JOB = Path(__file__).parents[1] / "samples/tickets/tickets.sql"
RSQLDB = [sys.executable, "-m", "rsqldb_cli"]
MAX_TIME_RATIO = 2.0
MAX_PEAK_MIB = 600
MAX_PEAK_RATIO = 1.15

# Both run in a process of their own, as a child's peak memory starts at its parent's.
GENERATE = """
import sys, numpy as np, polars as pl
purchases, users = map(int, sys.argv[1:])
number = pl.int_range(users)
pl.select(user_id=pl.format("user-{}", number), user_name=pl.format("Name {}", number)).write_ndjson("users.jsonl")
number, buyer = pl.int_range(purchases), pl.lit(pl.Series(np.random.default_rng(0).integers(users, size=purchases)))
pl.select(
    ticket_id=pl.format("ticket-{}", number), user_id=pl.format("user-{}", buyer), event_time=number + 1735689600000
).write_ndjson("purchases.jsonl")
"""
PLAIN = """
import polars as pl
users = pl.read_ndjson("users.jsonl", schema={"user_id": pl.String, "user_name": pl.String})
schema = {"ticket_id": pl.String, "user_id": pl.String, "event_time": pl.Int64}
joined = pl.read_ndjson("purchases.jsonl", schema=schema).join(users, on="user_id", maintain_order="left")
joined.select("ticket_id", "user_name", "event_time").write_ndjson("plain.jsonl")
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mib: int

    def __str__(self) -> str:
        return f"{self.seconds:6.2f} s {self.cpu_seconds:6.2f} s of CPU {self.peak_mib:5} MiB"


def measure(command: list[str], folder: Path) -> Cost:
    started_s = time.monotonic()
    child = subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    peak_mib = usage.ru_maxrss >> (20 if sys.platform == "darwin" else 10)
    return Cost(time.monotonic() - started_s, usage.ru_utime + usage.ru_stime, peak_mib)


def run_job(folder: Path) -> Cost:
    shutil.rmtree(folder / "data", ignore_errors=True)
    measure([*RSQLDB, "produce", "user_info_topic", "users.jsonl", "--data", "data"], folder)
    measure([*RSQLDB, "produce", "ticket_purchase_topic", "purchases.jsonl", "--data", "data"], folder)
    return measure([*RSQLDB, "run", str(JOB), "--data", "data"], folder)


def race(purchases: int, users: int, rounds: int) -> tuple[Cost, Cost]:
    """The best round of each, after a check that both wrote the same."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        measure([sys.executable, "-c", GENERATE, str(purchases), str(users)], folder)
        costs = [(run_job(folder), measure([sys.executable, "-c", PLAIN], folder)) for _ in range(rounds)]
        with (folder / "ours.jsonl").open("wb") as file:
            subprocess.run(
                [*RSQLDB, "consume", "purchase_detail_sink", "--data", "data"], cwd=folder, stdout=file, check=True
            )
        if not filecmp.cmp(folder / "ours.jsonl", folder / "plain.jsonl", shallow=False):
            sys.exit("the job and the plain script wrote different rows")
    ours, plain = map(min, zip(*costs, strict=True))
    print(f"{purchases:>10,} purchases   rsqldb {ours}   plain Polars {plain}")
    return ours, plain


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--purchases", type=int, default=5_000_000)
    parser.add_argument("--users", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    fifth, _ = race(given.purchases // 5, given.users, given.rounds)
    ours, plain = race(given.purchases, given.users, given.rounds)
    figures = [
        ("time against plain Polars", ours.seconds / plain.seconds, MAX_TIME_RATIO),
        ("peak MiB", ours.peak_mib, MAX_PEAK_MIB),
        ("peak against a fifth of the purchases", ours.peak_mib / fifth.peak_mib, MAX_PEAK_RATIO),
    ]
    for name, value, most in figures:
        print(f"{name:38} {value:7.2f}   target: at most {most}{'' if value <= most else '   MISSED'}")
    return int(any(value > most for _, value, most in figures))


if __name__ == "__main__":
    sys.exit(main())
