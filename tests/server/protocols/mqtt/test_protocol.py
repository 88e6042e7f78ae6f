"""The standard's rules, packet by packet."""

import time

import mqtt5
import pytest
from mqtt5 import ConnAckReasonCode, DisconnectReasonCode, PubAckReasonCode, QoS, RetainHandling, SubAckReasonCode

from rsqldb_server.protocols.mqtt.persistence import retained
from rsqldb_storage.errors import UnavailableError
from rsqldb_storage.messages import Messages
from rsqldb_storage.settings import TopicConfig
from tests.server.protocols.mqtt.clients import Raw, publish
from tests.server.protocols.serving import wired
from tests.server.serving import until

KEPT = {"session_expiry_interval": 3600}
OLD_CONNECT = b"\x10\x0d\0\4MQTT\4\2\0\0\0\1c"


def stored(server, topic):
    return server.store.read(topic, 0, 0).messages.values.to_list()


def test_a_repeat_of_qos_2_is_stored_once_until_its_release(server):
    client = Raw(server, "c", **KEPT)
    assert client.ask(publish("t", b"a", 2, 7)).packet_id == 7
    client = Raw(server, "c", **KEPT)
    assert client.ask(publish("t", b"a", 2, 7, duplicate=True)).packet_id == 7
    assert client.ask(mqtt5.PubRelPacket(7)) == mqtt5.PubCompPacket(7)
    assert client.ask(mqtt5.PubRelPacket(7)).reason_code == mqtt5.PubCompReasonCode.PACKET_ID_NOT_FOUND
    client.ask(publish("t", b"b", 2, 7))
    assert stored(server, "t") == [b"a", b"b"]


def test_what_was_not_acknowledged_comes_again_in_order_within_the_new_window(server):
    client, publisher = Raw(server, "c", **KEPT), Raw(server, "p")
    client.subscribe("t")
    publisher.send(*(publish("t", b"%d" % number, qos, number + 1) for number, qos in enumerate([1, 2, 2, 1])))
    first = [client.receive() for _ in range(4)]
    assert client.ask(mqtt5.PubAckPacket(first[0].packet_id), mqtt5.PubRecPacket(first[1].packet_id))
    taken_over, client = client, Raw(server, "c", receive_max=2, **KEPT)
    assert taken_over.receive().reason_code == DisconnectReasonCode.SESSION_TAKEN_OVER
    assert client.receive() == mqtt5.PubRelPacket(first[1].packet_id)
    assert client.receive() == publish("t", b"2", 2, first[2].packet_id, duplicate=True)
    assert client.ask(mqtt5.PingReqPacket()) == mqtt5.PingRespPacket()
    assert client.ask(mqtt5.PubCompPacket(first[1].packet_id)) == publish(
        "t", b"3", 1, first[3].packet_id, duplicate=True
    )


def test_a_subscription_gets_nothing_from_before_it_though_its_session_is_behind(server):
    client, publisher = Raw(server, "c", receive_max=1), Raw(server, "p")
    client.subscribe("t/a", 1)
    for name in ("t/a", "t/a", "t/b"):
        publisher.publish(name, b"old")
    first = client.receive()
    client.subscribe("t/b", 1)
    publisher.publish("t/b", b"new")
    second = client.ask(mqtt5.PubAckPacket(first.packet_id))
    assert (second.topic, client.ask(mqtt5.PubAckPacket(second.packet_id)).payload) == ("t/a", b"new")


def test_overlapping_filters_give_one_message_with_all_their_identifiers(server):
    client = Raw(server, "c")
    client.subscribe("t/+", 0, identifier=1)
    client.subscribe("t/#", 1, identifier=2)
    Raw(server, "p").send(publish("t/a", b"", 1), publish("t", b"", 1, 2))
    first, second = client.receive(), client.receive()
    assert (first.qos, sorted(first.subscription_ids), second.topic) == (QoS(1), [1, 2], "t")


def test_subscription_options(server):
    client, other = Raw(server, "c"), Raw(server, "p")
    other.publish("t", b"kept", retain=True)
    client.subscribe("t", 0, retain_handling=RetainHandling.SEND_NEVER)
    once = RetainHandling.SEND_IF_SUBSCRIPTION_NOT_EXISTS
    client.subscribe("t", 0, retain_handling=once, no_local=True, retain_as_published=True)
    client.publish("t", b"own")
    other.publish("t", b"other's", retain=True)
    assert client.receive() == publish("t", b"other's", 0, retain=True)
    client.subscribe("+", 0, retain_handling=once)
    assert client.receive().payload == b"other's"


