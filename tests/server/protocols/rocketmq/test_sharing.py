"""What RocketMQ's clients write, the others read, and the reverse."""

import json
import random
import zlib

import confluent_kafka
import numpy as np
import pyarrow as pa
import pytest
from paho.mqtt import publish

from rsqldb_server.protocols.common.group_commit import messages_in as messages_in_round
from rsqldb_server.protocols.common.packed_messages import PackedMessages
from rsqldb_server.protocols.common.rows import rows_of
from rsqldb_server.protocols.rocketmq import mapping
from rsqldb_server.protocols.rocketmq.handlers import batching
from rsqldb_storage import lookup
from rsqldb_storage.codecs.rocketmq import batches, properties, stored
from rsqldb_storage.codecs.rocketmq.codes import RequestCode, ResponseCode
from rsqldb_storage.messages import Messages, Values
from tests.server.protocols.rocketmq.client import Client, Message, messages_in

PACKERS = {
    0x301: zlib.compress,
    0x101: lambda body: pa.compress(body, "lz4", asbytes=True),
    0x201: lambda body: pa.compress(body, "zstd", asbytes=True),
}


def test_sql_reads_compressed_sends_and_its_result_is_pulled(server, client):
    server.submit("CREATE TABLE sales (shop STRING, price INT); CREATE TABLE dear (shop STRING, price INT)")
    for price, (flag, pack) in enumerate(PACKERS.items()):
        client.send("sales", pack(json.dumps({"shop": "é", "price": price}).encode()), f=flag)
    assert server.query("SELECT shop, SUM(price) AS total FROM sales GROUP BY shop") == [("é", 3)]
    server.post("/scripts", "INSERT INTO dear SELECT * FROM sales WHERE price = 2")
    assert [json.loads(message.body) for message in client.read("dear")] == [{"shop": "é", "price": 2}]


def test_what_came_over_http_and_mqtt_is_pulled(server, client):
    server.produce("readings", {"n": 1})
    publish.single("readings/7/temp", b"21", qos=1, hostname="127.0.0.1", port=server.ports["mqtt"])
    over_http, over_mqtt = client.read("readings")
    assert json.loads(over_http.body) == {"n": 1}
    assert over_mqtt == Message(b"21", {"KEYS": "readings/7/temp"})


def test_keys_tags_and_headers_to_and_from_kafka(server, client):
    client.send("mixed", zlib.compress(b"ours"), {"KEYS": "k", "TAGS": "red", "city": "Zürich"}, f=0x301, h=7)
    address = {"bootstrap.servers": f"127.0.0.1:{server.ports['kafka']}"}
    producer = confluent_kafka.Producer(address | {"compression.type": "zstd"})
    producer.produce("mixed", b"theirs" * 99, b"key", headers={"rsqldb.tag": "blue", "size": "9"})
    assert producer.flush(60) == 0
    assert client.read("mixed", subscription="blue") == [
        Message(b"theirs" * 99, {"KEYS": "key", "TAGS": "blue", "size": "9"})
    ]
    consumer = confluent_kafka.Consumer(address | {"group.id": "mixers"})
    consumer.assign([confluent_kafka.TopicPartition("mixed", 0, 0)])
    record = consumer.poll(60)
    consumer.commit(record, asynchronous=False)
    consumer.close()
    assert (record.value(), record.key()) == (b"ours", b"k")
    assert dict(record.headers()) == {"rsqldb.tag": b"red", "city": "Zürich".encode()}
    offset = client.call(RequestCode.QUERY_CONSUMER_OFFSET, consumerGroup="mixers", topic="mixed", queueId=0)
    assert offset.fields["offset"] == "1"


def test_each_key_and_the_id_are_indexed(server, client):
    client.send("keyed", b"x", {"KEYS": "order-1 user-2", "UNIQ_KEY": "ID1"})
    for key in ("order-1", "user-2", "order-1 user-2", "ID1"):
        assert [found.messages.values[0] for found in lookup.by_key(server.store, "keyed", key)] == [b"x"]


def test_what_properties_cannot_hold_stops_no_queue(server, client):
    headers = ['{"big":"%s","small":"1"}' % ("x" * 40_000), '{"a":"\\u0001","b":"2"}', "no JSON", '{"$rocketmq":"x"}']
    server.store.create_topic("odd")
    keys = Values.from_list([None, None, b"\xff\1", b"k" * 40_000])
    server.store.write("odd", Messages(Values.from_list(["a", "b", None, ""]), keys, headers=Values.from_list(headers)))
    assert client.read("odd") == [
        Message(b"a", {"small": "1", "RSQLDB_LEFT_OUT": "1"}),
        Message(b"b", {"b": "2", "RSQLDB_LEFT_OUT": "1"}),
        Message(b"", {"RSQLDB_KEY_HEX": "0xff01"}),
        Message(b"", {"RSQLDB_EMPTY": "true", "RSQLDB_LEFT_OUT": "1"}),
    ]
    client.send("odd", b"", {"RSQLDB_KEY_HEX": "0xff01", "$mqtt.retain": "1"})
    again = server.store.read("odd", 0, 4).messages
    assert (again.keys[0], again.values[0], b"mqtt" in again.headers[0]) == (b"\xff\1", None, False)


