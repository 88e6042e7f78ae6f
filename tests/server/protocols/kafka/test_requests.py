"""Requests made by hand: repeats, limits, faults, and all that is not supported."""

import gc
import random
import struct
import time
import tracemalloc

import pytest
from kafka.protocol.api_header import ResponseClassRegistry
from kafka.protocol.api_key import ApiKey
from kafka.protocol.consumer import FetchResponse, ListOffsetsRequest, ListOffsetsResponse
from kafka.protocol.metadata import ApiVersionsRequest, ApiVersionsResponse, MetadataRequest
from kafka.protocol.producer import ProduceResponse

from rsqldb_server.protocols.kafka import producers
from rsqldb_server.protocols.kafka.apis import APIS
from rsqldb_server.protocols.kafka.codec import frames
from rsqldb_server.protocols.kafka.codec.codes import Code
from rsqldb_server.protocols.kafka.handlers import fetching
from rsqldb_storage.errors import UnavailableError
from rsqldb_storage.messages import Messages
from rsqldb_storage.settings import TopicConfig
from tests.server.protocols.kafka import clients, raw
from tests.server.protocols.serving import server_side, until_stalled, wired
from tests.server.serving import until

OUT_OF_ORDER = (Code.OUT_OF_ORDER_SEQUENCE_NUMBER, -1)


def values(partition):
    return [record[3] for record in raw.records_of(partition.records)]


def filled(layout, rng):
    """A value for each field of a request, and one entry in each list."""
    choices = {"string": ["t", ""], "bytes": [b"", b"x"], "records": [b""], "bool": [False, True], "uuid": [None]}
    fields = {}
    for field, inner in layout.fields:
        value = filled(inner, rng) if inner else rng.choice(choices.get(field.type_str.strip("[]"), [1, 1, 2, -1, 100]))
        fields[field.name] = [value] if field.is_array() else value
    return fields


def any_request(api, version, rng):
    layout = frames.schema(api + "Request", version)
    parts = [struct.pack(">hhih", frames.key_of(api), version, 7, 0), bytes(layout.is_flexible)]
    frames._encode(layout, filled(layout, rng), parts)
    return struct.pack(">i", sum(map(len, parts))) + b"".join(parts)


def test_a_repeated_batch_is_stored_once_and_a_gap_is_refused(client, topic):
    def send(epoch, sequence, producer_id=9):
        return client.produce(topic, raw.batch([b"a", b"b"], (producer_id, epoch, sequence)))

    assert [send(0, 2 * n) for n in range(7)] == [(0, 2 * n) for n in range(7)]
    assert [send(0, 12), send(0, 4), send(0, 2)] == [(0, 12), (0, 4), (Code.DUPLICATE_SEQUENCE_NUMBER, -1)]
    assert [send(0, 16), send(0, 13), send(1, 2)] == [OUT_OF_ORDER] * 3
    assert [send(1, 0), send(0, 14)] == [(0, 14), (Code.INVALID_PRODUCER_EPOCH, -1)]
    assert [send(0, sequence, 10) for sequence in (2**31 - 1, 1, 2**31 - 1)] == [(0, 16), (0, 18), (0, 16)]


def test_a_first_batch_that_was_overtaken_is_not_taken_for_a_repeat(client, topic):
    assert client.produce(topic, raw.batch([b"second"], (9, 0, 1))) == (0, 0)
    assert client.produce(topic, raw.batch([b"first"], (9, 0, 0))) == OUT_OF_ORDER


def test_a_shard_forgets_the_producers_that_have_been_silent_longest(ours, client, topic, monkeypatch):
    monkeypatch.setattr(producers, "MAX_PRODUCERS", 10)
    for number in range(30):
        client.produce(topic, raw.batch([b"steady"], (0, 0, number)))
        client.produce(topic, raw.batch([b"once"], (1 + number, 0, 0)))
    assert len(ours.store.writers(topic, 0)) <= 10
    assert client.produce(topic, raw.batch([b"steady"], (0, 0, 27))) == (0, 54)


