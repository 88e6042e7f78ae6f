#!/usr/bin/env python3
"""Jobs on Ray: the heavy Nexmark queries on one worker and on two, the pause of a rescale, and an estimate for many.

Each worker has one core. The job's own process, which serves the topics, and Ray share the workers' cores, so two
workers have exactly twice the machine of one. Ray runs in a network namespace that has only loopback.
"""

import sys
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parent.parent), str(Path(__file__).parent / "nexmark")]

from tools.brokers import namespace

namespace.enter()  # Before any import starts a thread.

# ruff: noqa: E402
import argparse
import os
import re
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice

from measuring import discarded
from suite import HERE, QUERIES, TABLES

from rsqldb.common.listener import SessionListener
from rsqldb.jobs.parallelism import scaling_of
from rsqldb.session import executor
from rsqldb.session.database import Database
from rsqldb.session.script import Script
from rsqldb.session.session import Session
from rsqldb_engine.cluster.rescale import Rescaler
from rsqldb_engine.runtime.options import JobOptions
from rsqldb_engine.runtime.report import JobReport
from rsqldb_storage.messages import Messages, Values
from rsqldb_storage.settings import TopicConfig
from tests.cluster import ray_nodes

HEAVY = ("q4", "q9", "q16", "q19")
TARGET = 1.5
SHARDS = 4
LINES_A_WRITE = 5_000
LINK_BYTES_PER_S = 1.25e9
"""Ten gigabits, for the estimate."""
CORES = sorted(os.sched_getaffinity(0))[:2]


@dataclass(frozen=True)
class Measure:
    seconds: float
    messages: int
    input_bytes: int
    shuffled_bytes: int
    workers_s: float
    """Processor time, as is the leader's."""
    leader_s: float
    skew: float


class Quiet(SessionListener):
    def on_notice(self, text: str) -> None:
        return

    def on_warning(self, text: str) -> None:
        print(text, file=sys.stderr)


class Bench:
    """A database with the events in its topics. Its jobs are driven by hand, to leave out the start of workers."""

    def __init__(self, database: Database, data: Path, ray_process: int) -> None:
        self._database, self._ray_process = database, ray_process
        self._session = Session(database, Quiet(), "catch-up", {"ray.address": f"127.0.0.1:{ray_nodes.PORT}"})
        self._sizes = {topic: self._load(topic, data / f"{topic}.jsonl") for topic in ("auction", "bid")}
        self._execute(re.sub(r"WITH \('connector'.*?\)", "", TABLES))

    def measure(self, name: str, workers: int) -> Measure:
        pin([os.getpid(), *descendants(self._ray_process)], CORES)
        with self._job(name, workers) as job, job.open(threaded=True) as run:
            self._pin(before := run.report())
            began_s, leader_s = time.perf_counter(), time.process_time()
            while not run.finished:
                run.step()
            run.checkpoint()
            seconds, leader_s, report = time.perf_counter() - began_s, time.process_time() - leader_s, run.report()
        return Measure(
            seconds,
            messages=sum(source.messages for source in report.sources),
            input_bytes=sum(self._sizes[source.name] for source in report.sources),
            shuffled_bytes=sum(worker.bytes_sent for worker in report.workers),
            workers_s=sum(w.processor_s for w in report.workers) - sum(w.processor_s for w in before.workers),
            leader_s=leader_s,
            skew=report.skew or 1,
        )

    def pauses(self, name: str) -> Iterator[tuple[float, ...]]:
        """As the state doubles: its bytes, and the seconds of standstill from one worker to two, and back."""
        pin([os.getpid(), *descendants(self._ray_process)], CORES)
        with self._job(name, 1) as job:
            run, last_bytes, is_over = job.open(threaded=True), 0, False
            while not is_over:
                run.step()
                state_bytes, is_over = sum(node.state_bytes for node in run.report().nodes), run.finished
                if state_bytes >= 3 * last_bytes or is_over:
                    seconds = []
                    for workers in (2, 1):
                        job.aim(self._scaling._replace(workers=workers))
                        began_s = time.perf_counter()
                        with run:
                            run.checkpoint()
                        run = job.open(threaded=True)
                        seconds.append(time.perf_counter() - began_s)
                    yield (last_bytes := state_bytes), *seconds
            run.close()

    @contextmanager
    def _job(self, name: str, workers: int) -> Iterator[Rescaler]:
        database, jobs = self._database, self._database.jobs
        self._execute(f"SET 'parallelism' = {workers}; {discarded(QUERIES[name])}")
        record = jobs.records["discard"]
        self._scaling = scaling_of(
            record, partial(database.connector_factory, self._session.settings), database.store.config
        )
        build, storage = partial(jobs.topology, record), database.job_storage()
        job = Rescaler(
            record.name, build, JobOptions("drain"), self._scaling, database.rejects, storage, threading.Event()
        )
        with closing(job):
            yield job
        self._execute("DROP JOB discard; DROP TABLE discard")

    def _execute(self, sql: str) -> None:
        executor.execute(self._session, Script(sql, start=False))

    def _load(self, topic: str, path: Path) -> int:
        store = self._database.store
        store.create_topic(topic, TopicConfig(shards=SHARDS))
        with path.open("rb") as lines:
            while chunk := b"".join(islice(lines, LINES_A_WRITE)):
                store.write(topic, Messages(Values.from_lines(chunk)), flush=False)
        store.flush()
        return path.stat().st_size

    def _pin(self, report: JobReport) -> None:
        pin([os.getpid(), *descendants(self._ray_process)], CORES[: len(report.workers)])
        for worker, core in zip(report.workers, CORES, strict=False):
            pin([int(worker.place.rpartition(" ")[2])], [core])


