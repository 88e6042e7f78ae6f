"""Runs the `rsqldb` command: in this process, which is quick, or as a process of its own."""

import gc
import io
import json
import logging
import os
import signal
import subprocess
import sys
import time
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from rsqldb_cli.main import main

SAMPLES = Path(__file__).parents[2] / "samples"
COMMAND = [sys.executable, "-m", "rsqldb_cli"]


def signal_another_thread(process, number):
    """Once the main one sleeps. Linux gives a signal for a thread's id to that thread, as it may any after Ctrl-Z."""
    while ") S " not in Path(f"/proc/{process.pid}/stat").read_text():
        time.sleep(0.02)
    _, *threads = Path(f"/proc/{process.pid}/task").iterdir()  # The oldest come first, and last to the end.
    willing = (thread for thread in threads if f"SigBlk:\t{'0' * 16}" in (thread / "status").read_text())
    os.kill(int(next(willing).name), number)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def rows(self):
        assert self.status == 0, self.err
        return [tuple(json.loads(line).values()) for line in self.out.splitlines()]


class Command:
    """Works in a scratch folder, with the data folder `d`."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, *arguments, stdin=b""):
        (self.folder / "stdin").write_bytes(stdin.encode() if isinstance(stdin, str) else stdin)
        out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        with (
            chdir(self.folder),
            (self.folder / "stdin").open() as file,
            patch.multiple(sys, argv=["rsqldb", *map(str, arguments)], stdin=file, stdout=out, stderr=err),
            patch.object(logging.getLogger("rsqldb"), "handlers", []),
        ):
            status = 0
            try:
                main()
            except SystemExit as exit:
                status = exit.code or 0
            finally:
                gc.unfreeze()
                for number, handler in handlers.items():
                    signal.signal(number, handler)
        return Outcome(status, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())

    def run(self, sql, *options):
        (self.folder / "script.sql").write_text(sql, "utf-8")
        return self("run", "script.sql", *options)

    def kept(self, sql, *options):
        return self.run(sql, "--data", "d", "--format", "jsonl", *options)

    def produce(self, topic, *rows):
        outcome = self("produce", topic, "--data", "d", stdin="".join(f"{json.dumps(row)}\n" for row in rows))
        assert outcome.status == 0, outcome.err

    def consume(self, topic):
        return self("consume", topic, "--data", "d").rows

    def spawn(self, *arguments, **options):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        return subprocess.Popen([*COMMAND, *arguments], cwd=self.folder, **streams)