def test_a_bad_batch_fails_alone(client, topic):
    good = raw.batch([b"good"])
    sent = [(good[:-2] + b"x\0", 0), (good + good, 0), (good[:16] + b"\1" + good[17:], 0), (None, 0), (good, 2)]
    assert [client.produce(topic, *one)[0] for one in sent] == [
        Code.CORRUPT_MESSAGE,
        Code.INVALID_RECORD,
        Code.UNSUPPORTED_FOR_MESSAGE_FORMAT,
        Code.INVALID_RECORD,
        Code.UNKNOWN_TOPIC_OR_PARTITION,
    ]
    assert client.produce(topic, good) == (0, 0)


def test_a_write_is_not_acknowledged_until_it_is_flushed(ours, client, topic, monkeypatch):
    def fail(*_):
        raise UnavailableError("the disk is full")

    batch = raw.batch([b"a"], (9, 0, 0))
    with monkeypatch.context() as patch:
        patch.setattr(ours.store, "flush", fail)
        assert [client.produce(topic, batch) for _ in range(2)] == [(Code.KAFKA_STORAGE_ERROR, -1)] * 2
    assert client.produce(topic, batch) == (0, 0)


def test_a_fault_with_no_acknowledgement_closes_the_connection(client):
    client.send(raw.produce_request("absent", raw.batch([b"a"]), acks=0), 8)
    assert client.receive() is None


def test_replies_keep_the_order_of_their_requests(client, topic):
    produce = raw.produce_request(topic, raw.batch([b"a"]))
    latest = ListOffsetsRequest(topics=[(topic, [(0, -1)])])
    client.socket.sendall((raw.frame(produce, 8) * 3 + raw.frame(latest, 1)) * 2)
    for start in (0, 3):
        offsets = [client.reply(ProduceResponse, 8).responses[0].partition_responses[0].base_offset for _ in range(3)]
        assert offsets == [start, start + 1, start + 2]
        assert client.reply(ListOffsetsResponse, 1).topics[0].partitions[0].offset == start + 3


def test_a_fetch_waits_for_as_much_as_it_asked(ours, client, topic):
    client.send(raw.fetch_request(topic, {0: 0, 1: 0}, max_wait_ms=60_000, min_bytes=1000), 4)
    for shard, value in [(0, b"a"), (1, b"b"), (0, b"c" * 1000)]:
        time.sleep(0.03)
        ours.store.write(topic, Messages.of([value]), shard=shard)
    assert list(map(values, client.reply(FetchResponse, 4).responses[0].partitions)) == [[b"a", b"c" * 1000], [b"b"]]


def test_a_fetch_keeps_to_its_limits(ours, client, topic):
    for shard in range(2):
        ours.store.write(topic, Messages.of([b"x" * 1000] * 10), shard=shard)

    def counts(**limits):
        return [len(values(partition)) for partition in client.fetch(topic, {0: 0, 1: 0}, **limits)]

    assert [counts(), counts(partition_bytes=3500), counts(max_bytes=12_500)] == [[10, 10], [3, 3], [10, 2]]
    assert [counts(max_bytes=1), counts(partition_bytes=500)] == [[1, 0], [1, 0]]
    assert [partition.error_code for partition in client.fetch(topic, {0: 11, 1: -1, 2: 0})] == [1, 1, 3]


def test_consumers_pass_the_gaps_of_a_compacted_topic(ours, name):
    ours.store.create_topic(name, TopicConfig(compact=True, tombstone_retention_ms=0))
    ours.store.write(name, Messages.of(["1", "2", "3", "4", "5", None], keys="aabccc"))
    until(lambda: ours.store.clean() or len(ours.store.read(name, 0, 0).messages) == 2)
    for offset, expected in [(0, [1, 2]), (3, [])]:
        with clients.consumer(ours.address, settings={"enable.partition.eof": True}) as consumer:
            consumer.assign([clients.TopicPartition(name, 0, offset)])
            *found, end = clients.take(consumer, len(expected) + 1)
        assert ([message.offset() for message in found], end.error().name(), end.offset()) == (
            expected,
            "_PARTITION_EOF",
            6,
        )


