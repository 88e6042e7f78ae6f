"""Seeded damage to packets, and the three matchers of filters against paho's."""

import logging
import random
from contextlib import suppress

import mqtt5
import pytest
from mqtt5 import QoS
from paho.mqtt.client import topic_matches_sub

from rsqldb_engine.connectors.protocols import RawBatch
from rsqldb_engine.connectors.topic import subtopics
from rsqldb_server.protocols.common.connection import MalformedError
from rsqldb_server.protocols.mqtt.packets import codec
from rsqldb_server.protocols.mqtt.subscriptions import FilterIndex, MqttSubscription, Tree
from rsqldb_storage.messages import Messages
from tests.server.protocols.mqtt.clients import Raw, publish

WILL = mqtt5.Will("t/w", payload=b"x", qos=QoS(1), user_properties=[("a", "b")], will_delay_interval=0)
SOUND = {
    4: [
        b"\x10\x1b\0\4MQTT\4\xce\0\x3c\0\1c\0\1t\0\1x\0\1u\0\1p",
        b"\x34\x08\0\3t/a\0\1x",
        b"\x31\4\0\1tx",
        b"\x82\x0c\0\1\0\3t/#\2\0\1t\0",
        b"\xa2\5\0\1\0\1t",
        *(head + b"\0\1" for head in (codec.PUBACK, codec.PUBREC, codec.PUBREL, codec.PUBCOMP)),
        b"\xc0\0",
    ],
    5: [
        packet.write()
        for packet in (
            mqtt5.ConnectPacket("c", will=WILL, username="u", password=b"p", receive_max=5, session_expiry_interval=1),
            publish(
                "t/a", b"x", 2, topic_alias=1, correlation_data=b"c", response_topic="r", message_expiry_interval=5
            ),
            publish("t", b"x", 1, retain=True, user_properties=[("a", "b")], content_type="c"),
            mqtt5.SubscribePacket(1, [mqtt5.TopicFilter("t/#")], subscription_id=300),
            mqtt5.UnsubscribePacket(1, ["t"]),
            mqtt5.PubRecPacket(1, reason_str="why"),
            mqtt5.PubRelPacket(1),
            mqtt5.DisconnectPacket(session_expiry_interval=0),
        )
    ],
}


def damaged(chance, frame):
    data = bytearray(frame)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(data))
        data[at : at + chance.choice([0, 1, 1, 1, 2])] = [
            chance.choice([0, 1, 2, 127, 128, 255, chance.randrange(256)])
        ]
    if len(data) > 1 and chance.random() < 0.8:
        data[1] = len(data) - 2
    return bytes(data)


@pytest.mark.parametrize("version", SOUND)
def test_a_damaged_packet_is_read_or_called_malformed(version, capfd):
    chance, outcomes = random.Random(version), set()
    for frame in SOUND[version]:
        codec.read(frame, version)
    for _ in range(20_000):
        data = damaged(chance, chance.choice(SOUND[version]))
        try:
            if (size := codec.frame_bytes(data, 0)) and size <= len(data):
                if data[0] == 0x10:
                    codec.version_of(data[:size])
                outcomes.add(type(codec.read(data[:size], version)))
        except MalformedError:
            outcomes.add(MalformedError)
    assert {MalformedError, mqtt5.ConnectPacket, mqtt5.PublishPacket, mqtt5.SubscribePacket} <= outcomes
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("version", SOUND)
def test_damaged_conversations_harm_no_other(server, version, caplog):
    chance, bystander = random.Random(version), Raw(server, "bystander")
    bystander.subscribe("calm", 0)
    for _ in range(250):
        frames = [SOUND[version][0], *chance.choices(SOUND[version][1:], k=4)]
        at = chance.randrange(len(frames))
        client = Raw(server)
        with suppress(OSError):
            client.send(*frames[:at], damaged(chance, frames[at]), *frames[at + 1 :])
            client.socket.shutdown(1)
            while client.frame():
                pass
    Raw(server, "p").publish("calm", b"still here")
    assert bystander.receive().payload == b"still here"
    assert [record.message for record in caplog.records if record.levelno >= logging.ERROR] == []


def test_filters_match_as_in_paho():
    chance = random.Random(1)

    def path(levels):
        return "/".join(chance.choices(levels, k=chance.randint(1, 4)))

    names = sorted({path(["a", "b.", "", "$c"]) for _ in range(300)} - {""})
    for pattern in {path(["a", "b.", "", "$c", "+"]) + chance.choice(["", "/#"]) for _ in range(200)} - {""} | {"#"}:
        subscription, tree = MqttSubscription(pattern, "", 0, False, False, None, {}), Tree()
        tree.add("owner", subscription)
        expected = [name for name in names if topic_matches_sub(pattern, name)]
        assert [name for name in names if tree.matching(name)] == expected
        assert [name for name in names if subscription.matches(name)] == expected
        assert all(tree.reaches(name) == subscription.matches(name, or_below=True) for name in names)
        assert all(tree.reaches(name) == FilterIndex([subscription]).has(name) for name in names)
        assert all(tree.reaches(subtopics.root_of(name)) for name in expected)
        root = subtopics.root_of(pattern)
        if not subtopics.is_filter(root):
            within = [name for name in names if subtopics.root_of(name) == root]
            piece = RawBatch(0, 0, len(within), 0, Messages.of(within, within))
            found = subtopics.matching(piece, pattern).payload.values.to_list()
            assert found == [name.encode() for name in expected if name in within]
        tree.remove("owner", subscription)
        assert tree.is_empty
