"""The commands against a server, and servers as processes."""

import json
import signal
import stat
import subprocess
import threading

import httpx

from tests.cli.command import SAMPLES, Command
from tests.server.serving import Process, served, until

JOB = "CREATE TABLE t (v INT); CREATE TABLE o AS SELECT v + ${n} AS v FROM t;"


def test_the_ticket_job_goes_on_exactly_after_kills(tmp_path):
    acknowledged, sent = [], []

    def buy(server):
        try:
            while True:
                sent.append(ticket := str(len(sent)))
                server.produce("ticket_purchase_topic", {"ticket_id": ticket, "user_id": "u", "event_time": 1})
                acknowledged.append(ticket)
        except httpx.TransportError:
            pass

    for round in range(3):
        with Process(tmp_path) as server:
            if round == 0:
                curl = [
                    "curl",
                    "-sS",
                    "--data-binary",
                    f"@{SAMPLES}/tickets/tickets.sql",
                    f"{server.url}/rsqldb/submit",
                ]
                assert json.loads(subprocess.check_output(curl))["success"]
                server.produce("user_info_topic", {"user_id": "u", "user_name": "Ann"})
            if round < 2:
                (buyer := threading.Thread(target=buy, args=[server])).start()
                until(lambda: any(job["rows_written"] > 50 for job in server.get("/jobs")))
                server.process.kill()
                buyer.join()
                continue
            stored = server.query("SELECT ticket_id, 'Ann' AS name FROM ticket_purchase")
            assert server.query("SELECT ticket_id, user_name FROM purchase_detail_sink") == stored
            assert set(acknowledged) <= {ticket for ticket, _ in stored}
            server.process.terminate()
            assert server.process.wait() == 0
            assert "Traceback" not in server.log.read_text()


def test_a_script_that_a_kill_cut_short_is_finished(tmp_path):
    script = """
        CREATE TABLE t (v INT); INSERT INTO t VALUES (1);
        SELECT REPEAT('x', 9000 + v) AS wide FROM many;
        INSERT INTO t VALUES (2)
    """
    with Process(tmp_path) as server:
        server.submit("CREATE TABLE many (v INT)")
        server.produce("many", *[{"v": 1}] * 4000)
        with server.http.stream("POST", "/api/v1/streams", content=script):  # Unread, the SELECT holds the script up.
            until(lambda: "t" in [topic["topic"] for topic in server.get("/topics") if topic["messages"]])
            assert server.query("SELECT v FROM t") == [(1,)]
            server.process.kill()
    with served(tmp_path) as api:
        until(lambda: not api.service.queries)
        assert api.query("SELECT v FROM t") == [(1,), (2,)]


def test_submit_and_the_commands_with_a_url(api, command, tmp_path):
    url = "--url", api.url
    (tmp_path / "job.sql").write_text(JOB)
    assert command("submit", "job.sql", *url, "--var", "n=1", "--wait").out == "o\tnew\n"
    assert command("submit", "job.sql", *url, "--var", "n=2", "--dry-run").out == "o\tchanged\n"
    refused = command("submit", "job.sql", *url, "--var", "n=2")
    assert (refused.status, "job.sql:1:25" in refused.err) == (1, True)
    assert command("produce", "t", *url, "--key-field", "v", stdin='{"v":1}\n{"v":2}\n').status == 0
    assert command("submit", "-", *url, "--format", "jsonl", stdin="SELECT SUM(v) FROM o").rows == [(5,)]
    assert command("consume", "o", *url, "--group", "g", "--limit", "1").rows == [(2,)]
    assert command("consume", "o", *url, "--group", "g").rows == [(3,)]
    assert "offset 0" in command("topic", "reset", "o", *url, "--group", "g", "--offset", "earliest").err
    assert command("topic", "find", "t", *url, "--key", "2", "--format", "jsonl").rows[0][-1] == '{"v":2}'
    assert command("jobs", "stop", "o", *url).status == 0
    assert command("jobs", *url, "--format", "jsonl").rows[0][:2] == ("o", "stopped")
    assert command("consume", "none", *url).status == 1
    assert command("consume", "o").status == 2


def test_commands_reach_the_server_of_their_data_folder(tmp_path):
    (folder := tmp_path / ("long" * 30)).mkdir()
    command = Command(folder)
    (folder / "in.jsonl").write_text('{"v": 1}\n')
    with served(folder, '[users.ann]\ntoken = "secret"'):
        assert stat.S_IMODE((folder / "d/run").stat().st_mode) == 0o700
        script = (
            "CREATE TABLE f (v INT) WITH (connector = filesystem, path = 'in.jsonl'); INSERT INTO t SELECT * FROM f"
        )
        assert command.kept(f"{JOB} {script}; SELECT * FROM o", "--var", "n=1").rows == [(2,)]
        assert command("verify", "--data", "d").out == "no faults found\n"
    assert command.consume("o") == [(2,)]


def test_a_second_terminal_beside_run_follow(command, tmp_path):
    (tmp_path / "job.sql").write_text(JOB)
    (tmp_path / "late").write_text('{"v": 2}')
    with command.spawn("run", "job.sql", "--data", "d", "--follow", "--var", "n=1") as process:
        try:
            next(line for line in process.stderr if "following" in line)
            assert command("jobs", "stop", "o", "--data", "d").status == 0
            command.produce("t", {"v": 1})
            assert command("jobs", "resume", "o", "--data", "d").status == 0
            threading.Timer(0.3, lambda: command.spawn("produce", "t", "late", "--data", "d").communicate()).start()
            assert command("consume", "o", "--data", "d", "--follow", "--limit", "2").rows == [(2,), (3,)]
        finally:
            process.send_signal(signal.SIGTERM)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 0
