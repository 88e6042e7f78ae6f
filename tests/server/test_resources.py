"""A real server's memory under heavy clients, and its way out of a disk that is really full."""

import re
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa
import pytest

from tests.isolation import skip_or_fail
from tests.server.http.test_limits import arrow
from tests.server.serving import Process, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc and tmpfs")

ROWS = b'{"s": "%b"}\n' % (b"x" * 200) * 100_000


def growth_mib(server, action):
    """How far the server's peak memory rises above its present use."""
    folder = Path(f"/proc/{server.process.pid}")

    def mib(field):
        return int(re.search(rf"{field}:\s+(\d+)", (folder / "status").read_text())[1]) >> 10

    (folder / "clear_refs").write_text("5")  # Resets the peak.
    before = mib("VmRSS")
    action()
    return mib("VmHWM") - before


def test_no_body_reply_or_stalled_client_takes_much_memory(tmp_path):
    with Process(tmp_path) as server, ExitStack() as clients:
        server.submit("CREATE TABLE t (s STRING)")
        for _ in range(9):
            server.post("/topics/t/messages", ROWS)
        assert server.query("SELECT COUNT(s) FROM t") == [(900_000,)]
        five_gb = arrow(pa.concat_tables([pa.table({"s": pa.repeat("x" * 1000, 10_000)})] * 50))
        five_gb = five_gb[:-8] + five_gb[8 + int.from_bytes(five_gb[4:8], "little") : -8] * 9  # Its batches again.

        def read_all():
            with server.http.stream("POST", "/api/v1/query", content="SELECT * FROM t") as reply:
                assert sum(map(len, reply.iter_bytes())) > 180_000_000

        def stall():
            for _ in range(10):
                client = clients.enter_context(socket.create_connection(("127.0.0.1", server.http.base_url.port)))
                client.sendall(b"POST /api/v1/streams HTTP/1.1\r\nHost: localhost\r\nContent-Length: 15\r\n\r\n")
                client.sendall(b"SELECT * FROM t")
            seen = [[]]

            def are_waiting():
                seen.append([row for row in server.query("SELECT * FROM sys.queries") if row[-1] == "SELECT * FROM t"])
                before, now = ([row[3] for row in rows] for rows in seen[-2:])
                return len(now) == 10 and min(now) > 20_000 and now == before

            until(are_waiting)

        assert growth_mib(server, lambda: server.post("/topics/u/messages", five_gb, 413)) < 100
        assert growth_mib(server, lambda: server.post("/topics/u/messages", b"\n" * 60_000_000, 413)) < 200
        assert growth_mib(server, read_all) < 400
        assert growth_mib(server, stall) < 900


@pytest.fixture
def small_disk(tmp_path):
    """A tmpfs of 50 MiB in a mount namespace of its own. Gives the words that run a command there."""
    (tmp_path / "d").mkdir()
    script = 'mount -t tmpfs -o size=50m tmpfs "$0" && echo mounted && exec cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path / "d"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            skip_or_fail("this test needs user and mount namespaces")
        yield ["nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials", f"--wdns={tmp_path}"]


def test_on_a_full_disk_a_job_and_its_topic_can_be_dropped_and_writes_go_on(tmp_path, small_disk):
    piece, kept = ROWS[: len(ROWS) // 200], 0
    with Process(tmp_path, prefix=small_disk) as server:
        server.submit("""
            CREATE TABLE kept (s STRING); CREATE TABLE big (s STRING);
            CREATE TABLE counted AS SELECT COUNT(*) AS n FROM big
        """)
        while server.http.post("/api/v1/topics/big/messages", content=piece).is_success:
            kept += 500 * server.http.post("/api/v1/topics/kept/messages", content=piece).is_success
    with Process(tmp_path, prefix=small_disk) as server:
        while (reply := server.http.post("/api/v1/topics/big/messages", content=piece)).is_success:
            pass  # The start may have freed a little.
        assert "writes are refused" in reply.text
        server.submit("DROP JOB counted; DROP TABLE big; DROP TOPIC big")
        server.post("/topics/kept/messages", ROWS[: len(ROWS) // 2])
        assert server.http.get("/health/ready").is_success
        assert server.query("SELECT COUNT(s) FROM kept") == [(kept + 50_000,)]
