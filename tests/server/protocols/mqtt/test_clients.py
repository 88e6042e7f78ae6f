"""With the clients that users have: paho, and Mosquitto's commands."""

import json
import os
import shutil
import subprocess

import pytest
import trustme
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from rsqldb_storage.messages import Messages, Values
from rsqldb_storage.settings import TopicConfig
from tests.server.protocols.mqtt.clients import Paho
from tests.server.protocols.serving import wired
from tests.server.serving import until

BOTH = pytest.mark.parametrize("version", ["3.1.1", "5"])
USERS = """
[users.admin]
token = "a"
access = "full"
[users.sensor]
token = "s"
topics = { "sensors/17/*" = "read-write" }
[users.acme]
token = "t"
access = "full"
namespace = "acme"
"""


@pytest.mark.parametrize("version", ["3.1", "3.1.1", "5"])
def test_a_message_comes_with_the_lower_of_the_two_qos(server, version):
    with Paho(server, "s", version) as subscriber, Paho(server, "p", version) as publisher:
        for granted in range(3):
            assert subscriber.subscribe(f"t/{granted}", granted).value == granted
            for sent in range(3):
                publisher.publish(f"t/{granted}", b"\0\n\xff", sent)
                (message,) = subscriber.take(1)
                assert (message.topic, message.payload, message.qos) == (
                    f"t/{granted}",
                    b"\0\n\xff",
                    min(sent, granted),
                )


@BOTH
def test_wildcards_and_unsubscribing(server, version):
    with Paho(server, "", version) as client:
        client.publish("sensors/1/temp", "before")
        client.subscribe("sensors/+/temp")
        client.subscribe("+/door/#")
        for name in ("sensors/1/wind", "sensors/1/temp/x", "sensors/2/temp", "sensors//temp"):
            client.publish(name, "x")
        assert client.texts(2) == [("sensors/2/temp", "x"), ("sensors//temp", "x")]
        for name in ("home/door", "/door/a/b"):
            client.publish(name, "y")
            assert client.texts(1) == [(name, "y")]
        client.unsubscribe("sensors/+/temp")
        client.publish("sensors/2/temp", "after")
        client.publish("sensors/door", "")
        assert client.texts(1) == [("sensors/door", "")]


@BOTH
def test_retained_messages_are_replaced_and_removed(server, version):
    with Paho(server, "", version) as client:
        for name, payload in [("r/a", "1"), ("r/a", "2"), ("r/b", "3"), ("r/c", "4"), ("r/b", ""), ("q", "5")]:
            client.publish(name, payload, retain=True)
        client.subscribe("r/#")
        client.publish("r/d", "6", retain=True)
        assert [(m.topic, m.payload, m.retain) for m in client.take(3)] == [
            ("r/a", b"2", True),
            ("r/c", b"4", True),
            ("r/d", b"6", False),
        ]


@BOTH
def test_a_kept_session_gets_what_it_missed_but_for_qos_0(server, version):
    with Paho(server, "kept", version, keep=True) as client:
        assert not client.is_resumed
        client.subscribe("t/#")
    with Paho(server) as publisher:
        publisher.subscribe("t/lost", 0)
        publisher.publish("t/lost", "x", 0)
        publisher.take(1)  # So it has been offered to all, and is not still on its way.
        for number in range(300):
            publisher.client.publish("t/a", str(number), 1)
        publisher.publish("t/a", "last", 1)
    with Paho(server, "kept", version, keep=True) as client:
        assert client.is_resumed
        assert [text for _, text in client.texts(301)] == [*map(str, range(300)), "last"]
    with Paho(server, "kept", version) as client:
        assert not client.is_resumed


def test_subscribers_get_what_sql_and_others_write(server):
    server.store.create_topic("orders", TopicConfig(shards=3))
    with Paho(server) as client:
        client.subscribe("#", 1)
        server.submit("CREATE TABLE alerts (n INT) WITH ('topic' = 'alerts/high'); INSERT INTO alerts VALUES (7)")
        assert client.texts(1) == [("alerts/high", '{"n":7}')]
        keys, headers = (
            ["orders/eu", "ann", None, "orders/+"],
            ['{"a":"b","$x":"y"}', "no JSON", '{"$mqtt.response-topic":"#"}', "[1]"],
        )
        for key, packed in zip(keys, headers, strict=True):
            columns = (Values.from_list([text]) for text in ("v", key, "paid", packed))
            server.store.write("orders", Messages(*columns))
        messages = sorted(client.take(4), key=lambda message: message.topic)
        assert [message.topic for message in messages] == ["orders", "orders", "orders", "orders/eu"]
        assert messages[-1].properties.UserProperty == [("a", "b"), ("rsqldb.tag", "paid")]