def test_a_consumer_that_stops_reading_holds_one_reply(ours, client, topic):
    ours.store.write(topic, Messages.of([bytes(1 << 20)] * 20), shard=0)
    connection = server_side(client.socket)
    tracemalloc.start()
    try:
        client.socket.sendall(raw.frame(raw.fetch_request(topic, {0: 0}, partition_bytes=1 << 30), 4) * 100)
        until_stalled(connection)
        gc.collect()
        held_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 1 << 20 < held_bytes < 6 * fetching.MAX_REPLY_BYTES
    for _ in range(10):  # More than the ceiling has room for: the requests were waiting, and were not dropped.
        assert len(values(client.reply(FetchResponse, 4).responses[0].partitions[0])) == 7


@pytest.mark.parametrize(
    "sent",
    [
        b"\x7f\xff\xff\xff",
        bytes(4),
        b"GET / HTTP/1.1\r\n\r\n",
        struct.pack(">ihhih", 10, 999, 0, 1, 0),
        struct.pack(">ihhih", 10, 3, 99, 1, 0),
        struct.pack(">ihhihi", 14, 3, 1, 1, 0, 5),
    ],
    ids=["too large", "empty", "http", "unknown kind", "unknown version", "cut short"],
)
def test_a_malformed_frame_closes_its_connection_alone(ours, client, sent):
    with raw.Client(ours.ports["kafka"]) as other:
        other.socket.sendall(sent)
        assert other.receive() is None
    assert client.ask(ApiVersionsRequest(), 0).error_code == 0


def test_a_newer_client_is_told_which_versions_there_are(client):
    client.socket.sendall(struct.pack(">ihhih", 10, 18, 99, 7, 0))
    reply = client.reply(ApiVersionsResponse, 0)
    assert reply.error_code == Code.UNSUPPORTED_VERSION
    assert {ApiKey(entry.api_key).name for entry in reply.api_keys} == set(APIS)


def test_every_request_in_every_version_is_answered_or_refused_as_unsupported(tmp_path):
    rng = random.Random(1)
    kinds = {ApiKey(key).name: kind for key, kind in ResponseClassRegistry._response_class_registry.items()}
    assert len(kinds) > 50
    with wired(tmp_path, "kafka") as api:
        for name, kind in kinds.items():
            first, last, _ = APIS.get(name, (0, -1, None))
            for version in [*range(kind.max_version + 1)] * 3:
                api.store.create_topic("t", TopicConfig(shards=3, flush="async"), exist_ok=True)
                with raw.Client(api.ports["kafka"]) as client:
                    client.socket.sendall(any_request(name, version, rng))
                    frame = client.receive()
                assert frame, (name, version)
                reply = kind.decode(frame, version=version, header=True).to_dict(json=False)
                if not first <= version <= last:
                    assert "error_code': 35" in repr(reply), (name, version)
                elif name not in ("ListOffsets", "Produce"):
                    assert "error_code': 35" not in repr(reply), (name, version)


def test_topics_are_not_created_by_a_look_where_that_is_off(tmp_path):
    with (
        wired(tmp_path, "kafka", config="[server]\nauto_create_topics = false\nadvertised_host = 'db.test'") as api,
        raw.Client(api.ports["kafka"]) as client,
    ):
        reply = client.ask(MetadataRequest(topics=["new"]), 1)
        assert (reply.topics[0].error_code, reply.brokers[0].host) == (Code.UNKNOWN_TOPIC_OR_PARTITION, "db.test")


def test_a_transactional_producer_is_told_at_once(ours):
    producer = clients.producer(ours.address, {"transactional.id": "one"})
    with pytest.raises(clients.KafkaException, match="no Kafka transactions"):
        producer.init_transactions(clients.TIMEOUT_S)