def test_aliases_size_limits_and_assigned_identifiers(server):
    small, publisher = Raw(server, "c", max_packet_size=60), Raw(server, "")
    assert publisher.accepted.assigned_client_id
    small.subscribe("t/a", 1)
    publisher.publish("t/a", bytes(55), topic_alias=3)
    publisher.publish("", b"fits", topic_alias=3)
    assert small.receive().payload == b"fits"
    assert publisher.publish("", b"", topic_alias=4) == DisconnectReasonCode.TOPIC_ALIAS_INVALID


def test_messages_sessions_and_silent_clients_expire_and_wills_wait(server):
    watcher, publisher = Raw(server, "w"), Raw(server, "p")
    watcher.subscribe("wills/+", 0)

    def will(name, delay_s):
        return mqtt5.Will(f"wills/{name}", will_delay_interval=delay_s)

    Raw(server, "polite", will=will("polite", 0)).leave()
    gone = Raw(server, "back", will=will("back", 1), **KEPT)
    back = Raw(server, "back", **KEPT)  # It ends the other connection, and so is back in time on any machine.
    gone.close()
    back.subscribe("t", 1)
    back.leave()
    publisher.publish("t", b"stale", message_expiry_interval=1)
    publisher.publish("t", b"fresh", message_expiry_interval=100)
    began_s = time.monotonic()
    Raw(server, "late", will=will("late", 1), **KEPT).close()
    Raw(server, "brief", will=will("brief", 1000), session_expiry_interval=1).close()
    silent = Raw(server, "silent", will=will("silent", 0), keep_alive=1)
    names = [watcher.receive().topic]
    assert time.monotonic() - began_s > 0.9
    assert sorted([*names, watcher.receive().topic, watcher.receive().topic]) == [
        "wills/brief",
        "wills/late",
        "wills/silent",
    ]
    assert silent.receive() is None
    assert not Raw(server, "brief").accepted.session_present
    fresh = Raw(server, "back", **KEPT).receive()
    assert fresh.payload == b"fresh" and 0 < fresh.message_expiry_interval < 100
    Raw(server, "asks", will=will("asks", 0)).leave(reason_code=DisconnectReasonCode.DISCONNECT_WITH_WILL_MESSAGE)
    assert watcher.receive().topic == "wills/asks"


def test_refusals_have_the_protocols_own_codes(tmp_path, monkeypatch):
    monkeypatch.setattr(retained, "MAX_BYTES", 600)
    config = '[users.u]\ntoken = "t"\naccess = "full"\ntopics = { closed = "read" }'
    login = {"username": "u", "password": b"t"}
    with wired(tmp_path, "mqtt", config=config, auto_create_topics=False, max_frame_bytes=5000) as server:
        server.store.create_topic("t", TopicConfig(max_message_bytes=100))
        client = Raw(server, "c", **login)
        for name in ("closed/a", "sys.mqtt", "sys.catalog/a"):
            assert client.publish(name, b"") == PubAckReasonCode.NOT_AUTHORIZED
        for name in ("absent", "$SYS/a", "t/\0", "t/" + "x" * 1024):
            assert client.publish(name, b"") == PubAckReasonCode.TOPIC_NAME_INVALID
        wild = publish("t/?", b"", 1).write().replace(b"?", b"+")
        assert client.ask(wild).reason_code == PubAckReasonCode.TOPIC_NAME_INVALID
        for retain in (False, True):
            assert client.publish("t", bytes(101), retain=retain) == PubAckReasonCode.QUOTA_EXCEEDED
        assert client.publish("t/1", b"a", retain=True) == PubAckReasonCode.SUCCESS
        assert client.publish("t/2", b"b", retain=True) == PubAckReasonCode.QUOTA_EXCEEDED
        assert client.ask(b"\x82\x09\0\1\0\0\3#/a\0").reason_codes == [SubAckReasonCode.TOPIC_FILTER_INVALID]
        assert client.subscribe("$share/g/t") == SubAckReasonCode.SHARED_SUBSCRIPTIONS_NOT_SUPPORTED
        assert client.publish("t", bytes(5000)) == DisconnectReasonCode.PACKET_TOO_LARGE
        for packet in (mqtt5.AuthPacket(), mqtt5.ConnectPacket("c")):
            assert Raw(server, "c", **login).ask(packet).reason_code == DisconnectReasonCode.PROTOCOL_ERROR
        refused = Raw(server, "c", **login).ask(publish("closed", b"", 0), publish("t", b"after", 1))
        assert refused.reason_code == DisconnectReasonCode.NOT_AUTHORIZED
        assert (
            Raw(server, "c", will=mqtt5.Will("closed"), **login).accepted.reason_code
            == ConnAckReasonCode.NOT_AUTHORIZED
        )
        method = Raw(server, "c", authentication_method="SCRAM").accepted
        assert method.reason_code == ConnAckReasonCode.BAD_AUTHENTICATION_METHOD
        assert stored(server, "t") == [b"a"]


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (OLD_CONNECT.replace(b"MQTT\4", b"MQTT\6"), b"\x20\2\0\1"),
        (b"\x10\x0c\0\4MQTT\4\0\0\0\0\0", b"\x20\2\0\2"),
        (OLD_CONNECT.replace(b"\4\2", b"\4\3"), b""),
        (b"GET / HTTP/1.1\r\n\r\n" + bytes(99), b""),
        (b"\x10\xff\xff\xff\xff\x01", b""),
        (b"\x10\xff\xff\x7f", b""),
        (OLD_CONNECT + b"\x32\5\0\1+\0\1", b"\x20\2\0\0"),
        (OLD_CONNECT + b"\x32\5\0\1t\0\0", b"\x20\2\0\0"),
        (OLD_CONNECT + b"\x36\5\0\1t\0\1", b"\x20\2\0\0"),
        (OLD_CONNECT + b"\x30\3\0\1\xff", b"\x20\2\0\0"),
        (OLD_CONNECT + b"\x82\2\0\1", b"\x20\2\0\0"),
    ],
)
def test_version_3_is_refused_by_closing(server, sent, answer):
    client = Raw(server)
    client.send(sent)
    assert b"".join(iter(client.frame, b"")) == answer
    assert not server.store.topics()


