"""A short request cannot ask for endless work or memory."""

import uuid

import pytest
from kafka.protocol.admin import DescribeConfigsRequest
from kafka.protocol.consumer import ListOffsetsRequest, OffsetCommitRequest, OffsetFetchRequest
from kafka.protocol.metadata import MetadataRequest
from kafka.protocol.producer import ProduceResponse

from rsqldb_server.protocols.common import listener
from rsqldb_server.protocols.kafka import server
from rsqldb_server.protocols.kafka.codec import headers
from rsqldb_server.protocols.kafka.codec.codes import Code, fault
from rsqldb_server.protocols.kafka.handlers import producing
from rsqldb_storage.errors import UnknownTopicError
from rsqldb_storage.local import topic_registry
from tests.server.protocols.kafka import raw
from tests.server.protocols.serving import wired

GZIP = 1


def test_what_is_named_many_times_is_answered_once(client, topic):
    committed = client.ask(OffsetFetchRequest(group_id="g", topics=[(topic, [0, 1] * 50)] * 9), 1).topics
    ends = client.ask(ListOffsetsRequest(topics=[(topic, [(0, -1), (1, -1)] * 50)] * 9), 1).topics
    for topics in (committed, ends):
        assert [[partition.partition_index for partition in one.partitions] for one in topics] == [[0, 1]]
    assert len(client.ask(DescribeConfigsRequest(resources=[(2, topic, None)] * 9), 1).results) == 1


def test_a_commit_does_not_search_all_topics(tmp_path, monkeypatch):
    with wired(tmp_path, "kafka") as api, raw.Client(api.ports["kafka"]) as client:
        api.store.create_topic("t")
        monkeypatch.setattr(topic_registry, "did_you_mean", lambda name, _: searched.append(name) or "")
        searched, request = [], OffsetCommitRequest(group_id="g", topics=[("t", [(0, 1, -1, "")])])
        assert client.ask(request, 7).topics[0].partitions[0].error_code == 0
        assert searched == []


def test_a_fault_suggests_no_other_topic():
    assert fault(UnknownTopicError("there is no topic 'a'; did you mean 'b'?"))["error_message"].endswith("'a'")


def test_topics_are_found_by_id(client, topic):
    def look_up(*topics):
        return client.ask(MetadataRequest(topics=list(topics)), 12).topics

    known = look_up((None, topic))[0].topic_id
    found = look_up((known, None), (uuid.uuid4(), None), (known, ""))
    assert [(one.name, one.error_code) for one in found] == [(topic, 0), ("", Code.UNKNOWN_TOPIC_ID)]


def test_looking_creates_only_so_many_topics(ours, client, name, monkeypatch):
    monkeypatch.setattr(listener, "MAX_AUTO_TOPICS", len(ours.store.topics()) + 2)
    monkeypatch.setattr(listener, "_CHECK_INTERVAL_S", 0)
    found = client.ask(MetadataRequest(topics=[f"{name}-{n}" for n in range(3)]), 1).topics
    assert [one.error_code for one in found] == [0, 0, Code.UNKNOWN_TOPIC_OR_PARTITION]


def test_a_record_has_only_so_many_headers(client, topic):
    def send(count):
        return client.produce(topic, raw.batch([(raw.TIME_MS, None, b"v", [("", b"")] * count)], codec=GZIP))[0]

    assert (send(headers.MAX_HEADERS), send(headers.MAX_HEADERS + 1)) == (0, Code.INVALID_RECORD)


@pytest.mark.parametrize("time_ms", [raw.TIME_MS * 1000, raw.TIME_MS * 1_000_000, -(2**62)])
def test_a_time_that_sql_cannot_hold_is_refused(client, topic, time_ms):
    assert client.produce(topic, raw.batch([b"sound", (time_ms, None, b"v", [])])) == (Code.INVALID_TIMESTAMP, -1)


def test_other_producers_wait_for_only_a_few_compressed_requests(ours, client, topic, monkeypatch):
    def add_to(production, appender):
        rounds.append(ours.store.flushes[0])
        return real_add_to(production, appender)

    real_add_to, rounds, count = producing.PendingProduce.add_to, [], 3 * server.MAX_COMPRESSED_REQUESTS + 1
    monkeypatch.setattr(producing.PendingProduce, "add_to", add_to)
    client.socket.sendall(raw.frame(raw.produce_request(topic, raw.batch([bytes(999)], codec=GZIP)), 8) * count)
    replies = [client.reply(ProduceResponse, 8).responses[0].partition_responses[0] for _ in range(count)]
    assert [reply.base_offset for reply in replies] == list(range(count))
    assert max(map(rounds.count, rounds)) <= server.MAX_COMPRESSED_REQUESTS
