#!/usr/bin/env python3
"""Time the Nexmark queries on `rsqldb run` and on Flink, one after the other, and print the ratios.

Both read the same JSON files, checkpoint to disk and write to a blackhole. Neither is charged for its start-up:
our time is the whole process, less that of a run with no query. FLINK_PYTHON has apache-flink installed.

usage: race.py DATA_DIR FLINK_PYTHON rocksdb|hashmap [qN ...]
"""

import json
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean

from measuring import Stopwatch, discarded
from suite import HERE, QUERIES


def flink_seconds(data: Path, flink_python: str, backend: str, names: list[str]) -> dict[str, float | None]:
    """None for a query that Flink refuses."""
    lines = subprocess.check_output([flink_python, HERE / "flink.py", data, backend, *names], text=True)
    return {peer["query"]: peer.get("seconds") for peer in map(json.loads, lines.splitlines())}


def main(data: Path, flink_python: str, backend: str, names: list[str]) -> None:
    flink, stopwatch = flink_seconds(data, flink_python, backend, names), Stopwatch(data)
    ratios = {}
    print("query  rsqldb s   MiB   Flink s   ratio")
    for name, theirs in flink.items():
        seconds, peak = stopwatch.measure(discarded(QUERIES[name]))
        if theirs:
            ratios[name] = theirs / seconds
        beside = f"{theirs:9.2f} {ratios[name]:7.1f}" if theirs else "  refused"
        print(f"{name:5} {seconds:9.2f} {peak:5} {beside}", flush=True)
    worst = min(ratios, key=ratios.__getitem__)
    print(f"geometric mean {geometric_mean(ratios.values()):.1f}, worst {ratios[worst]:.1f} ({worst})")


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve(), sys.argv[2], sys.argv[3], sys.argv[4:])
