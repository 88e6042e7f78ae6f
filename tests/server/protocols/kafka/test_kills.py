"""A real `rsqldb serve` under `kill -9`."""

from contextlib import ExitStack

import pytest
from confluent_kafka import TopicPartition
from kafka.protocol.metadata import MetadataRequest

from rsqldb_server.protocols.kafka.codec.codes import Code
from tests.server.protocols.kafka import clients, raw
from tests.server.protocols.serving import WiredProcess
from tests.server.serving import until
from tests.storage.servers import reserved_port


@pytest.fixture
def restart(tmp_path):
    """Kills the server, if there is one, and starts it on the same port, which it gives."""
    servers = []

    def restart():
        if servers:
            servers[-1].kill()
        servers.append(stack.enter_context(WiredProcess(tmp_path, "kafka", ports={"kafka": port})))
        return port

    with reserved_port() as port, ExitStack() as stack:
        yield restart


def test_an_idempotent_producer_and_its_group_lose_and_repeat_nothing(restart):
    def start_sending(numbers):
        for number in numbers:
            producer.produce("t", b"%d" % number, on_delivery=lambda error, _: outcomes.append(error))
        until(lambda: producer.poll(0.001) is not None and len(outcomes) > numbers.start)

    address, count, outcomes = f"127.0.0.1:{restart()}", 12_000, []
    producer = clients.producer(address, {"enable.idempotence": True, "batch.num.messages": 10})
    clients.create(address, "t")
    with clients.consumer(address, "g") as member:
        member.subscribe(["t"])
        start_sending(range(100))
        clients.take(member, 100)
        member.commit(offsets=[TopicPartition("t", 0, 100, "a note")], asynchronous=False)
        for numbers in (range(100, count // 2), range(count // 2, count)):
            start_sending(numbers)
            restart()
            assert producer.flush(60) == 0
        assert outcomes == [None] * count
        (committed,) = member.committed([TopicPartition("t", 0)], clients.TIMEOUT_S)
        assert (committed.offset, committed.metadata) == (100, "a note")
        until(lambda: count - 1 in [message.offset() for message in member.consume(count, 0.05)])
        assert member.get_watermark_offsets(TopicPartition("t", 0), clients.TIMEOUT_S) == (0, count)
    assert [int(message.value()) for message in clients.read(address, "t", count)] == list(range(count))


def test_a_batch_whose_reply_was_lost_is_known_after_a_kill(restart):
    first, second = (raw.batch([b"%d" % sequence], (9, 0, sequence)) for sequence in range(2))
    with raw.Client(restart()) as client:
        client.ask(MetadataRequest(topics=["t"]), 1)
        assert client.produce("t", first) == (0, 0)
    with raw.Client(restart()) as client:
        assert client.produce("t", first) == (Code.DUPLICATE_SEQUENCE_NUMBER, -1)
        assert client.produce("t", second) == (0, 1)
