"""Each guide's commands run in an empty folder, and print what the guide shows.

The `sh` blocks of a guide run in one shell. A `text` block right after one is its standard output, in which `...`
stands for any text.
"""

import doctest
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests.isolation import skip_or_fail
from tools.databases import MissingDatabaseError, postgres_program

GUIDES = Path(__file__).parent.parent / "docs" / "guides"
WITH_A_TEST_OF_THEIR_OWN = {"dashboard", "kafka", "postgresql", "production"}
STEP = re.compile(r"^```sh\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)
END_OF_STEP = "=== end of step ==="


def follow(name, folder, replacements=None):
    """`replacements` puts the test's addresses and logins in place of the guide's."""
    text = (GUIDES / f"{name}.md").read_text("utf-8")
    if replacements:
        text = re.sub("|".join(map(re.escape, replacements)), lambda found: str(replacements[found[0]]), text)
    steps = STEP.findall(text)
    assert any(shown for _, shown in steps)
    script = "".join(f"{commands}echo '{END_OF_STEP}'\n" for commands, _ in steps)
    printed = run_shell(script, folder).split(f"{END_OF_STEP}\n")[:-1]
    for (commands, shown), output in zip(steps, printed, strict=True):
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        assert not shown or doctest.OutputChecker().check_output(shown, output, flags), f"{commands}\n{output}"


def run_shell(script, folder):
    (folder / "empty").mkdir()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
        shell = subprocess.Popen(
            ["bash", "-e", "-o", "pipefail", "-c", script],
            cwd=folder / "empty",
            env={**os.environ, "PATH": path},
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            start_new_session=True,
        )
    try:
        assert shell.wait(300) == 0, (folder / "out").read_text() + (folder / "err").read_text()
    finally:
        with suppress(ProcessLookupError):  # A guide that fails leaves its server running.
            os.killpg(shell.pid, signal.SIGKILL)
    return (folder / "out").read_text()


@pytest.fixture
def free_port():
    """While a socket is bound to a port, Linux gives that port only to a server that sets SO_REUSEADDR."""

    def reserve():
        reservation = stack.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        return reservation.getsockname()[1]

    with ExitStack() as stack:
        yield reserve


@pytest.fixture
def psql():
    try:
        postgres_program("psql")
    except MissingDatabaseError as error:
        skip_or_fail(str(error))


@pytest.mark.parametrize("name", sorted({page.stem for page in GUIDES.glob("*.md")} - WITH_A_TEST_OF_THEIR_OWN))
def test_a_guide_that_needs_no_server(name, tmp_path):
    follow(name, tmp_path)


def test_dashboard(tmp_path, free_port, psql):
    follow("dashboard", tmp_path, {"8080": free_port(), "5433": free_port()})


def test_production(tmp_path, free_port):
    follow("production", tmp_path, {"8080": free_port()})


def test_postgresql(tmp_path, postgres, psql):
    login = {"PGUSER=postgres": f"PGUSER={postgres.user}", "change-me": postgres.password}
    follow("postgresql", tmp_path, {"5432": postgres.port, **login})


def test_kafka(tmp_path, kafka):
    follow("kafka", tmp_path, {"localhost:9092": kafka.address})
