"""Faults and stops at awkward moments leave nobody waiting, and lose nothing."""

import itertools
import threading

import pytest

from rsqldb.session.database import Database
from rsqldb.session.script import Script
from rsqldb_server.clients.sessions import ClientSession
from rsqldb_server.http.unix_socket import answering_owner
from rsqldb_server.scripts import PendingScript
from rsqldb_storage.errors import Error
from tests.server.serving import served, until

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")


def fail(*_):
    raise Error("as asked")


def start(service, end):
    service.start(
        ClientSession(service.database, None, {}),
        Script("SET"),
        lambda feed: None,
        lambda *_: None,
        end,
    )


def test_the_server_stops_though_a_scripts_end_could_not_be_told(api):
    start(api.service, fail)
    api.service.stop()
    assert not api.service.queries


def test_the_server_stops_while_a_script_is_starting(api, monkeypatch):
    listed, stopping, start_thread = threading.Event(), threading.Event(), threading.Thread.start

    def start_late(thread):
        if thread.name == "rsqldb script":
            listed.set()
            stopping.wait()
        start_thread(thread)

    def close_jobs():
        if next(closings) == 2:
            stopping.set()

    errors, closings = [], itertools.count(1)
    monkeypatch.setattr(threading.Thread, "start", start_late)
    monkeypatch.setattr(api.service.database.jobs, "close", close_jobs)
    threading.Thread(target=start, args=[api.service, errors.append], daemon=True).start()
    listed.wait()
    try:
        api.service.stop()
    finally:
        stopping.set()
    assert [str(fault) for fault in errors] == ["the server is stopping"]


def test_a_script_that_was_cut_short_outlasts_a_stop_while_resuming(tmp_path):
    left = PendingScript.of(Script("CREATE TABLE t (v INT); INSERT INTO t VALUES (1)"), {}, None)
    with served(tmp_path) as api:
        api.service.scripts.unfinished.write({"key": left})
        api.service.stop()
        api.service.resume()  # A synchronous leader does so on a thread, once its follower has come.
    with served(tmp_path) as api:
        until(lambda: not api.service.queries)
        assert api.query("SELECT v FROM t") == [(1,)]


def test_a_command_is_not_left_waiting_at_a_socket_that_cannot_answer(tmp_path, command):
    with Database(tmp_path / "d"), answering_owner(tmp_path / "d", fail):
        assert command("consume", "t", "--data", "d").status == 1
