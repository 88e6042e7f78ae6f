"""Faults in the middle of a step, a checkpoint or a move, and workers that wake when they have been given up."""

import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count

import pytest

from rsqldb_engine.cluster.rpc.store import RpcEndpoint, StoreRpcClient, StoreRpcServer
from rsqldb_engine.runtime.log.assignment import read_assignment
from rsqldb_storage.errors import ExpiredError, UnavailableError
from rsqldb_storage.messages import Messages
from rsqldb_storage.settings import TopicConfig
from rsqldb_storage.store import Store
from tests.engine.cluster.stepping import IS_LONG, ElasticStepper
from tests.sql.sandbox import Sandbox

QUERY = """SELECT kinds, COUNT(*), SUM(n)
    FROM (SELECT COUNT(*) AS n, COUNT(DISTINCT v) AS kinds FROM t GROUP BY k) GROUP BY kinds"""
STRIDE = 1 if IS_LONG else 23


class Outage:
    """From the n-th change on, the store refuses all, as if the whole job had been killed there."""

    def __init__(self, store):
        self.changes_left = float("inf")
        for name in ("write", "trim", "create_topic", "drop_topic"):
            setattr(store, name, self._guarded(getattr(store, name)))

    def _guarded(self, method):
        def guarded(*arguments, **named):
            self.changes_left -= 1
            if self.changes_left < 0:
                raise UnavailableError("the store is down")
            return method(*arguments, **named)

        return guarded


def feed(sandbox, round):
    rows = [(k, (k * round) % 3) for k in range(12)]
    messages = Messages.of([f'{{"k": {k}, "v": {v}}}' for k, v in rows], keys=[str(k) for k, _ in rows])
    sandbox.database.store.write("t", messages)


@pytest.mark.parametrize(("before", "during", "after"), [(0, 2, 3), (2, 3, 2), (3, 2, 0), (2, 0, 2)])
def test_a_crash_at_any_write_of_a_move_and_the_steps_after_it(before, during, after, tmp_path):
    for changes in count((before + during) % STRIDE, STRIDE):
        with Sandbox(tmp_path / str(changes)) as sandbox:
            sandbox.database.store.create_topic("t", TopicConfig(shards=3))
            sandbox.execute("CREATE TABLE t (k INT, v INT)")
            stepper, outage = ElasticStepper(sandbox, sandbox.plan(QUERY)), Outage(sandbox.database.store)
            feed(sandbox, 1)
            stepper.run(before)
            feed(sandbox, 2)
            outage.changes_left = changes
            try:
                stepper.run(during)
                break
            except UnavailableError:
                outage.changes_left = float("inf")
            feed(sandbox, 2)
            stepper.run(after)
            assert Counter(stepper.result().rows()) == {(1, 4, 12): 1, (2, 8, 24): 1}
    assert changes > 10


def test_shuffled_rows_are_trimmed_once_checkpointed(tmp_path):
    with Sandbox(tmp_path) as sandbox:
        sandbox.execute("CREATE TOPIC t WITH ('shards' = '3'); CREATE TABLE t (k INT, v INT)")
        stepper, store = ElasticStepper(sandbox, sandbox.plan(QUERY)), sandbox.database.store
        feed(sandbox, 1)
        stepper.run(2, crash=True)
        topics = read_assignment(store, "query").shuffle_topics("query")
        assert all(first < end for first, end in (store.bounds(topic, 0) for topic in topics))
        stepper.run(2)
        assert all(0 < first == end for first, end in (store.bounds(topic, 0) for topic in topics))


@pytest.fixture
def store():
    with Store() as store:
        store.create_topic("t")
        yield store


def test_a_worker_that_wakes_after_its_run_can_write_nothing(store):
    server = StoreRpcServer([store], "127.0.0.1")
    worker = StoreRpcClient(server.endpoint, 0)
    assert worker.write("t", Messages.of(["a", None], keys=["k", "l"])) == {0: range(2)}
    server.close()
    for _ in range(2):  # On the connection that it had, and on a new one.
        with pytest.raises(UnavailableError):
            worker.write("t", Messages.of(["b"]))
    worker.close()
    assert store.read("t", 0, 0).messages.values.to_list() == [b"a", None]


def test_the_gateway_wants_its_secret_and_passes_errors_on(store):
    server = StoreRpcServer([store], "127.0.0.1")
    stranger, worker = (
        StoreRpcClient(server.endpoint._replace(secret=it), 0) for it in (bytes(32), server.endpoint.secret)
    )
    with pytest.raises(UnavailableError), socket.create_connection(server.endpoint[:2]):
        stranger.write("t", Messages.of(["b"]))
    worker.write("t", Messages.of(["a", "b"]))
    worker.trim("t", 0, 1)
    with pytest.raises(ExpiredError, match="offsets 0 to 0") as expired:
        worker.read("t", 0, 0)
    assert expired.value.first_offset == 1 and worker.topic("t") == store.topic("t")
    for end in (stranger, worker, server):
        end.close()


def test_the_gateway_outlives_a_failed_accept(store, monkeypatch):
    accept, errors = socket.socket.accept, [ConnectionAbortedError()]

    def failing_once(listener):
        if errors:
            raise errors.pop()
        return accept(listener)

    monkeypatch.setattr(socket.socket, "accept", failing_once)
    with (
        closing(StoreRpcServer([store], "127.0.0.1")) as server,
        closing(StoreRpcClient(server.endpoint, 0)) as worker,
    ):
        assert worker.has_topic("t") and not errors


def test_closing_a_workers_store_ends_the_call_that_waits():
    with socket.create_server(("127.0.0.1", 0)) as mute, ThreadPoolExecutor(1) as pool:
        worker = StoreRpcClient(RpcEndpoint(*mute.getsockname(), b"secret", 1), 0)
        call = pool.submit(worker.has_topic, "t")
        with mute.accept()[0] as connection:
            assert connection.recv(7, socket.MSG_WAITALL).startswith(b"secret")
            worker.close()
            assert isinstance(call.exception(30), UnavailableError)
