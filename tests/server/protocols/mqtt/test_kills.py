"""What was acknowledged survives `kill -9`."""

import random
import time

import mqtt5
import pytest
from mqtt5 import QoS

from rsqldb_storage.errors import UnavailableError
from rsqldb_storage.store import Store
from tests.server.protocols.mqtt.clients import Paho, Raw, publish
from tests.server.protocols.serving import WiredProcess, wired
from tests.server.serving import until
from tests.storage.servers import reserved_port

KEPT = {"session_expiry_interval": 3600}


def test_sessions_retained_messages_wills_and_half_done_exchanges(tmp_path):
    with WiredProcess(tmp_path, "mqtt") as server:
        doomed = Raw(server, "doomed", will=mqtt5.Will("wills/doomed", payload=b"gone", qos=QoS(1)))
        Raw(server, "polite", will=mqtt5.Will("wills/polite", qos=QoS(1))).leave()
        watcher, reader, writer = (Raw(server, name, **KEPT) for name in ("watcher", "reader", "writer"))
        watcher.subscribe("wills/#", 1)
        reader.subscribe("t")
        writer.publish("state", b"on", retain=True)
        writer.ask(publish("t", b"a", 2, 1))
        writer.ask(publish("t", b"b", 2, 2))
        writer.ask(mqtt5.PubRelPacket(1))
        a, b = reader.receive(), reader.receive()
        reader.ask(mqtt5.PubRecPacket(a.packet_id))
        server.kill()
        assert doomed.receive() is None
    with wired(tmp_path, "mqtt") as server:
        watcher, reader, writer = (Raw(server, name, **KEPT) for name in ("watcher", "reader", "writer"))
        assert watcher.receive().payload == b"gone"
        assert reader.receive() == mqtt5.PubRelPacket(a.packet_id)
        assert reader.receive() == publish("t", b"b", 2, b.packet_id, duplicate=True)
        writer.ask(publish("t", b"b", 2, 2, duplicate=True))
        writer.ask(publish("t", b"c", 2, 1))
        assert reader.receive().payload == b"c"
        writer.subscribe("state", 0)
        assert writer.receive() == publish("state", b"on", 0, retain=True)
    with wired(tmp_path, "mqtt") as server:
        assert Raw(server, "watcher", **KEPT).accepted.session_present
        assert server.store.bounds("wills", 0).next_offset == 1


def test_a_receipt_whose_message_was_not_stored_hides_no_repeat(tmp_path, monkeypatch):
    with wired(tmp_path, "mqtt") as server, monkeypatch.context() as cut:
        writer, write = Raw(server, "writer", **KEPT), server.store.write
        cut.setattr(server.store, "write", lambda topic, *a, **k: {} if topic == "t" else write(topic, *a, **k))
        writer.ask(publish("t", b"a", 2, 1))
    with wired(tmp_path, "mqtt") as server:
        Raw(server, "writer", **KEPT).ask(publish("t", b"a", 2, 1, duplicate=True))
        assert server.store.read("t", 0, 0).messages.values.to_list() == [b"a"]


@pytest.mark.parametrize("failing", ["write", "flush"])
def test_qos_2_is_stored_once_though_its_first_tries_fail(tmp_path, monkeypatch, failing):
    def fail(topics, *arguments, **options):
        if topics == "t" or (failing == "flush" and "t" in topics):
            raise UnavailableError("the disk is full")
        return real(topics, *arguments, **options)

    def send(packet):
        return Raw(server, "writer", **KEPT).ask(packet)

    repeat = publish("t", b"a", 2, 1, retain=True, duplicate=True)
    with wired(tmp_path, "mqtt") as server:
        real = getattr(server.store, failing)
        with monkeypatch.context() as broken:
            broken.setattr(server.store, failing, fail)
            assert [send(repeat).reason_str for _ in range(2)] == ["the disk is full"] * 2
        writer = Raw(server, "writer", **KEPT)
        assert writer.ask(repeat, publish("t", b"b", 1, 2)) == mqtt5.PubRecPacket(1)
        assert writer.receive() == mqtt5.PubAckPacket(2)
        reader = Raw(server, "reader")
        reader.subscribe("t", 0)
        assert reader.receive() == publish("t", b"a", 0, retain=True)
    with wired(tmp_path, "mqtt") as server:
        assert send(repeat) == mqtt5.PubRecPacket(1)
        assert server.store.read("t", 0, 0).messages.values.to_list() == [b"a", b"b"]


@pytest.fixture
def ports():
    with reserved_port() as port:
        yield {"mqtt": port}


def test_qos_2_is_exactly_once_from_end_to_end_through_kills_under_load(tmp_path, ports):
    count, chance = 1500, random.Random(7)
    server = WiredProcess(tmp_path, ports=ports)
    try:
        with (
            Paho(server, "exact", "3.1.1", keep=True) as exact,
            Paho(server, "lenient", "3.1.1", keep=True) as lenient,
            Paho(server, "writer", "3.1.1", keep=True) as writer,
        ):
            exact.subscribe("t/+", 2)
            lenient.subscribe("t/+", 1)
            sent = [writer.client.publish(f"t/{number % 7}", str(number), 2) for number in range(count)]
            for progress in (200, 500):
                # Counted from here, as paho publishes again what it has released if it is cut off while it resumes.
                awaited = [one for one in sent if not one.is_published()][:progress]
                until((awaited or sent)[-1].is_published)
                time.sleep(chance.random() / 50)
                server.__exit__()
                server = WiredProcess(tmp_path, ports=ports)
                for client in (exact, lenient, writer):
                    client.reconnect()
            until(sent[-1].is_published)
            writer.publish("t/end", str(count), 2)
            assert sorted(int(text) for _, text in exact.texts(count + 1)) == list(range(count + 1))
            seen = set()
            while count not in seen:
                seen.add(int(lenient.take(1)[0].payload))
            assert seen == set(range(count + 1))
    finally:
        server.__exit__()
    with Store(tmp_path / "d") as store:
        assert sorted(map(int, store.read("t", 0, 0).messages.values.to_list())) == list(range(count + 1))
