"""What confluent-kafka and kcat do, each against this server and against Kafka itself."""

import json
import shutil
import time

import pytest
from confluent_kafka import OFFSET_END, OFFSET_INVALID, ConsumerGroupState, ConsumerGroupTopicPartitions, TopicPartition
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, NewPartitions, NewTopic

from tests.isolation import skip_or_fail
from tests.server.protocols.kafka import clients
from tests.server.protocols.kafka.clients import TIMEOUT_S, consumer, create, deliver, read, refusal, result, send, take
from tests.server.serving import until
from tools.brokers.broker import PASSWORD, USER

pytestmark = pytest.mark.brokers

COMPRESSIONS = ["none", "gzip", "snappy", "lz4", "zstd"]


@pytest.fixture
def kcat(broker):
    if not shutil.which("kcat"):
        skip_or_fail("this test needs kcat: apt install kcat")
    return lambda *arguments, text=None: clients.kcat(broker.address, *arguments, text=text)


def test_records_come_back_as_they_were_sent(broker, name):
    now_ms = int(time.time() * 1000)
    records = [
        {"key": b"k", "value": b"plain", "headers": None},
        {"key": None, "value": b"", "headers": [("a", b"1"), ("\xe9", "東京".encode())]},
        {"key": b"", "value": None, "headers": [("a", b"1"), ("a", b"2"), ("raw", b"\xff\x00"), ("null", None)]},
        {"key": b"\x00\n\xff", "value": b"two\nlines\n", "headers": [("$own", b"x"), ("rsqldb.tag", b"paid")]},
        {"key": b"k" * 300, "value": bytes(range(256)) * 2000, "headers": None},
    ]
    records = [{**record, "timestamp": now_ms - 1000 * (n % 3)} for n, record in enumerate(records)]
    create(broker.address, name)
    assert send(broker.address, name, records) == [0, 1, 2, 3, 4]
    found = read(broker.address, name, len(records))
    assert records == [
        {"key": m.key(), "value": m.value(), "headers": m.headers(), "timestamp": m.timestamp()[1]} for m in found
    ]


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_an_idempotent_producer_with_each_compression(broker, name, compression):
    values = [b"message %d " % n * (n % 20) for n in range(3000)]
    settings = {"compression.type": compression, "enable.idempotence": True, "batch.num.messages": 200}
    create(broker.address, name)
    assert send(broker.address, name, values, settings) == list(range(3000))
    assert [message.value() for message in read(broker.address, name, 3000)] == values


@pytest.mark.parametrize("acks", ["1", "all"])
def test_a_first_write_creates_its_topic(broker, name, acks):
    # One by one: Kafka may refuse the first at first, and the second would then overtake it.
    assert [send(broker.address, name, [value], {"acks": acks}) for value in (b"a", b"b")] == [[0], [1]]
    assert [message.value() for message in read(broker.address, name, 2)] == [b"a", b"b"]


def test_a_write_that_wants_no_answer(broker, name):
    # Kafka announces a new topic a moment before it takes writes for it, and drops those that it cannot ask for again.
    assert send(broker.address, name, [b"a"]) == [0]
    client = clients.producer(broker.address, {"acks": "0"})  # It stays, as a reset connection can lose what is unread.
    assert deliver(client, name, [b"b", b"c"]) == [None, None]
    assert [message.value() for message in read(broker.address, name, 3)] == [b"a", b"b", b"c"]


def test_a_first_write_that_wants_no_answer_creates_its_topic_here(ours, name):
    client = clients.producer(ours.address, {"acks": "0"})
    assert deliver(client, name, [b"a", b"b"]) == [None, None]
    assert [message.value() for message in read(ours.address, name, 2)] == [b"a", b"b"]


def test_reading_from_the_middle_with_less_room_than_a_message(broker, name):
    values = [bytes([n]) * 3000 for n in range(10)]
    create(broker.address, name)
    send(broker.address, name, values)
    found = read(broker.address, name, 7, offset=3, settings={"max.partition.fetch.bytes": 1000})
    assert [(message.offset(), message.value()) for message in found] == list(enumerate(values))[3:]


def test_a_long_poll_ends_when_a_message_arrives(broker, name):
    create(broker.address, name)
    settings = {"fetch.wait.max.ms": 2000 * TIMEOUT_S, "socket.timeout.ms": 3000 * TIMEOUT_S}
    with consumer(broker.address, settings=settings) as client:
        client.assign([TopicPartition(name, 0, 0)])
        assert client.poll(0.3) is None
        send(broker.address, name, [b"now"])
        assert take(client, 1)[0].value() == b"now"


