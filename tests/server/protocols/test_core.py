"""What the wire protocols share, through a small protocol of the test's own: each frame is a message to store."""

import random
import socket
import sys
import threading
import time
from contextlib import asynccontextmanager, contextmanager
from types import SimpleNamespace

import pytest

from rsqldb_server.protocols.common.connection import FramedConnection, MalformedError
from rsqldb_server.protocols.common.rows import messages_of, rows_of
from rsqldb_storage.errors import UnavailableError, UnknownTopicError
from rsqldb_storage.messages import Messages
from rsqldb_storage.settings import TopicConfig
from tests.server.protocols.serving import wired
from tests.server.serving import until

ASYNCHRONOUS = '[message_storage]\nflush = "async"'


class Storing(FramedConnection):
    def handle(self, frame):
        match frame[4:]:
            case b"malformed":
                raise MalformedError("as asked")
            case b"flood":
                self.send(bytes(1 << 20))
            case b"last":
                self.port.group_committer.write("t", 0, [(b"last", None, None, None, None, 0)], lambda _: self.close())
            case b"wait":
                self.spawn(self.wait())
            case value:
                self.port.group_committer.write("t", 0, [(value, None, None, None, None, 0)], self.acknowledge)

    def acknowledge(self, result):
        self.send(f"{result}\n".encode())

    async def wait(self):
        with self.port.arrivals(["t"]) as arrivals:
            self.send(b"waiting\n")
            self.send(f"{await arrivals.wait(30)}\n".encode())


@pytest.fixture
def serve(tmp_path, monkeypatch):
    ports = []

    @asynccontextmanager
    async def serve_port(port):
        ports.append(port)
        async with port.accepting(lambda: Storing(port)):
            yield

    @contextmanager
    def start(config=None, **flags):
        with wired(tmp_path, "kafka", config=config, **flags) as api:
            api.store.create_topic("t", TopicConfig(max_message_bytes=100))
            api.port = ports[0]
            yield api

    monkeypatch.setitem(sys.modules, "rsqldb_server.protocols.kafka.server", SimpleNamespace(serve=serve_port))
    return start


def client(api, *frames):
    with socket.create_connection(("127.0.0.1", api.ports["kafka"]), timeout=60) as connection:
        file = connection.makefile("rwb")
    send(file, *frames)
    return file


def send(file, *frames):
    file.write(b"".join(len(frame).to_bytes(4, "big") + frame for frame in frames))
    file.flush()


def test_writes_share_flushes_and_are_acknowledged_in_order(serve):
    with serve() as api:
        before = api.store.flushes[0]
        file = client(api, *(b"%d" % n for n in range(2000)))
        assert [int(file.readline()) for _ in range(2000)] == list(range(2000))
        assert 1 <= api.store.flushes[0] - before < 50
        assert api.store.read("t", 0, 0).messages.values.to_list() == [b"%d" % n for n in range(2000)]


def test_nothing_is_acknowledged_before_its_flush(serve, monkeypatch):
    with serve() as api:
        flushing, allowed = threading.Event(), threading.Event()
        monkeypatch.setattr(api.store, "flush", lambda topics: (flushing.set(), allowed.wait()))
        file = client(api, b"one")
        flushing.wait()
        send(file, b"wait")
        assert file.readline() == b"waiting\n"
        allowed.set()
        assert file.readline() == b"0\n"


def test_nothing_is_acknowledged_if_its_flush_policy_cannot_be_had(serve, monkeypatch):
    def fail(topic):
        raise UnavailableError("the broker is down")

    with serve() as api:
        with monkeypatch.context() as broken:
            broken.setattr(api.store, "topic", fail)
            assert client(api, b"a").readline() == b"the broker is down\n"
        assert client(api, b"b").readline() == b"1\n"


def threads_of_writes(api, monkeypatch):
    threads, write = [], api.store.write
    monkeypatch.setattr(
        api.store, "write", lambda *a, **k: threads.append(threading.current_thread().name) or write(*a, **k)
    )
    return threads


@pytest.mark.parametrize(("config", "thread"), [(None, "rsqldb group commit"), (ASYNCHRONOUS, "rsqldb wire")])
def test_only_a_write_that_needs_no_flush_is_made_on_the_event_loop(serve, monkeypatch, config, thread):
    with serve(config) as api:
        threads = threads_of_writes(api, monkeypatch)
        assert client(api, b"a").readline() == b"0\n"
        assert threads == [thread]


def test_a_write_that_has_to_wait_holds_up_later_writes_and_nothing_else(serve):
    with serve(ASYNCHRONOUS) as api:
        file = client(api)
        with api.store._registry.using("t"):
            for value in (b"a", b"b"):
                send(file, value, b"wait")
                assert file.readline() == b"waiting\n"
        send(file, b"c")
        lines = [file.readline() for _ in range(5)]
        assert [line for line in lines if line != b"True\n"] == [b"0\n", b"1\n", b"2\n"]
        assert api.store.read("t", 0, 0).messages.values.to_list() == [b"a", b"b", b"c"]


