"""Timing whole processes, less their start-up."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from suite import QUERIES, command

WARM_UP = "q4"
"""It brings the libraries and the events into the file cache, as Flink's warm-up does for Flink."""


class Cost(NamedTuple):
    seconds: float
    peak_mib: int


def process_cost(call: list[str]) -> Cost:
    started = time.monotonic()
    child = subprocess.Popen(call)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(call)}")
    return Cost(time.monotonic() - started, usage.ru_maxrss // 1024)


def discarded(query: str) -> str:
    return f"CREATE TABLE discard WITH ('connector' = 'blackhole') AS {query};"


class Stopwatch:
    """Runs scripts over the Nexmark tables in a new data folder, so with checkpoints."""

    def __init__(self, data: Path) -> None:
        self._data = data
        self._run(discarded(QUERIES[WARM_UP]))
        self._start_up_s = min(self._run("").seconds for _ in range(3))

    def measure(self, sql: str, *settings: str) -> Cost:
        cost = self._run(sql, *settings)
        return Cost(max(cost.seconds - self._start_up_s, 0.01), cost.peak_mib)

    def _run(self, sql: str, *settings: str) -> Cost:
        with tempfile.TemporaryDirectory() as scratch:
            options = [part for setting in settings for part in ("--set", setting)]
            return process_cost([*command(sql, self._data, Path(scratch)), "--data", f"{scratch}/db", *options])
