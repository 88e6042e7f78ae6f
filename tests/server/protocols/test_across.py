"""What one protocol writes, another reads."""

from tests.server.protocols.kafka import clients as kafka
from tests.server.protocols.mqtt.clients import Raw
from tests.server.protocols.serving import wired


def test_names_tags_and_headers_between_mqtt_and_kafka(tmp_path):
    with wired(tmp_path, "mqtt", "kafka") as server:
        address, client = f"127.0.0.1:{server.ports['kafka']}", Raw(server, "c")
        labels = [("unit", "°C"), ("rsqldb.tag", "hot")]
        client.publish("sensors/17/temp", b"21", user_properties=labels, retain=True)
        (record,) = kafka.read(address, "sensors", 1)
        assert (record.key(), record.value()) == (b"sensors/17/temp", b"21")
        assert record.headers() == [(name, text.encode()) for name, text in labels]
        client.subscribe("sensors/18/#", 0)
        kafka.send(address, "sensors", [{"key": "sensors/18/temp", "value": b"7", "headers": labels}])
        message = client.receive()
        assert (message.topic, message.payload, message.user_properties) == ("sensors/18/temp", b"7", labels)


def test_with_no_users_any_login_will_do(tmp_path):
    with wired(tmp_path, "mqtt", "kafka") as server:
        Raw(server, "c", username="anyone", password=b"anything").publish("t", b"1")
        admin = kafka.admin(f"127.0.0.1:{server.ports['kafka']}", kafka.login("anyone", "anything"))
        assert "t" in admin.list_topics(timeout=kafka.TIMEOUT_S).topics
        assert server.call("GET", "/topics/t/messages", headers={"authorization": "Bearer anything"}) == "1\n"