def descendants(process: int) -> list[int]:
    children = []
    for file in Path(f"/proc/{process}/task").glob("*/children"):
        with suppress(OSError):
            children += map(int, file.read_text().split())
    return [process, *(each for child in children for each in descendants(child))]


def pin(processes: list[int], cores: list[int]) -> None:
    for process in processes:
        with suppress(OSError):
            for thread in Path(f"/proc/{process}/task").iterdir():
                with suppress(OSError):
                    os.sched_setaffinity(int(thread.name), cores)


@contextmanager
def ray_node(folder: Path) -> Iterator[int]:
    os.environ |= ray_nodes.QUIET
    command, log = ray_nodes.start_command("127.0.0.1", 2, folder, folder / "ray"), folder / "ray.log"
    env = os.environ | {"HOME": str(folder), "TMPDIR": str(folder), "POLARS_MAX_THREADS": "1"}
    with log.open("w") as output, subprocess.Popen(command, env=env, stdout=output, stderr=output) as node:
        try:
            while "Ray runtime started" not in log.read_text():
                if node.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            yield node.pid
        finally:
            if ray := sys.modules.get("ray"):
                ray.shutdown()
            for process in descendants(node.pid):
                with suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)


def print_speeds(bench: Bench, names: list[str], rounds: int) -> dict[str, Measure]:
    print("| query | one worker s | two s | ratio | CPU s, one | two | skew | target ratio |\n|---|" + "--:|" * 7)
    measures = {}
    for name in names:
        trials = [[bench.measure(name, workers) for workers in (1, 2)] for _ in range(rounds)]
        one, two = (min(each, key=lambda measure: measure.seconds) for each in zip(*trials, strict=True))
        ratio, measures[name] = one.seconds / two.seconds, two
        figures = [one.seconds, two.seconds, ratio, *(each.workers_s + each.leader_s for each in (one, two)), two.skew]
        verdict = f"{TARGET}{'' if ratio >= TARGET else ' MISSED'}"
        print(f"| {name} | {' | '.join(f'{figure:.2f}' for figure in figures)} | {verdict} |")
    return measures


def print_estimates(measures: dict[str, Measure]) -> None:
    print(
        "\nOn paper, in million messages a second, with even keys, a core of its own for the leader, and 10 Gbit/s:\n"
    )
    print("| query | shuffled bytes a message | worker µs | leader µs | 10 workers | limit | 100 workers | limit |")
    print("|---|--:|--:|--:|--:|---|--:|---|")
    for name, two in measures.items():
        costs = [two.shuffled_bytes, two.workers_s * 1e6, two.leader_s * 1e6]
        cells = [f"{cost / two.messages:.2f}" for cost in costs]
        for workers in (10, 100):
            seconds, limit = max(limits(two, workers))
            cells += [f"{two.messages / seconds / 1e6:.1f}", limit]
        print(f"| {name} | {' | '.join(cells)} |")


def limits(two: Measure, workers: int) -> list[tuple[float, str]]:
    """Two workers send half their rows, and n all but one in n. The leader's work goes by the bytes that pass it."""
    shuffled = two.shuffled_bytes * 2 * (workers - 1) / workers
    growth = (two.input_bytes + 2 * shuffled) / (two.input_bytes + 2 * two.shuffled_bytes)
    return [
        (two.workers_s / workers, "workers"),
        (two.leader_s * growth, "leader's core"),
        ((two.input_bytes + shuffled) / LINK_BYTES_PER_S, "leader's link"),
    ]


def print_pauses(bench: Bench) -> None:
    print("\n| q19's state, MiB | pause from one worker to two, s | and back, s |\n|--:|--:|--:|")
    for state_bytes, out_s, back_s in bench.pauses("q19"):
        print(f"| {state_bytes / 2**20:.0f} | {out_s:.2f} | {back_s:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("queries", nargs="*", default=list(HEAVY))
    parser.add_argument("--events", type=int, default=2_000_000)
    parser.add_argument("--data", type=Path, help="what nexmark/generate.py has written, in place of --events")
    parser.add_argument("--rounds", type=int, default=1, help="of which the fastest counts")
    parser.add_argument("--no-pauses", action="store_true")
    given = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    with tempfile.TemporaryDirectory(prefix="ray") as scratch, ray_node(folder := Path(scratch)) as ray_process:
        if given.data is None:
            subprocess.run([sys.executable, HERE / "generate.py", folder / "events", str(given.events)], check=True)
        with Database(folder / "db") as database:
            bench = Bench(database, given.data or folder / "events", ray_process)
            print_estimates(print_speeds(bench, given.queries, given.rounds))
            if not given.no_pauses:
                print_pauses(bench)


if __name__ == "__main__":
    main()