def test_a_round_whose_topics_differ_in_policy_stores_each_message_once(serve):
    with serve(ASYNCHRONOUS) as api:
        api.store.create_topic("flushed", TopicConfig(flush="sync"))
        results, before = [], api.store.flushes[0]

        def write():
            for topic in ("t", "flushed", "t", "missing"):
                api.port.group_committer.write(
                    topic, 0, Messages.of(["x"]), lambda r: results.append((r, api.store.flushes[0]))
                )

        api.port.loop.call_soon_threadsafe(write)
        until(lambda: len(results) == 4)
        assert [result for result, _ in results[:3]] == [0, 0, 1]
        assert isinstance(results[3][0], UnknownTopicError)
        assert results[1][1] > before
        assert [api.store.bounds(topic, 0).next_offset for topic in ("t", "flushed")] == [2, 1]


def test_the_acknowledgements_of_a_round_go_out_together_and_before_a_close(serve, monkeypatch):
    written, write = [], Storing._write
    monkeypatch.setattr(Storing, "_write", lambda self, data: (written.append(data), write(self, data)))
    monkeypatch.setattr("rsqldb_server.protocols.common.connection._TURN_S", 60)
    with serve() as api:
        assert client(api, b"a", b"b", b"c", b"last").read() == b"0\n1\n2\n"
    assert written == [b"0\n1\n2\n"]


@pytest.mark.parametrize(("config", "method"), [(None, "write"), (None, "flush"), (ASYNCHRONOUS, "write")])
def test_a_panic_fails_its_write_alone(serve, monkeypatch, config, method):
    class Panic(BaseException):
        pass

    def panic(*_, **__):
        raise Panic("in Rust")

    with serve(config) as api:
        with monkeypatch.context() as broken:
            broken.setattr(api.store, method, panic)
            assert client(api, b"a").readline() == b"storing broke down: in Rust\n"
        assert client(api, b"b").readline().strip().isdigit()


def test_rows_become_columns_and_back():
    choose = random.Random(1).choice
    for _ in range(300):
        kinds = [choose([[None], [b"a", b"two\nlines"], [b"a", b"", None]]) for _ in range(5)]
        rows = [(*map(choose, kinds), choose([-1, 2**40])) for _ in range(choose([1, 2, 9]))]
        assert rows_of(messages_of(rows)) == rows


def test_a_message_that_is_too_large_fails_alone(serve):
    with serve() as api:
        file = client(api, b"a", bytes(101), b"b")
        first, second, third = (file.readline() for _ in range(3))
        assert (first, third) == (b"0\n", b"1\n")
        assert b"max_message_bytes" in second


@pytest.mark.parametrize(("first_takes_s", "most_frames"), [(0, 2000), (0.06, 1)])
def test_a_busy_connection_takes_turns_with_the_others(serve, monkeypatch, first_takes_s, most_frames):
    handled, seen_by_others = [], []

    def handle(self, frame):
        if not handled:
            self.port.loop.call_soon(lambda: seen_by_others.append(len(handled)))
            time.sleep(first_takes_s)
        handled.append(frame)

    monkeypatch.setattr(Storing, "handle", handle)
    with serve() as api:
        client(api, *[b""] * 10_000).close()
        until(lambda: len(handled) == 10_000)
    assert seen_by_others[0] <= most_frames


def test_a_frame_may_come_byte_by_byte(serve):
    with serve() as api:
        file = client(api)
        for byte in b"\0\0\0\3abc":
            file.write(bytes([byte]))
            file.flush()
        assert file.readline() == b"0\n"


def test_a_malformed_or_huge_frame_closes_its_connection_alone(serve):
    with serve(max_frame_bytes=50) as api:
        good = client(api)
        assert client(api, b"malformed", b"lost").read() == b""
        assert client(api, bytes(47)).read() == b""
        send(good, bytes(46))
        assert good.readline() == b"0\n"


def test_frames_must_be_small_before_login(serve):
    with serve('[users.ann]\ntoken = "t"') as api:
        file = client(api)
        file.write((1 << 20).to_bytes(4, "big"))
        file.flush()
        assert file.read() == b""


def test_connections_have_a_cap(serve):
    with serve(max_connections=1) as api:
        with client(api, b"a") as first:
            assert first.readline() == b"0\n"
            assert client(api).read() == b""
        until(lambda: not api.port.connections)
        assert client(api, b"b").readline() == b"1\n"


def test_connections_have_an_idle_time_out(serve):
    with serve(idle_timeout_s=0.1) as api:
        assert client(api).read() == b""


def test_a_client_that_reads_nothing_holds_little_and_is_cut_off(serve):
    with serve(stall_timeout_s=3600) as api, client(api, *[b"flood"] * 1000):
        (connection,) = until(api.port.connections.copy)
        until(lambda: not connection.is_writable)
        assert connection.transport.get_write_buffer_size() < 4 << 20
        api.port.settings = api.port.settings.model_copy(update={"stall_timeout_s": 0.1})
        until(lambda: not api.port.connections)


def test_a_long_poll_ends_when_anyone_writes(serve):
    with serve() as api:
        file = client(api, b"wait")
        assert file.readline() == b"waiting\n"
        api.store.write("t", Messages.of(["x"]))
        assert file.readline() == b"True\n"
