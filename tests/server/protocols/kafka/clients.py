"""confluent-kafka, set up not to dawdle."""

import subprocess
import time
from contextlib import contextmanager

import pytest
from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

from tests.server.serving import until

TIMEOUT_S = 60
_QUICK = {"log_level": 0, "retry.backoff.ms": 20, "reconnect.backoff.ms": 20, "reconnect.backoff.max.ms": 100}


def login(user, password):
    return {
        "security.protocol": "SASL_PLAINTEXT",
        "sasl.mechanism": "PLAIN",
        "sasl.username": user,
        "sasl.password": password,
    }


def admin(address, settings=None):
    return AdminClient({"bootstrap.servers": address, **_QUICK, **(settings or {})})


def producer(address, settings=None):
    return Producer({"bootstrap.servers": address, **_QUICK, **(settings or {})})


@contextmanager
def consumer(address, group="nobody", settings=None):
    defaults = {
        "group.id": group,
        "auto.offset.reset": "earliest",
        "enable.auto.commit": False,
        "check.crcs": True,
        "fetch.wait.max.ms": 20,
        "heartbeat.interval.ms": 50,
        "session.timeout.ms": 2000 * TIMEOUT_S,  # So that no test mistakes a member's expiry for its leaving.
    }
    client = Consumer({"bootstrap.servers": address, **_QUICK, **defaults, **(settings or {})})
    try:
        yield client
    finally:
        client.close()


def result(futures):
    (future,) = futures.values()
    return future.result(TIMEOUT_S)


def refusal(action):
    """The name of the error."""
    with pytest.raises(KafkaException) as raised:
        action()
    return raised.value.args[0].name()


def once_ready(action):
    """Kafka announces a leader or a coordinator a moment before it serves, and librdkafka passes the refusals on.

    Which refusal comes depends on how far the broker has got, so only one that lasts counts.
    """
    deadline_s = time.monotonic() + TIMEOUT_S
    while True:
        try:
            return action()
        except KafkaException:
            if time.monotonic() > deadline_s:
                raise
        time.sleep(0.02)


def create(address, topic, partitions=1, config=None, settings=None):
    """Returns once it takes writes. Before, a producer's second batch could overtake a first that was refused."""
    client = admin(address, settings)
    result(client.create_topics([NewTopic(topic, partitions, 1, config=config or {})]))
    until(lambda: topic in client.list_topics(timeout=TIMEOUT_S).topics)
    ends = {TopicPartition(topic, number): OffsetSpec.latest() for number in range(partitions)}
    once_ready(lambda: [end.result(TIMEOUT_S) for end in client.list_offsets(ends).values()])


def send(address, topic, records, settings=None):
    """Each record is a value, or the arguments of `produce`. Gives each one's offset, or the name of its error."""
    return deliver(producer(address, settings), topic, records)


def deliver(client, topic, records):
    outcomes = {}
    for number, record in enumerate(records):

        def delivered(error, message, number=number):
            outcomes[number] = error.name() if error else message.offset()

        client.produce(topic, on_delivery=delivered, **(record if isinstance(record, dict) else {"value": record}))
    assert client.flush(TIMEOUT_S) == 0
    return [outcomes[number] for number in range(len(outcomes))]


def take(client, count):
    messages, deadline_s = [], time.monotonic() + TIMEOUT_S
    while len(messages) < count:
        assert time.monotonic() < deadline_s, f"only {len(messages)} of {count} messages came"
        messages += client.consume(count - len(messages), 0.05)
    return messages


def read(address, topic, count, partition=0, offset=0, settings=None):
    with consumer(address, settings=settings) as client:
        client.assign([TopicPartition(topic, partition, offset)])
        messages = take(client, count)
    assert [message.error() for message in messages] == [None] * count
    return messages


def kcat(address, *arguments, text=None):
    settings = ["-m", str(TIMEOUT_S), "-X", "fetch.wait.max.ms=20", "-X", "check.crcs=true"]
    command = ["kcat", "-b", address, *settings, *arguments]
    done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", timeout=TIMEOUT_S)
    assert done.returncode == 0, done.stderr
    return done.stdout
