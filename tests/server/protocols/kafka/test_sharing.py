"""Kafka's clients share topics and groups with SQL, HTTP, MQTT and the commands."""

import json

from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from rsqldb_storage import lookup
from tests.server.protocols.kafka.clients import consumer, read, send, take
from tests.server.protocols.mqtt.clients import Paho


def test_sql_reads_what_a_producer_sent_and_a_consumer_reads_the_result(ours):
    ours.submit("""
        CREATE TABLE orders (
            amount INT, who STRING METADATA FROM 'key', label STRING METADATA FROM 'tag',
            notes MAP<STRING, STRING> METADATA FROM 'headers'
        );
        CREATE TABLE large (
            amount INT, via STRING, who STRING METADATA FROM 'key', label STRING METADATA FROM 'tag',
            notes MAP<STRING, STRING> METADATA FROM 'headers'
        );
    """)
    ours.post(
        "/scripts", "INSERT INTO large SELECT amount, notes['via'], who, label, notes FROM orders WHERE amount > 5"
    )
    headers = [("via", b"web"), ("raw", b"\xff"), ("rsqldb.tag", b"paid")]
    send(ours.address, "orders", [{"key": "ann", "value": f'{{"amount": {n}}}', "headers": headers} for n in (3, 9)])
    (message,) = read(ours.address, "large", 1)
    assert (message.key(), message.headers()) == (b"ann", headers)
    assert json.loads(message.value()) == {"amount": 9, "via": "web"}


def test_a_group_reads_what_came_over_http_from_where_it_was_put(ours, name):
    ours.produce(name, {"n": 1}, {"n": 2}, {"n": 3})
    ours.store.groups.reset(name, name, offset=1)
    with consumer(ours.address, name) as member:
        member.subscribe([name])
        (message,) = take(member, 1)
        member.commit(message, asynchronous=False)
    assert json.loads(message.value()) == {"n": 2}
    assert [(row.offset, row.lag) for row in ours.store.groups.describe() if row.group == name] == [(2, 1)]


def test_a_message_is_found_by_the_keys_in_its_header(ours, name):
    send(ours.address, name, [{"value": "sent", "headers": {"rsqldb.keys": "order-7\nuser-3"}}])
    assert [found.messages.values[0] for found in lookup.by_key(ours.store, name, "user-3")] == [b"sent"]


def test_to_and_from_mqtt(ours, name):
    properties = Properties(PacketTypes.PUBLISH)
    properties.UserProperty = pairs = [("unit", "°C"), ("rsqldb.tag", "indoor")]
    with Paho(ours) as sensor:
        sensor.publish(f"{name}/17/temp", "21.5", properties=properties)
        (message,) = read(ours.address, name, 1)
        assert (message.key().decode(), message.value()) == (f"{name}/17/temp", b"21.5")
        assert message.headers() == [(header, text.encode()) for header, text in pairs]
        sensor.subscribe(f"{name}/+/valve")
        send(ours.address, name, [{"key": f"{name}/17/valve", "value": "open", "headers": pairs}])
        (order,) = sensor.take(1)
        assert (order.topic, order.payload, order.properties.UserProperty) == (f"{name}/17/valve", b"open", pairs)