def test_a_table_reads_a_filter_over_ten_thousand_names(server):
    with Paho(server, version="3.1.1") as client:
        for number in range(10_000):
            client.client.publish(f"sensors/{number}/{'temp' if number % 2 else 'wind'}", json.dumps({"v": number}))
        client.publish("sensors/state", "no JSON")
    assert [topic.name for topic in server.store.topics()] == ["sensors"]
    server.submit("CREATE TABLE t (v INT, name STRING METADATA FROM 'topic') WITH ('topic' = 'sensors/+/temp')")
    assert server.query("SELECT name, v FROM t") == [(f"sensors/{n}/temp", n) for n in range(1, 10_000, 2)]
    assert server.query("SELECT count(*) FROM t /*+ OPTIONS('topic' = 'sensors/2/wind/#') */") == [(1,)]
    assert "can only be read" in server.refusal("INSERT INTO t VALUES (1)")
    server.produce("t", {"name": "sensors/x/temp", "v": -1})
    assert server.query("SELECT name FROM t WHERE v < 0") == [("sensors/x/temp",)]
    for wrong in ("+/a", "#", "a/#/b", "a/+/b+"):
        assert "a topic filter starts" in server.refusal(f"CREATE TABLE u (v INT) WITH ('topic' = '{wrong}')")


def test_properties_reach_subscribers_and_sql(server):
    properties = Properties(PacketTypes.PUBLISH)
    properties.UserProperty = [("b", "1"), ("a", "2"), ("b", "3"), ("rsqldb.tag", "hot"), ("$mqtt.qos", "0")]
    properties.ContentType, properties.ResponseTopic, properties.CorrelationData = "text/json", "back", b"\xff\0"
    properties.PayloadFormatIndicator = 1
    with Paho(server) as client:
        client.subscribe("t")
        client.publish("t", "{}", properties=properties)
        (message,) = client.take(1)
    assert (message.qos, message.properties.json()) == (1, properties.json())
    server.submit("CREATE TABLE t (v INT, tag STRING METADATA, headers MAP<STRING, STRING> METADATA)")
    assert server.query("SELECT tag, headers['a'], headers['b'] FROM t") == [("hot", "2", "3")]


@BOTH
def test_users_rights_and_namespaces(tmp_path, version):
    with wired(tmp_path, "mqtt", config=USERS) as server:
        for login in (None, ("admin", "s"), ("nobody", "")):
            with Paho(server, "", version, login=login) as refused:
                assert refused.code == "Bad user name or password"
        with (
            Paho(server, "same", version, login=("admin", "a")) as admin,
            Paho(server, "same", version, login=("sensor", "s")) as sensor,
            Paho(server, "same", version, login=("acme", "t")) as tenant,
        ):
            assert sensor.subscribe("sensors/18/#").is_failure
            assert admin.subscribe("sys.mqtt").is_failure
            for client in (admin, sensor, tenant):
                client.subscribe("#")
            admin.publish("sensors/18/temp", "other", retain=True)
            sensor.publish("sensors/17/temp", "own")
            assert admin.texts(2) == [("sensors/18/temp", "other"), ("sensors/17/temp", "own")]
            tenant.publish("sensors/17/temp", "tenant's")
            assert admin.texts(1) == [("acme%sensors/17/temp", "tenant's")]
            assert tenant.texts(1) == [("sensors/17/temp", "tenant's")]
            sensor.subscribe("+/+/+")
            sensor.publish("sensors/17/temp", "last")
            assert [text for _, text in sensor.texts(2)] == ["own", "last"]


def test_tls(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    for ca_file, plaintext in ((tmp_path / "ca.pem", ()), (None, ("mqtt",))):
        with (
            wired(tmp_path, "mqtt", tls_cert=tmp_path / "server.pem", plaintext=plaintext) as server,
            Paho(server, ca_file=ca_file) as client,
        ):
            client.subscribe("t")
            client.publish("t", "x" * 100_000)
            assert client.texts(1) == [("t", "x" * 100_000)]


@pytest.mark.brokers
@pytest.mark.skipif(not (shutil.which("mosquitto_sub") or os.environ.get("CI")), reason="install mosquitto-clients")
@pytest.mark.parametrize("version", ["mqttv311", "mqttv5"])
def test_mosquittos_commands(server, version):
    def command(name, *options):
        return [f"mosquitto_{name}", "-h", "127.0.0.1", "-p", str(server.ports["mqtt"]), "-V", version, *options]

    def run(name, *options, lines=""):
        done = subprocess.run(command(name, *options), input=lines, capture_output=True, text=True, timeout=30)
        assert done.returncode == 0, done.stderr
        return done.stdout

    kept = ["-c", "-i", "kept", "-q", "2", "-t", "a/#", "-v"]
    run("sub", *kept, "-E")
    for qos in "12":
        run("pub", "-t", f"a/{qos}", "-q", qos, "-l", lines="one\ntwo\n")
    assert run("sub", *kept, "-C", "4") == "a/1 one\na/1 two\na/2 one\na/2 two\n"
    run("pub", "-t", "state", "-r", "-m", "on")
    until(lambda: server.store.has_topic("state"))
    will = ["--will-topic", "gone", "--will-payload", "bye", "--will-retain"]
    with subprocess.Popen(command("sub", "-t", "state", *will), stdout=subprocess.PIPE) as doomed:
        assert doomed.stdout.readline() == b"on\n"
        doomed.kill()
    assert run("sub", "-t", "gone", "-C", "1") == "bye\n"
