import threading
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

from rsqldb_storage.brokers.rocketmq import sends
from rsqldb_storage.brokers.rocketmq.producer import leases
from rsqldb_storage.brokers.rocketmq.remoting.connection import BrokerConnection
from rsqldb_storage.codecs.rocketmq.codes import RequestCode
from rsqldb_storage.errors import BrokerDownError, FencedError
from rsqldb_storage.messages import Messages, ProducerSequence
from rsqldb_storage.settings import TopicConfig
from tests.storage.brokers.rocketmq.access import new_topic, values

STEP = Messages.of([f"row {n % 150}" for n in range(200)], [f"key {n % 150}" for n in range(200)])
ROWS = sorted(STEP.values.to_list())


@contextmanager
def breaking_after(rounds, topic):
    """Small batches, and a connection that breaks just after so many rounds of them were stored."""
    exchange, sent = BrokerConnection.exchange, []

    def breaking(connection, asked):
        replies = exchange(connection, asked)
        if asked[0].code == RequestCode.SEND_BATCH_MESSAGE and asked[0].fields["b"] == topic:
            sent.append(asked)
            if len(sent) == rounds:
                connection.close()
                raise BrokerDownError("the reply was lost")
        return replies

    with pytest.MonkeyPatch.context() as patch, pytest.raises(BrokerDownError, match="reply was lost"):
        patch.setattr(BrokerConnection, "exchange", breaking)
        patch.setattr(sends, "_BATCH_BYTES", 6000)
        yield


def test_a_write_that_landed_in_part_is_finished_by_its_own_process(rocketmq, connect):
    adapter = connect(rocketmq.address)
    topic = new_topic(adapter, 3)
    with breaking_after(2, topic):
        adapter.write(topic, STEP, None, ProducerSequence("w", 1, 1))
    assert adapter.write(topic, STEP, None, ProducerSequence("w", 1, 1))
    assert adapter.write(topic, STEP, None, ProducerSequence("w", 1, 1)) == {}
    assert sorted(values(adapter, topic)) == ROWS


def test_or_by_another_after_other_writers_and_with_more_queues_and_in_another_order(rocketmq, connect):
    first, second = connect(rocketmq.address), connect(rocketmq.address)
    topic = new_topic(first, 2)
    first.write(topic, Messages.of(["earlier"], ["k"]), None, ProducerSequence("w", 1, 1))
    with breaking_after(3, topic):
        first.write(topic, STEP, None, ProducerSequence("w", 1, 2))
    second.write(topic, STEP, None, ProducerSequence("other", 7, 9))
    second.write(topic, STEP, None, None)
    second.alter_topic(topic, TopicConfig(shards=2), TopicConfig(shards=5))
    assert second.write(topic, Messages.of(["earlier"], ["k"]), None, ProducerSequence("w", 2, 1)) == {}
    second.write(topic, STEP.take(np.arange(200)[::-1]), None, ProducerSequence("w", 2, 2))
    assert sorted(values(second, topic)) == sorted([b"earlier", *ROWS * 3])


def test_a_send_that_timed_out_on_a_frozen_broker_is_not_repeated(rocketmq, connect, monkeypatch):
    adapter, exchange = connect(rocketmq.address), BrokerConnection.exchange
    topic = new_topic(adapter)

    def freezing(connection, asked):
        if asked[0].fields.get("b") != topic:
            return exchange(connection, asked)
        with rocketmq.paused(), ExitStack() as stack:
            stack.callback(connection._socket.settimeout, connection._socket.gettimeout())
            connection._socket.settimeout(0.5)  # For this send alone.
            return exchange(connection, asked)

    with monkeypatch.context() as patch, pytest.raises(BrokerDownError, match="has not answered for"):
        patch.setattr(BrokerConnection, "exchange", freezing)
        adapter.write(topic, STEP, None, ProducerSequence("w", 1, 1))
    assert adapter.write(topic, STEP, None, ProducerSequence("w", 1, 1)) == {}
    assert sorted(values(adapter, topic)) == ROWS


def test_a_second_copy_takes_over_from_one_that_is_writing(rocketmq, connect):
    topic, started, fenced = new_topic(connect(rocketmq.address)), threading.Event(), []

    def write_steps(adapter, epoch, steps):
        for step in range(1, steps):
            adapter.write(topic, Messages.of([str(step)]), None, ProducerSequence("w", epoch, step))
            started.set()

    def first_copy():
        with pytest.raises(FencedError, match="another run has taken over") as caught:
            write_steps(connect(rocketmq.address), 1, 10**6)
        fenced.append(caught.value)

    thread = threading.Thread(target=first_copy)
    thread.start()
    assert started.wait(60)
    second = connect(rocketmq.address)
    write_steps(second, 2, 2)
    thread.join()
    steps = second.bounds(topic)[0].next_offset + 5
    write_steps(second, 2, steps)
    assert fenced
    assert values(second, topic) == [str(step).encode() for step in range(1, steps)]


def test_a_holder_that_the_broker_does_not_list_is_fenced_too(rocketmq, connect, monkeypatch):
    monkeypatch.setattr(leases.Lease, "_may_be_connected", lambda lease, holders: False)
    old, new = connect(rocketmq.address), connect(rocketmq.address)
    topic = new_topic(old)
    old.write(topic, Messages.of(["a"]), 0, ProducerSequence("w", 1, 1))
    new.write(topic, Messages.of(["b"]), 0, ProducerSequence("w", 2, 2))
    with pytest.raises(FencedError):
        old.write(topic, Messages.of(["stale"]), 0, ProducerSequence("w", 1, 2))
    assert values(new, topic) == [b"a", b"b"]


def test_what_a_frozen_process_adds_to_an_own_topic_is_not_read(rocketmq, connect, monkeypatch):
    monkeypatch.setattr(leases, "_TAKEOVER_S", 0)
    old, new = connect(rocketmq.address), connect(rocketmq.address)
    topic = new_topic(old, own=True)
    monkeypatch.setattr(leases.Lease, "check", lambda lease: None)
    monkeypatch.setattr(leases, "_GOOD_S", float("inf"))
    for adapter, value, stamp in [(old, "a", (1, 1)), (new, "b", (2, 2)), (old, "stale", (1, 2)), (new, "c", (2, 3))]:
        assert adapter.write(topic, Messages.of([value]), 0, ProducerSequence("w", *stamp))
    assert values(new, topic) == [b"a", b"b", b"c"]
