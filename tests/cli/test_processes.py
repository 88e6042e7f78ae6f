"""What only a real process shows: signals, pipes, terminals, locks and installing."""

import json
import os
import pty
import shutil
import signal
import site
import subprocess
import sys
import venv
from pathlib import Path

from tests.cli.command import COMMAND, SAMPLES, Outcome, signal_another_thread
from tests.cli.test_jobs import COPY, DETAILS, rows

ENDLESS = "CREATE TABLE g (v INT) WITH ('connector' = 'datagen', 'number-of-rows' = '999999999');"


def read_until(stream, words):
    seen = ""
    while words not in seen:
        line = stream.readline()
        assert line, seen
        seen += line
    return seen


def test_help_imports_no_polars():
    done = subprocess.run([sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True)
    assert "produce" in done.stdout
    assert not {"polars", "sqlglot", "numpy"} & {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


def test_following_outlives_a_failing_job_holds_the_folder_and_stops_on_a_signal(rsqldb):
    rsqldb.produce("t", *rows(1, 0))
    failing = "SET 'on-error' = 'fail'; CREATE TABLE bad AS SELECT 1 / v AS x FROM t; RESET;"
    tables, copy = COPY.split("INSERT")
    feed = "CREATE TABLE g (v INT) WITH ('connector' = 'datagen', 'rows-per-second' = '20');"
    script = (
        f"{tables} {failing} INSERT {copy} {feed} INSERT INTO t SELECT 'late', v FROM g; SELECT k FROM o EMIT CHANGES"
    )
    (rsqldb.folder / "follow.sql").write_text(script)
    with rsqldb.spawn("run", "follow.sql", "--data", "d", "--follow", "--format", "jsonl") as process:
        try:
            read_until(process.stdout, "late")
            second = rsqldb("consume", "o", "--data", "d")
        finally:
            process.send_signal(signal.SIGTERM)
        _, err = process.communicate()
    assert second.rows
    assert process.returncode == 1
    assert "job bad failed" in err
    assert "job o stopped" in err
    assert "Traceback" not in err
    assert rsqldb.kept(COPY).status == 0
    assert rsqldb.consume("o") == rsqldb.consume("t")


def test_a_closed_pipe_is_quiet(rsqldb):
    (rsqldb.folder / "endless.sql").write_text(f"{ENDLESS} SELECT * FROM g")
    with rsqldb.spawn("run", "endless.sql", "--format", "csv") as process:
        assert process.stdout.readline() == "v\n"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 0)


def test_long_work_shows_progress_on_a_terminal_and_ctrl_c_is_quiet(rsqldb):
    (rsqldb.folder / "endless.sql").write_text(f"{ENDLESS} SELECT MAX(v) FROM g")
    ours, theirs = pty.openpty()
    with rsqldb.spawn("run", "endless.sql", stderr=theirs) as process:
        seen = b""
        try:
            while b" read, " not in seen and process.poll() is None:
                seen += os.read(ours, 1000)
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.stdout.read(), process.wait()) == ("", 130)
    os.write(theirs, b"end")
    seen += os.read(ours, 100_000)
    os.close(ours), os.close(theirs)
    assert b"the query" in seen
    assert b"\n" not in seen


def test_produce_and_consume_do_not_load_numba(tmp_path):
    for command in ("produce", "consume"):
        call = [sys.executable, "-X", "importtime", *COMMAND[1:], command, "t", "--data", tmp_path / "d"]
        done = subprocess.run(call, input='{"a": 1}\n', capture_output=True, text=True, check=True)
        assert "numba" not in {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert json.loads(done.stdout) == {"a": 1}


def test_the_wheel_runs_the_ticket_job_outside_the_checkout(tmp_path):
    """Its dependencies are borrowed from this environment, so that nothing is fetched."""
    from hatchling.builders.wheel import WheelBuilder

    [wheel] = WheelBuilder(str(SAMPLES.parent)).build(directory=str(tmp_path), versions=["standard"])
    assert wheel.endswith("-py3-none-any.whl")
    venv.create(tmp_path / "env", with_pip=True)
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/rsqldb"
    work = shutil.copytree(SAMPLES / "tickets", tmp_path / "work")

    def call(*arguments, stdin=""):
        done = subprocess.run(arguments, cwd=work, input=stdin, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    call(python, "-m", "pip", "install", "--no-deps", "--no-index", wheel)
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    assert Path(call(python, "-c", "import rsqldb; print(rsqldb.__file__)").strip()).is_relative_to(packages)
    call(command, "produce", "user_info_topic", "users.jsonl", "--data", "d")
    call(command, "produce", "ticket_purchase_topic", "purchases.jsonl", "--data", "d")
    call(command, "run", "tickets.sql", "--data", "d")
    more = '{"ticket_id": "t6", "user_id": "u2", "event_time": 6}'
    call(command, "produce", "ticket_purchase_topic", "--data", "d", stdin=more)
    call(command, "run", "tickets.sql", "--data", "d")
    printed = call(command, "consume", "purchase_detail_sink", "--data", "d")
    assert Outcome(0, printed, "").rows == [*DETAILS, ("t6", "Bodil", 6)]


def test_a_signal_that_another_thread_takes_ends_the_command(rsqldb):
    rsqldb.produce("t", *rows(1))
    with rsqldb.spawn("consume", "t", "--data", "d", "--follow") as process:
        try:
            process.stdout.readline()
            signal_another_thread(process, signal.SIGTERM)
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_a_signal_that_another_thread_takes_ends_a_piped_shell(rsqldb):
    with rsqldb.spawn("shell", "--format", "csv", stdin=subprocess.PIPE) as process:
        try:
            print("CREATE TABLE t (v INT); SELECT COUNT(*) FROM t EMIT CHANGES;", file=process.stdin, flush=True)
            read_until(process.stdout, "0")
            signal_another_thread(process, signal.SIGTERM)
            assert process.wait(60) == 130
        finally:
            process.kill()


def test_warnings_that_nobody_reads_hold_up_nothing(rsqldb):
    (rsqldb.folder / "bad.sql").write_text("SELECT 6 / v AS x FROM (VALUES (0), (2)) AS t (v)")
    with rsqldb.spawn("run", "bad.sql", "--format", "csv") as process:
        process.stderr.close()
        assert (process.stdout.read(), process.wait()) == ("x\n3\n", 0)


def test_a_full_disk_under_an_endless_result_is_a_fault(rsqldb):
    script = "CREATE TABLE t (v INT); INSERT INTO t VALUES (1); SELECT * FROM t EMIT CHANGES"
    (rsqldb.folder / "follow.sql").write_text(script)
    with Path("/dev/full").open("w") as full, rsqldb.spawn("run", "follow.sql", "--follow", stdout=full) as process:
        assert process.stderr.read() == "error: cannot write to standard output: No space left on device\n"
    assert process.returncode == 1
