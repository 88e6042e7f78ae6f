"""The webhook sink, against a real HTTP server."""

import base64
import hmac
import json
import threading
import time
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

import rsqldb
from tests.server.serving import until


class Receiver(ThreadingHTTPServer):
    """Answers with `replies` in turn, and then as `answer` says."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/hooks/path-secret"
        self.requests, self.replies, self.answer = [], deque(), lambda body: (200, {})

    @property
    def accepted(self):
        return [request.json for request in self.requests if request.status == 200]

    def script(self, options=""):
        return f"""
            CREATE TABLE events (n INT);
            CREATE TABLE hook (n INT) WITH ('connector' = 'webhook', 'url' = '{self.url}' {options});
            INSERT INTO hook SELECT n FROM events;"""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        server, parsed = self.server, json.loads(body)
        status, headers = server.replies.popleft() if server.replies else server.answer(parsed)
        seen = SimpleNamespace(body=body, json=parsed, headers=self.headers, status=status, at=time.monotonic())
        server.requests.append(seen)
        self.send_response(status)
        for name, value in {**headers, "content-length": "0"}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver():
    with Receiver() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def numbers(*values):
    return [{"n": n} for n in values]


def test_a_request_has_the_headers_and_a_valid_signature(receiver, monkeypatch):
    monkeypatch.setenv("HOOK_TOKEN", "token-of-the-day")
    secret = base64.b64encode(b"a signing key").decode()
    with rsqldb.connect() as db:
        db.produce("events", numbers(1, 2))
        db.execute(
            receiver.script(f", 'header.Authorization' = 'Bearer ${{env:HOOK_TOKEN}}', 'secret' = 'whsec_{secret}'")
        )
        shown = str([*db.query("SHOW CREATE TABLE hook"), *db.query("SHOW TABLES")])
    assert receiver.accepted == numbers(1, 2)
    assert secret not in shown and "Bearer" not in shown
    first, second = (request.headers for request in receiver.requests)
    assert first["authorization"] == "Bearer token-of-the-day"
    assert first["idempotency-key"] == first["webhook-id"] != second["webhook-id"]
    signed = f"{first['webhook-id']}.{first['webhook-timestamp']}.".encode() + receiver.requests[0].body
    assert (
        first["webhook-signature"] == "v1," + base64.b64encode(hmac.digest(b"a signing key", signed, "sha256")).decode()
    )


def test_a_retry_keeps_its_key_and_heeds_retry_after(receiver):
    receiver.replies += [(500, {}), (429, {"retry-after": "1"})]
    with rsqldb.connect() as db:
        db.produce("events", numbers(1))
        db.execute(receiver.script())
        until(lambda: receiver.accepted)
    assert len({request.headers["idempotency-key"] for request in receiver.requests}) == 1
    assert receiver.requests[2].at - receiver.requests[1].at >= 1


def test_only_the_refused_rows_of_a_batch_are_rejected(receiver):
    receiver.answer = lambda rows: (422 if {"n": 3} in rows or {"n": 6} in rows else 200, {})
    with rsqldb.connect() as db:
        db.produce("events", numbers(*range(10)))
        db.execute(receiver.script(", 'batch.size' = '4'"))
        rejects = db.query("SELECT message, reason FROM sys.rejects")
    assert [row["n"] for rows in receiver.accepted for row in rows] == [0, 1, 2, 4, 5, 7, 8, 9]
    assert sorted(row[0] for row in rejects) == ['{"n":3}', '{"n":6}']
    assert all("answers 422" in row[1] and "path-secret" not in row[1] for row in rejects)


def test_an_updating_result_says_what_each_row_is(receiver):
    with rsqldb.connect() as db:
        db.produce("events", numbers(1))
        db.execute(receiver.script().replace("SELECT n", "SELECT SUM(n)"))
        db.produce("events", numbers(2))
        until(lambda: receiver.accepted[-1:] == [{"_op": "+U", "n": 3}])
    assert receiver.accepted[-2] == {"_op": "-U", "n": 1}


def test_a_redirect_is_not_followed(receiver):
    receiver.replies.append((307, {"location": receiver.url}))
    with rsqldb.connect() as db, pytest.raises(rsqldb.Error, match="a redirect is not followed"):
        db.produce("events", numbers(1))
        db.execute(receiver.script())
    assert len(receiver.requests) == 1


def test_a_job_waits_through_an_outage_and_a_stop_repeats_nothing(receiver, tmp_path):
    receiver.answer = lambda row: (503 if row["n"] >= 3 else 200, {})
    with rsqldb.connect(tmp_path) as db:
        db.execute(receiver.script())
        db.produce("events", numbers(1, 2, 3, 4))
        until(lambda: [tuple(row) for row in db.query("SELECT status FROM sys.jobs")] == [("retrying",)])
        assert "answers 503" in str(list(db.query("EXPLAIN JOB 'hook'")))
    receiver.answer = lambda row: (200, {})
    for _ in range(2):
        with rsqldb.connect(tmp_path) as db:
            db.execute(receiver.script())
    assert receiver.accepted == numbers(1, 2, 3, 4)


def test_after_a_kill_a_repeat_has_the_same_key(receiver, spawn, tmp_path):
    with rsqldb.connect(tmp_path / "data") as db:
        db.produce("events", numbers(*range(200)))
    receiver.answer = lambda row: (503 if row["n"] == 120 else 200, {})
    process = spawn(receiver.script())
    until(lambda: len(receiver.accepted) == 120)
    process.kill()
    process.wait()
    receiver.answer = lambda row: (200, {})
    spawn(receiver.script())
    until(lambda: {"n": 199} in receiver.accepted)
    by_key = {request.headers["idempotency-key"]: request.json for request in receiver.requests}
    assert list(by_key.values()) == numbers(*range(200))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ("'url' = 'ftp://127.0.0.1/x'", "'url' must be a URL such as"),
        ("'url' = 'http://127.0.0.1/', 'header.Host' = 'other'", "cannot set the header 'host'"),
        ("'url' = 'http://127.0.0.1/', 'header.a' = 'one\ntwo'", "one line of ASCII text"),
        ("'batch.size' = '3'", "a webhook table needs 'url'"),
    ],
)
def test_bad_options_are_refused(options, error):
    with rsqldb.connect() as db, pytest.raises(rsqldb.SqlError, match=error):
        db.execute(f"CREATE TABLE hook (n INT) WITH ('connector' = 'webhook', {options})")
