"""Word count and a keyed aggregate, both by the minute, in RStreams, Bytewax and Pathway: file to file, on all cores.

Each is a whole process, start-up included, in a network namespace with only loopback, and all must give the same
result. A rival runs with one worker and with one for each core, and its better time counts. The first run installs each
rival, with uv, in an environment of its own. It needs Linux, `unshare` and `ip`.

usage: python benchmarks/rstreams.py [--records N] [--environments DIR]
"""

import argparse
import compileall
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

import rsqldb_engine
import rsqldb_storage

JOBS = Path(__file__).resolve().with_name("rstreams_jobs")
RIVALS = {"bytewax": ["bytewax==0.21.*", "orjson"], "pathway": ["pathway==0.33.*", "opentelemetry-sdk<1.39"]}
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
WORDS_A_SENTENCE = 8
LEAST_WITH_EXPRESSIONS = 2.5
LEAST_WITH_FUNCTIONS = 1.0


def install(rival: str, environments: Path) -> str:
    python, done = environments / rival / "bin/python", environments / rival / "installed"
    if not done.exists():
        subprocess.run(["uv", "venv", "-q", "--allow-existing", "-p", "3.11", environments / rival], check=True)
        subprocess.run(["uv", "pip", "install", "-q", "--compile-bytecode", "-p", python, *RIVALS[rival]], check=True)
        done.touch()
    return str(python)


def generate(folder: Path, count: int) -> None:
    """So many words, of 10,000 of which a few are common, and so many readings of 1,000 sensors, over half an hour."""
    rng = np.random.default_rng(0)

    def times(rows: int) -> np.ndarray:
        return 1_735_689_600_000 + np.arange(rows) * 1_800_000 // rows

    sentences = count // WORDS_A_SENTENCE
    words = [pl.lit(pl.Series(rng.zipf(1.2, sentences) % 10_000)) for _ in range(WORDS_A_SENTENCE)]
    text = pl.format(" ".join(["word{}"] * WORDS_A_SENTENCE), *words)
    pl.select(text=text, ts=pl.Series(times(sentences))).write_ndjson(folder / "words.jsonl")
    readings = {"key": rng.integers(1000, size=count), "value": rng.integers(-50, 950, size=count), "ts": times(count)}
    pl.DataFrame(readings).with_columns(key=pl.format("sensor-{}", "key")).write_ndjson(folder / "readings.jsonl")


def contenders(workload: str, pythons: dict[str, str]) -> list[tuple[str, int, list[str]]]:
    """Each one's name, workers and command."""
    cores = len(os.sched_getaffinity(0))
    ours = [sys.executable, f"{JOBS}/with_rstreams.py", workload]
    runs = [(way, 1, [*ours, way]) for way in ("expressions", "functions")]
    for workers in sorted({1, cores}):
        launcher = ["bytewax.run"] if workers == 1 else ["bytewax.testing", "--processes", str(workers)]
        runs.append(("bytewax", workers, [pythons["bytewax"], "-m", *launcher, "with_bytewax:flow"]))
        runs.append(("pathway", workers, [pythons["pathway"], f"{JOBS}/with_pathway.py", workload]))
    return runs


def run(command: list[str], folder: Path, workload: str, workers: int, most_s: float | None) -> float | None:
    """Its seconds, or None if it was ended after `most_s`."""
    folder.mkdir()
    variables = {"WORKLOAD": workload, "PATHWAY_THREADS": str(workers), "PYTHONPATH": str(JOBS)}
    variables["PATH"] = f"{Path(command[0]).parent}:{os.environ['PATH']}"  # Bytewax starts its workers as `python`.
    quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    began = time.perf_counter()
    with subprocess.Popen(
        [*ISOLATED, *command], cwd=folder, env=os.environ | variables, process_group=0, **quiet
    ) as job:
        try:
            output, _ = job.communicate(timeout=most_s)
        except subprocess.TimeoutExpired:
            return None
        finally:
            if job.returncode is None:
                os.killpg(job.pid, signal.SIGKILL)
    if job.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{output}")
    return time.perf_counter() - began


def race(workload: str, folder: Path, pythons: dict[str, str]) -> bool:
    best: dict[str, float] = {}
    expected = None
    for name, workers, command in contenders(workload, pythons):
        label = f"{name} on {workers}" if name in RIVALS else f"rstreams, {name}"
        home = folder / f"{workload}-{name}-{workers}"
        if (seconds := run(command, home, workload, workers, most_s=best.get(name))) is None:
            print(f"{workload:9}{label:23} slower", flush=True)
            continue
        result = pl.read_ndjson(home / "out.jsonl").drop("time", "diff", strict=False)
        result = result.select(sorted(result.columns)).sort("key", "minute")
        expected = result if expected is None else expected
        if not result.equals(expected):
            sys.exit(f"{name} gives another result for {workload}")
        best[name] = min(seconds, best.get(name, seconds))
        print(f"{workload:9}{label:23}{seconds:7.2f} s", flush=True)
    ratios = [
        (
            "expressions, the faster rival",
            min(best[rival] for rival in RIVALS) / best["expressions"],
            LEAST_WITH_EXPRESSIONS,
        ),
        ("functions, Bytewax", best["bytewax"] / best["functions"], LEAST_WITH_FUNCTIONS),
    ]
    for label, ratio, least in ratios:
        print(f"{workload:9}{label.replace(',', ' against')}: {ratio:.1f} times as fast (target: at least {least})")
    return all(ratio >= least for _, ratio, least in ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--records", type=int, default=2_000_000, help="words, and readings")
    parser.add_argument("--environments", type=Path, default=Path.home() / ".cache/rsqldb-benchmarks")
    arguments = parser.parse_args()
    pythons = {rival: install(rival, arguments.environments.resolve()) for rival in RIVALS}
    for package in (rsqldb_engine, rsqldb_storage):  # As installing them would.
        compileall.compile_dir(Path(package.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory(prefix="rstreams-") as folder:
        generate(Path(folder), arguments.records)
        met = [race(workload, Path(folder), pythons) for workload in ("words", "readings")]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
