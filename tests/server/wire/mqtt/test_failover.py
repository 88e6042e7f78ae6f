"""Sessions and retained messages move with the leader."""

from contextlib import closing
from types import SimpleNamespace

from mqtt5 import ConnAckReasonCode

from tests.server.replication.conftest import start  # noqa: F401
from tests.server.serving import until
from tests.server.wire.mqtt.clients import Raw
from tests.storage.servers import free_port

KEPT = {"session_expiry_interval": 3600}


def test_a_follower_refuses_clients_until_it_is_promoted(start, command):  # noqa: F811
    first, second = (SimpleNamespace(ports={"mqtt": port}) for port in (free_port(), free_port()))
    leader = start("a", replication="sync", mqtt_port=first.ports["mqtt"])
    follower = start("b", follow_leader=leader.url, mqtt_port=second.ports["mqtt"]).wait_until(connected=True)
    until(lambda: Raw(first, "").accepted.reason_code == ConnAckReasonCode.SUCCESS)
    with closing(Raw(first, "c", **KEPT)) as client:
        client.subscribe("t/+", 1)
    Raw(first, "p").publish("t/a", b"kept", retain=True)
    assert Raw(second, "c", **KEPT).accepted.reason_code == ConnAckReasonCode.SERVER_UNAVAILABLE
    leader.stop()
    assert command("promote", "--url", follower.url).status == 0
    follower.wait_until(role="leader")
    assert Raw(second, "c", **KEPT).receive().payload == b"kept"
    fresh = Raw(second, "new")
    fresh.subscribe("#", 0)
    assert fresh.receive().retain