def test_offsets_by_time(broker, name):
    start_ms = int(time.time() * 1000) - 60_000
    create(broker.address, name)
    send(broker.address, name, [{"value": b"v", "timestamp": start_ms + after_ms} for after_ms in (0, 300, 100, 400)])
    with consumer(broker.address) as client:
        asked = [[TopicPartition(name, 0, start_ms + after_ms)] for after_ms in (-5, 50, 300, 301, 401)]
        assert [client.offsets_for_times(one, TIMEOUT_S)[0].offset for one in asked] == [0, 1, 1, 3, OFFSET_END]
        assert client.get_watermark_offsets(TopicPartition(name, 0), TIMEOUT_S) == (0, 4)


def test_a_consumer_behind_deleted_records_starts_at_the_first_that_is_left(broker, name):
    create(broker.address, name)
    send(broker.address, name, [b"a", b"b", b"c"])
    client = clients.admin(broker.address)
    assert result(client.delete_records([TopicPartition(name, 0, 2)])).low_watermark == 2
    assert read(broker.address, name, 1, offset=0)[0].value() == b"c"


def test_records_that_a_topic_does_not_take(broker, name):
    create(broker.address, name, config={"cleanup.policy": "compact", "max.message.bytes": "1000"})
    assert send(broker.address, name, [b"no key"]) == ["INVALID_RECORD"]
    assert send(broker.address, name, [{"key": b"k", "value": bytes(2000)}]) == ["MSG_SIZE_TOO_LARGE"]
    assert send(broker.address, name, [{"key": b"k", "timestamp": time.time_ns() // 1000}]) == ["INVALID_TIMESTAMP"]
    assert send(broker.address, name, [{"key": b"k", "value": b"fine"}]) == [0]


def test_a_group_goes_on_from_its_committed_offset(broker, name):
    create(broker.address, name)
    send(broker.address, name, [b"a", b"b", b"c"])
    with consumer(broker.address, name) as client:
        clients.once_ready(lambda: client.committed([TopicPartition(name, 0)], TIMEOUT_S))
        assert client.committed([TopicPartition(name, 0)], TIMEOUT_S)[0].offset == OFFSET_INVALID
        client.subscribe([name])
        take(client, 2)
        client.commit(offsets=[TopicPartition(name, 0, 2, "a note")], asynchronous=False)
    with consumer(broker.address, name) as client:
        (committed,) = client.committed([TopicPartition(name, 0)], TIMEOUT_S)
        assert (committed.offset, committed.metadata) == (2, "a note")
        client.subscribe([name])
        assert take(client, 1)[0].value() == b"c"


@pytest.mark.parametrize("strategy", ["range", "cooperative-sticky"])
def test_members_share_the_partitions_and_take_them_back(broker, name, strategy):
    def shares(*members):
        for member in members:
            member.poll(0.01)
        return sorted(len(member.assignment()) for member in members)

    create(broker.address, name, 4)
    settings = {"partition.assignment.strategy": strategy}
    with consumer(broker.address, name, settings) as first:
        first.subscribe([name])
        until(lambda: shares(first) == [4])
        with consumer(broker.address, name, settings) as second:
            second.subscribe([name])
            until(lambda: shares(first, second) == [2, 2])
            send(broker.address, name, [{"value": b"%d" % n, "partition": n} for n in range(4)])
            values = []
            until(lambda: values.extend(first.consume(4, 0.01) + second.consume(4, 0.01)) or len(values) >= 4)
            assert sorted(message.value() for message in values) == [b"0", b"1", b"2", b"3"]
        until(lambda: shares(first) == [4])


def test_a_static_member_comes_back_without_waiting_for_its_old_session(broker, name):
    create(broker.address, name)
    send(broker.address, name, [b"a"])
    for _ in range(2):
        with consumer(broker.address, name, {"group.instance.id": "one"}) as client:
            client.subscribe([name])
            assert take(client, 1)[0].value() == b"a"


def test_describing_moving_and_deleting_a_group(broker, name):
    create(broker.address, name)
    send(broker.address, name, [b"a", b"b"])
    client, to_start = clients.admin(broker.address), [ConsumerGroupTopicPartitions(name, [TopicPartition(name, 0, 0)])]

    def offsets():
        listed = result(client.list_consumer_group_offsets([ConsumerGroupTopicPartitions(name)]))
        return [(partition.topic, partition.offset) for partition in listed.topic_partitions]

    def is_listed_as_empty():
        empty = client.list_consumer_groups(states={ConsumerGroupState.EMPTY}).result(TIMEOUT_S).valid
        return name in [group.group_id for group in empty]

    with consumer(broker.address, name, {"client.id": "reader"}) as member:
        member.subscribe([name])
        member.commit(take(member, 2)[-1], asynchronous=False)
        group = result(client.describe_consumer_groups([name]))
        assert (group.state, group.partition_assignor) == (ConsumerGroupState.STABLE, "range")
        assert [(m.client_id, m.assignment.topic_partitions[0].topic) for m in group.members] == [("reader", name)]
        assert refusal(lambda: result(client.delete_consumer_groups([name]))) == "NON_EMPTY_GROUP"
        (refused,) = result(client.alter_consumer_group_offsets(to_start)).topic_partitions
        assert refused.error.name() == "UNKNOWN_MEMBER_ID"
    assert offsets() == [(name, 2)]
    until(is_listed_as_empty)  # A consumer that closes waits only so long for the answer to its leaving.
    result(client.alter_consumer_group_offsets(to_start))
    assert offsets() == [(name, 0)]
    result(client.delete_consumer_groups([name]))
    assert offsets() == []
    assert refusal(lambda: result(client.delete_consumer_groups([name]))) == "GROUP_ID_NOT_FOUND"


def test_creating_altering_and_deleting_a_topic(broker, name):
    client, resource = clients.admin(broker.address), ConfigResource("topic", name)

    def partitions():
        topic = client.list_topics(timeout=TIMEOUT_S).topics.get(name)
        return topic and len(topic.partitions)

    def retention():
        return result(client.describe_configs([resource]))["retention.ms"].value

    result(client.create_topics([NewTopic(name, 2)], validate_only=True))
    assert partitions() is None
    create(broker.address, name, 2, {"retention.ms": "60000"})
    assert (partitions(), retention()) == (2, "60000")
    assert refusal(lambda: result(client.create_topics([NewTopic(name, 1)]))) == "TOPIC_ALREADY_EXISTS"
    resource.add_incremental_config(ConfigEntry("retention.ms", "5000", incremental_operation=AlterConfigOpType.SET))
    result(client.incremental_alter_configs([resource]))
    result(client.create_partitions([NewPartitions(name, 3)]))
    until(lambda: (partitions(), retention()) == (3, "5000"))
    with pytest.deprecated_call():
        result(client.alter_configs([ConfigResource("topic", name, {"max.message.bytes": "9999"})]))
    until(lambda: result(client.describe_configs([resource]))["max.message.bytes"].value == "9999")
    assert retention() != "5000"
    assert refusal(lambda: result(client.create_partitions([NewPartitions(name, 2)]))) == "INVALID_PARTITIONS"
    result(client.delete_topics([name]))
    until(lambda: partitions() is None)
    assert refusal(lambda: result(client.delete_topics([name]))) == "UNKNOWN_TOPIC_OR_PART"


@pytest.mark.parametrize(
    ("topic", "error"),
    [
        (NewTopic("no spaces", 1), "TOPIC_EXCEPTION"),
        (NewTopic("copies", 1, 3), "INVALID_REPLICATION_FACTOR"),
        (NewTopic("misspelt", 1, config={"retention.mss": "1"}), "INVALID_CONFIG"),
        (NewTopic("wordy", 1, config={"retention.ms": "long"}), "INVALID_CONFIG"),
    ],
    ids=lambda value: getattr(value, "topic", ""),
)
def test_topics_that_cannot_be_created(broker, topic, error):
    client = clients.admin(broker.address)
    assert refusal(lambda: result(client.create_topics([topic]))) == error


def test_logging_in_over_tls(broker, name):
    tls = {"security.protocol": "SASL_SSL", "ssl.ca.location": str(broker.ca_file)}
    settings, errors = clients.login(USER, PASSWORD) | tls, []
    assert send(broker.secure_address, name, [b"secret"], settings) == [0]
    assert read(broker.secure_address, name, 1, settings=settings)[0].value() == b"secret"
    wrong = clients.producer(broker.secure_address, settings | {"sasl.password": "no", "error_cb": errors.append})
    wrong.produce(name, b"forged")
    until(lambda: wrong.poll(0.01) is not None and errors)
    assert errors[0].name() == "_AUTHENTICATION"
    wrong.purge()


def test_kcat_with_each_compression(broker, kcat, name):
    create(broker.address, name)
    for compression in COMPRESSIONS:
        kcat("-P", "-t", name, "-K:", "-H", f"by={compression}", "-z", compression, text=f"key:{'text ' * 40}\n" * 3)
    expected = [f"{3 * n + k} key by={kind} 200" for n, kind in enumerate(COMPRESSIONS) for k in range(3)]
    assert kcat("-C", "-t", name, "-e", "-f", r"%o %k %h %S\n").splitlines() == expected
    assert kcat("-C", "-t", name, "-e", "-o", "-2", "-f", r"%o\n").split() == ["13", "14"]
    assert kcat("-Q", "-t", f"{name}:0:1").strip() == f"{name} [0] offset 0"


def test_kcat_lists_topics_and_reads_in_a_group(broker, kcat, name):
    create(broker.address, name, 2)
    listed = json.loads(kcat("-L", "-J", "-t", name))
    assert [node["name"] for node in listed["brokers"]] == [broker.address]
    assert [(topic["topic"], len(topic["partitions"])) for topic in listed["topics"]] == [(name, 2)]
    for line in ("first\n", "second\n"):
        kcat("-P", "-t", name, text=line)
        assert kcat("-G", name, "-X", "auto.offset.reset=earliest", "-c", "1", name) == line
