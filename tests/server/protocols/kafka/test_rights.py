import struct

import pytest
from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition
from kafka.protocol.metadata import MetadataRequest
from kafka.protocol.sasl import SaslAuthenticateRequest, SaslHandshakeRequest

from rsqldb_server.protocols.kafka.codec.codes import Code
from rsqldb_storage.messages import Messages
from tests.server.protocols.kafka import clients, raw
from tests.server.protocols.kafka.clients import TIMEOUT_S, consumer, refusal, result, send, take
from tests.server.protocols.serving import wired

USERS = """
[users.shop]
token = "shop-secret"
topics = { orders = "write", prices = "read" }
groups = ["shop-*"]

[users.tenant]
token = "tenant-secret"
access = "full"
namespace = "acme"
"""
SHOP, TENANT = clients.login("shop", "shop-secret"), clients.login("tenant", "tenant-secret")


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with wired(tmp_path_factory.mktemp("rights"), "kafka", config=USERS) as api:
        api.address = f"127.0.0.1:{api.ports['kafka']}"
        for topic in ("orders", "prices", "salaries"):
            api.store.create_topic(topic)
            api.store.write(topic, Messages.of([topic]))
        api.store.commit_offsets("payroll", "salaries", {0: 1})
        yield api


@pytest.fixture
def client(api):
    with raw.Client(api.ports["kafka"]) as client:
        yield client


def log_in(client, token):
    assert client.ask(SaslHandshakeRequest(mechanism="PLAIN"), 1).error_code == 0
    return client.ask(SaslAuthenticateRequest(auth_bytes=token), 2).error_code


def test_nothing_is_answered_before_a_login(client):
    client.send(MetadataRequest(topics=None), 1)
    assert client.receive() is None


@pytest.mark.parametrize("token", [b"\0shop\0wrong", b"\0nobody\0", b"tenant\0shop\0shop-secret", b"shop-secret"])
def test_a_wrong_login_is_told_and_closed(client, token):
    assert log_in(client, token) == Code.SASL_AUTHENTICATION_FAILED
    assert client.receive() is None


def test_another_mechanism_is_told_which_there_is(client):
    reply = client.ask(SaslHandshakeRequest(mechanism="SCRAM-SHA-256"), 1)
    assert (reply.error_code, reply.mechanisms) == (Code.UNSUPPORTED_SASL_MECHANISM, ["PLAIN"])


def test_the_first_version_of_the_handshake(client):
    client.ask(SaslHandshakeRequest(mechanism="PLAIN"), 0)
    client.socket.sendall(struct.pack(">i", 17) + b"\0shop\0shop-secret")
    assert client.receive() == b""
    assert [topic.name for topic in client.ask(MetadataRequest(topics=None), 1).topics] == ["orders", "prices"]


def test_rights_by_topic(api, client):
    assert log_in(client, b"shop\0shop\0shop-secret") == 0
    topics, denied = ["orders", "prices", "salaries", "absent", "sys.rejects"], Code.TOPIC_AUTHORIZATION_FAILED
    assert [client.produce(topic, raw.batch([b"x"]))[0] for topic in topics] == [0, denied, denied, denied, denied]
    assert [client.fetch(topic, {0: 0})[0].error_code for topic in topics] == [denied, 0, denied, denied, denied]
    assert [t.error_code for t in client.ask(MetadataRequest(topics=topics), 1).topics] == [
        0,
        0,
        denied,
        denied,
        denied,
    ]
    admin = clients.admin(api.address, SHOP)
    assert refusal(lambda: result(admin.delete_topics(["orders"]))) == "TOPIC_AUTHORIZATION_FAILED"
    assert refusal(lambda: clients.create(api.address, "orders", settings=SHOP)) == "TOPIC_AUTHORIZATION_FAILED"


def test_rights_by_group(api):
    with consumer(api.address, "shop-1", SHOP) as member:
        member.subscribe(["prices"])
        member.commit(take(member, 1)[0], asynchronous=False)
        moved = [TopicPartition("salaries", 0, 0)]
        assert refusal(lambda: member.commit(offsets=moved, asynchronous=False)) == "TOPIC_AUTHORIZATION_FAILED"
    with consumer(api.address, "payroll", SHOP) as member:
        member.subscribe(["prices"])
        assert take(member, 1)[0].error().name() == "GROUP_AUTHORIZATION_FAILED"
    admin = clients.admin(api.address, SHOP)
    assert [group.group_id for group in admin.list_consumer_groups().result(TIMEOUT_S).valid] == ["shop-1"]
    assert api.store.committed_offsets("salaries", 0) == {"payroll": 1}


def test_a_namespace_has_topics_and_groups_of_its_own(api):
    assert send(api.address, "salaries", [b"ours"], TENANT) == [0]
    with consumer(api.address, "payroll", TENANT) as member:
        member.subscribe(["salaries"])
        (message,) = take(member, 1)
        member.commit(message, asynchronous=False)
    assert message.value() == b"ours"
    assert api.store.committed_offsets("acme%salaries", 0) == {"acme%payroll": 1}
    admin = clients.admin(api.address, TENANT)
    assert list(admin.list_topics(timeout=TIMEOUT_S).topics) == ["salaries"]
    offsets = result(admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions("payroll")]))
    assert [partition.topic for partition in offsets.topic_partitions] == ["salaries"]