def test_odd_keys_tags_and_values_come_in_as_they_went_out(server, client):
    written = Messages.of([b"", None, b"x"], keys=[b"", b"\xff", None], tags=[b"\1", None, b""])
    client.send_batch("escaped", zip(written.values.to_list(), properties.of_messages(written).to_list(), strict=True))
    read = server.store.read("escaped", 0, 0).messages
    assert [column.to_list() for column in read.text_columns[:3]] == [
        column.to_list() for column in written.text_columns[:3]
    ]


def test_a_message_from_elsewhere_keeps_its_id_through_retries(server, client):
    server.produce("plain", {"n": 1})
    position = int.from_bytes(client.pull("plain").body[28:36], "big")
    client.call(RequestCode.CONSUMER_SEND_MSG_BACK, group="readers", offset=position, delayLevel=0, originTopic="plain")
    (again,) = client.read("%RETRY%readers")
    assert again.properties["RETRY_TOPIC"] == "plain"
    assert int(again.properties["UNIQ_KEY"][-16:], 16) == position
    assert messages_in(client.call(RequestCode.VIEW_MESSAGE_BY_ID, offset=position))[0].body == again.body


@pytest.mark.parametrize("binary", [False, True])
def test_the_long_form_of_a_send_in_either_kind_of_header(server, binary):
    with Client(server, binary=binary) as client:
        fields = {"topic": f"long-{binary}", "queueId": 0, "bornTimestamp": 99, "properties": "TAGS\1a"}
        assert client.call(RequestCode.SEND_MESSAGE, b"x", **fields).is_binary == binary
        reply = client.pull(f"long-{binary}")
    assert messages_in(reply) == [Message(b"x", {"TAGS": "a"})]
    assert stored.decode(reply.body).born_ms.tolist() == [99]


def test_a_batch_by_the_column_is_as_its_messages_one_by_one():
    choose = random.Random(1).choice
    names = ["KEYS", "TAGS", "WAIT", "UNIQ_KEY", "a%b", "é", "$x", "RSQLDB_EMPTY", ""]
    values = ["v", "two words", "%s", "€"] * 9 + ["", '"', "\\", "\n", "\1", "\2", "\2\n"]
    note = mapping.ExtraProperties(5)
    contents, expected = [], []
    for time_ms in range(1000):
        shape, ending = [choose(names) for _ in range(choose(range(4)))], choose(["", "\2"])
        texts = [
            "\2".join(f"{name}\1{choose(values)}" for name in choose([shape] * 9 + [shape[::-1]])) + ending
            for _ in "abc"
        ]
        bodies = [choose([b"body", b"two\nlines"] * 10 + [b""]) for _ in texts]
        batch = batches.encode(Values.from_list(bodies), Values.from_list(texts))
        for number in range(choose([1, 2])):
            contents.append(batching.convert(batch, note, time_ms + number))
            expected += [mapping.to_row(*one, note.text(), time_ms + number) for one in zip(bodies, texts, strict=True)]
    assert set(map(type, contents)) == {list, PackedMessages, Messages}
    for row, alone in zip(rows_of(messages_in_round(contents)), expected, strict=True):
        assert (*row[:3], json.loads(row[3]), *row[4:]) == (*alone[:3], json.loads(alone[3]), *alone[4:])


def test_an_expired_offset_is_moved_on(server, client):
    client.send_batch("trimmed", [(b"a", ""), (b"b", ""), (b"c", "")])
    server.store.trim("trimmed", 0, 2)
    assert client.pull("trimmed", 0, expect=ResponseCode.PULL_OFFSET_MOVED).fields["nextBeginOffset"] == "2"
    client.call(
        RequestCode.QUERY_CONSUMER_OFFSET,
        expect=ResponseCode.QUERY_NOT_FOUND,
        consumerGroup="new",
        topic="trimmed",
        queueId=0,
    )


def test_each_id_in_the_reply_to_a_batch_leads_to_its_message(client):
    bodies = [b"%d" % number for number in range(20)]
    each = client.send_batch("ids", [(body, "") for body in bodies]).fields["msgId"].split(",")
    alone = client.send("ids", b"alone").fields["msgId"]
    assert {(one[:-16], one.upper() == one) for one in each} == {(alone[:-16], True)}
    found = [client.call(RequestCode.VIEW_MESSAGE_BY_ID, offset=int(one[-16:], 16)) for one in (*each, alone)]
    assert [messages_in(reply)[0].body for reply in found] == [*bodies, b"alone"]


def test_only_an_empty_queue_has_no_earliest_time(server, client):
    def earliest():
        return client.call(RequestCode.GET_EARLIEST_MSG_STORETIME, topic="dated", queueId=0).fields["timestamp"]

    client.create("dated")
    assert earliest() == "-1"
    server.store.write("dated", Messages(Values.from_list("ab"), times=np.array([0, 7])))
    assert earliest() == "0"
    server.store.trim("dated", 0, 1)
    assert earliest() == "7"