def test_a_message_that_could_not_be_flushed_is_not_acknowledged(server, monkeypatch):
    def fail(topics):
        raise UnavailableError("the disk is full")

    client = Raw(server, "c")
    with monkeypatch.context() as broken:
        broken.setattr(server.store, "flush", fail)
        answer = client.ask(publish("t", b"a", 1))
        assert (type(answer), answer.reason_str) == (mqtt5.DisconnectPacket, "the disk is full")
        assert Raw(server, "k", **KEPT).accepted.reason_code == ConnAckReasonCode.SERVER_UNAVAILABLE
    assert Raw(server, "c").publish("t", b"a") == PubAckReasonCode.SUCCESS


def test_a_topic_may_be_trimmed_grown_and_made_again_under_its_subscribers(server):
    store, client = server.store, Raw(server, "c", **KEPT)
    store.create_topic("t")
    client.subscribe("t", 1)
    client.leave()
    witness = Raw(server, "w")
    witness.subscribe("t", 0)
    store.write("t", Messages.of(["gone", "left"]))
    assert witness.receive().payload == b"gone"  # So it has been offered to all, and is not still on its way.
    store.trim("t", 0, 1)
    client = Raw(server, "c", **KEPT)
    assert client.receive().payload == b"left"
    store.alter_topic("t", shards=2)
    store.write("t", Messages.of(["grown"]), shard=1)
    assert client.receive().payload == b"grown"
    store.drop_topic("t")
    store.create_topic("t")
    store.write("t", Messages.of(["again"]))
    assert client.receive().payload == b"again"


def test_a_stalled_subscriber_holds_little_delays_nobody_and_loses_nothing(server, monkeypatch):
    from rsqldb_server.protocols.mqtt.connection import MqttConnection

    connections, made = [], MqttConnection.connection_made
    monkeypatch.setattr(MqttConnection, "connection_made", lambda self, to: (connections.append(self), made(self, to)))
    stalled, lively = Raw(server, "stalled"), Raw(server, "lively")
    for client in (stalled, lively):
        client.subscribe("t", 0)
    values = [number.to_bytes(2) * 20_000 for number in range(600)]
    server.store.create_topic("t")
    server.store.write("t", Messages.of(values))
    assert [lively.receive().payload for _ in values] == values
    until(lambda: not connections[0].is_writable)
    assert connections[0].transport.get_write_buffer_size() < 2 << 20
    assert [stalled.receive().payload for _ in values] == values
