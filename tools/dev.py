#!/usr/bin/env python3
"""Sets up `.venv` in the checkout, where need be, and then does one thing. It needs nothing but Python 3.11 or later.

usage: dev.py demo             print the result of the ticket job
       dev.py test [ARGUMENT]  run the tests; arguments go to pytest
       dev.py lint             run ruff, mypy and import-linter
"""

import hashlib
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / "bin"
VERSIONS = ROOT / "tools" / "constraints.txt"


def run(program: str, *arguments: str | Path, folder: Path = ROOT) -> None:
    path = f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"
    if status := subprocess.call([PROGRAMS / program, *arguments], cwd=folder, env=os.environ | {"PATH": path}):
        sys.exit(status)


def set_up(extras: str = "") -> None:
    inputs = [ROOT / "pyproject.toml", VERSIONS]
    wanted = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()
    stamp = ENVIRONMENT / f"installed{extras}"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing into {ENVIRONMENT} ...", file=sys.stderr, flush=True)
    if not (PROGRAMS / "pip").exists():
        venv.create(ENVIRONMENT, with_pip=True, symlinks=True)
    run("python", "-m", "pip", "install", "--quiet", "--constraint", VERSIONS, "--editable", f".{extras}")
    stamp.write_text(wanted)


def demo() -> None:
    set_up()
    with tempfile.TemporaryDirectory() as data:
        for command in (
            "produce user_info_topic users.jsonl",
            "produce ticket_purchase_topic purchases.jsonl",
            "run tickets.sql",
            "consume purchase_detail_sink",
        ):
            print(f"$ rsqldb {command} --data DIR", file=sys.stderr, flush=True)
            run("rsqldb", *command.split(), "--data", data, folder=ROOT / "samples" / "tickets")


def test(*arguments: str) -> None:
    set_up("[dev]")
    # Tests start hundreds of processes, which would each compile the source where Python may not write its cache.
    run("python", "-m", "compileall", "-q", "cli", "server", "rsqldb", "engine", "storage")
    run("pytest", "--quiet", "--numprocesses", "auto", "--dist", "loadgroup", "--no-loadscope-reorder", *arguments)


def lint() -> None:
    set_up("[dev]")
    run("ruff", "check", ".")
    run("ruff", "format", "--check", ".")
    run("mypy")
    run("lint-imports")


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("RSQLDB needs Python 3.11 or later")
    if sys.argv[1:] == ["demo"]:
        demo()
    elif sys.argv[1:] == ["lint"]:
        lint()
    elif sys.argv[1:2] == ["test"]:
        test(*sys.argv[2:])
    else:
        print(__doc__, file=sys.stderr)
        sys.exit(2)
