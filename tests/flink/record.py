"""Runs the suites on Flink 2.3, and records its answers in `answers/`. It asks only what has no answer yet.

usage: FLINK_HOME=FOLDER python -m tests.flink.record [SUITE ...]

FOLDER/lib holds Flink's jars: an unpacked release, or the `pyflink` folder of PyPI's apache-flink-libraries.
It needs a JDK 17.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from tests.flink import expressions, queries
from tests.flink.suites import ExpressionSuite

EXPRESSIONS_PER_JOB = 128
SETTINGS = {
    "parallelism.default": "1",
    "restart-strategy.type": "none",
    **dict.fromkeys(("rest.bind-address", "rest.address", "jobmanager.bind-host"), "127.0.0.1"),
    **dict.fromkeys(("taskmanager.bind-host", "taskmanager.host"), "127.0.0.1"),
}


@contextmanager
def flink(home, folder):
    """A function that answers a query, given the settings and the statements that come before it."""
    (folder / "hosts").write_text(f"127.0.0.1 localhost {socket.gethostname()}\n")
    flags = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx1g", "-Dfile.encoding=UTF-8", "-Duser.timezone=UTC"]
    flags += ["-Duser.language=en", "-Duser.country=US", f"-Djdk.net.hosts.file={folder / 'hosts'}"]
    flags += [f"-Djava.io.tmpdir={folder}", "-Dlog4j2.level=OFF"]
    command = ["java", *flags, "-cp", f"{home}/lib/*", str(Path(__file__).with_name("Oracle.java"))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8") as process:

        def ask(setup, sql, run=True):
            print(json.dumps({"setup": setup, "sql": sql, "run": run}), file=process.stdin, flush=True)
            answer = json.loads(process.stdout.readline() or sys.exit("Flink has ended; see its error above"))
            return {"error": answer["error"].splitlines()[0][:160]} if "error" in answer else answer

        yield ask


def expression_answers(ask, items):
    """Many expressions share a job, as jobs are slow to start. Where one fails, halving finds it."""
    sql = f"SELECT {', '.join(f'{item} AS e{n}' for n, item in enumerate(items))} FROM t"
    if "error" not in (answer := ask(sql)):
        columns = zip(items, answer["types"], zip(*answer["rows"], strict=True), strict=True)
        return {item: {"type": type_, "values": values} for item, type_, values in columns}
    if len(items) == 1:
        return {items[0]: answer}
    return expression_answers(ask, items[: len(items) // 2]) | expression_answers(ask, items[len(items) // 2 :])


def record(ask, suite, folder):
    setup = {"settings": SETTINGS | {"table.local-time-zone": suite.zone}, "statements": suite.statements(folder)}
    ask, answers = partial(ask, setup), suite.recorded()
    new = [item for item in suite.items if item not in answers]
    if isinstance(suite, ExpressionSuite):
        checked = {item: ask(f"SELECT {item} FROM t", run=False) for item in new}
        answers |= {item: answer for item, answer in checked.items() if "error" in answer}
        valid = [item for item in new if item not in answers]
        for start in range(0, len(valid), EXPRESSIONS_PER_JOB):
            answers |= expression_answers(ask, valid[start : start + EXPRESSIONS_PER_JOB])
    else:
        answers |= {item: ask(item) for item in new}
    suite.record(answers)
    print(f"{suite.name}: {len(new)} new answers, {sum('error' in answers[item] for item in new)} errors", flush=True)


def main(names):
    suites = {suite.name: suite for suite in (*expressions.SUITES, *queries.SUITES)}
    if "FLINK_HOME" not in os.environ or not suites.keys() >= set(names):
        sys.exit(f"{__doc__}\nThe suites are {', '.join(suites)}.")
    with tempfile.TemporaryDirectory() as folder, flink(os.environ["FLINK_HOME"], Path(folder)) as ask:
        for name in names or suites:
            record(ask, suites[name], Path(folder))


if __name__ == "__main__":
    main(sys.argv[1:])
