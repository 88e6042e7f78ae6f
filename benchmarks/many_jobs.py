"""A server with many jobs: what one message costs, and whether a long trickle levels off. Linux only.

    python benchmarks/many_jobs.py cost [--jobs 500]
    python benchmarks/many_jobs.py soak [--jobs 20] [--minutes 30]

`cost` compares the server's CPU time for a message that every job reads with that of a tenth as many jobs. `soak` sends
50 messages a second, and compares the last quarter of the run with the second.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

import httpx

MESSAGES = 5
TRICKLE_INTERVAL_S = 0.1
SAMPLES = 40
MAX_GROWTH = 1.1

KEPT_BRIEFLY = "WITH ('retention.time' = '1 min')"
EVENTS = f"""CREATE TOPIC events {KEPT_BRIEFLY};
    CREATE TABLE events (k INT, v INT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts - INTERVAL '1' SECOND);"""
BOUNDED_QUERIES = (
    "SELECT k, v FROM events WHERE v > {n}",
    "SELECT k, SUM(v + {n}) AS v FROM events GROUP BY k",
    "SELECT k, SUM(v + {n}) AS v FROM events GROUP BY k, HOP(ts, INTERVAL '5' SECOND, INTERVAL '20' SECOND)",
    "SELECT a.k, b.v + {n} AS v FROM events a JOIN events b ON a.k = b.k "
    "AND b.ts BETWEEN a.ts AND a.ts + INTERVAL '1' SECOND",
)


class Sample(NamedTuple):
    memory_mib: float
    threads: float
    disk_mib: float


class Server:
    def __init__(self, pid: int, http: httpx.Client, folder: Path) -> None:
        self._pid, self._http, self._folder = pid, http, folder

    def run(self, sql: str) -> None:
        self._http.post("/api/v1/scripts?wait=true", content=sql).raise_for_status()

    def add_jobs(self, queries: list[str]) -> None:
        self.run(EVENTS)
        for n, query in enumerate(queries):
            sink = f"CREATE TOPIC out{n} {KEPT_BRIEFLY}; CREATE TABLE out{n} (k INT, v BIGINT);"
            self.run(f"{sink} INSERT INTO out{n} {query.format(n=n)}")

    def produce(self, count: int) -> None:
        now_ms = time.time_ns() // 1_000_000
        rows = (json.dumps({"k": random.randrange(100), "v": 1000, "ts": now_ms}) + "\n" for _ in range(count))
        self._http.post("/api/v1/topics/events/messages", content="".join(rows)).raise_for_status()

    def cpu_s(self) -> float:
        user, system = Path(f"/proc/{self._pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    def wait_until_idle(self) -> None:
        """For longer than the interval between checkpoints."""
        before_s = -1.0
        while (now_s := self.cpu_s()) - before_s > 0.1:
            before_s = now_s
            time.sleep(1.5)

    def sample(self) -> Sample:
        status = dict(re.findall(r"(\w+):\s+(\d+)", Path(f"/proc/{self._pid}/status").read_text()))
        used = subprocess.run(["du", "-sk", self._folder], capture_output=True, text=True, check=False).stdout
        return Sample(int(status["RssAnon"]) / 1024, int(status["Threads"]), int(used.split()[0]) / 1024)


@contextmanager
def served() -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        log, data = Path(folder, "log"), Path(folder, "data")
        command = [sys.executable, "-m", "rsqldb_cli", "serve", "--port", "0", "--data", str(data)]
        with log.open("w") as errors, subprocess.Popen(command, stderr=errors) as process:
            try:
                while not (url := re.search(r"serving .* at (http\S+)", log.read_text())):
                    if process.poll() is not None:
                        sys.exit(log.read_text())
                    time.sleep(0.1)
                with httpx.Client(base_url=url[1], timeout=600, trust_env=False) as http:
                    yield Server(process.pid, http, data)
            finally:
                process.kill()


def report(what: str, figure: str, target: str, met: bool) -> bool:
    print(f"{what:<36} {figure:<44} {target:<14} {'ok' if met else 'MISSED'}", flush=True)
    return met


def cost(jobs: int) -> list[bool]:
    costs_s, threads = [], []
    for count in (jobs // 10, jobs):
        with served() as server:
            server.add_jobs([BOUNDED_QUERIES[0]] * count)
            marks_s = []
            for _ in range(1 + MESSAGES):  # The first loads the kernels.
                server.produce(1)
                server.wait_until_idle()
                marks_s.append(server.cpu_s())
            costs_s.append((marks_s[-1] - marks_s[0]) / (len(marks_s) - 1))
            threads.append(server.sample().threads)
    ratio, each = costs_s[1] / costs_s[0], (threads[1] - threads[0]) / (jobs - jobs // 10)
    figure = f"{ratio:.1f} ({costs_s[1] * 1000:.0f} ms against {costs_s[0] * 1000:.0f} ms)"
    return [
        report("CPU for a message, at ten times the jobs", figure, "at most 12", ratio <= 12),
        report("threads for each idle job", f"{each:.1f}", "under 4", each < 4),
    ]


def soak(jobs: int, minutes: float) -> list[bool]:
    samples = []
    with served() as server:
        server.add_jobs([BOUNDED_QUERIES[n % len(BOUNDED_QUERIES)] for n in range(jobs)])
        for _ in range(SAMPLES):
            until_s = time.monotonic() + 60 * minutes / SAMPLES
            while time.monotonic() < until_s:
                server.produce(5)
                time.sleep(TRICKLE_INTERVAL_S)
            samples.append(server.sample())
            print("{:6.0f} MiB {:5} threads {:6.0f} MiB on disk".format(*samples[-1]), flush=True)
    results = []
    for name, values in zip(Sample._fields, zip(*samples, strict=True), strict=True):
        pick = max if name == "disk_mib" else median  # The disk is freed a whole segment at a time.
        earlier, last = pick(values[SAMPLES // 4 : SAMPLES // 2]), pick(values[-SAMPLES // 4 :])
        figure = f"{last / earlier:.2f} ({last:.0f} against {earlier:.0f})"
        results.append(report(f"growth of {name}", figure, f"at most {MAX_GROWTH}", last <= MAX_GROWTH * earlier))
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["cost", "soak"])
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--minutes", type=float, default=30)
    options = parser.parse_args()
    results = cost(options.jobs or 500) if options.part == "cost" else soak(options.jobs or 20, options.minutes)
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
