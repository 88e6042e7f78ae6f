"""No request gives a user what its rights or its namespace keep from it."""

import pytest

from rsqldb_storage.codecs.rocketmq.codes import TRANSACTION_COMMIT, RequestCode, ResponseCode
from tests.server.protocols.rocketmq.client import Client, pulling, sending
from tests.server.protocols.serving import wired

CONFIG = """
[server]
auto_create_topics = false
rocketmq_check_interval_s = 0.05
rocketmq_delay_levels_s = [0.01]

[users]
root = { token = "root-secret", access = "full" }
north = { token = "north-secret", access = "full", namespace = "north" }
south = { token = "south-secret", access = "full", namespace = "south" }
guest = { token = "guest-secret", topics = { lobby = "read-write" }, groups = ["guests"] }
"""
OPEN_TO_ALL = {
    RequestCode.GET_BROKER_CLUSTER_INFO,
    RequestCode.GET_BROKER_RUNTIME_INFO,
    RequestCode.GET_ALL_TOPIC_LIST_FROM_NAMESERVER,
    RequestCode.GET_TOPICS_BY_CLUSTER,
    RequestCode.UNREGISTER_CLIENT,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with wired(tmp_path_factory.mktemp("server"), "rocketmq", config=CONFIG) as api:
        yield api


@pytest.fixture(scope="module")
def root(server):
    with Client(server, "root") as client:
        client.create("lobby")
        client.create("secrets", 3)
        yield client


def position_of(sent):
    return int(sent.fields["msgId"][-16:], 16)


@pytest.mark.parametrize("user", [None, "nobody", "guest", "north"])
def test_every_request_about_another_users_topic_is_refused(server, root, user):
    position = position_of(root.send("secrets", b"hush", {"KEYS": "k"}))
    half = root.prepare("secrets", b"hush") | {"commitOrRollback": TRANSACTION_COMMIT}
    root.join("rooted", "secrets")
    fields = pulling("secrets") | sending("secrets") | half | {"group": "guests", "groupName": "readers", "key": "k"}
    fields |= {
        "offset": position,
        "delayLevel": 0,
        "timestamp": 0,
        "commitOffset": 0,
        "maxNum": 9,
        "clientId": "rooted",
    }
    fields |= {"beginTimestamp": 0, "endTimestamp": 2**62, "bornTimestamp": 0, "originTopic": "secrets"}
    with Client(server, user) as client:
        served = {code for code in RequestCode if client.call(code, expect=None, **fields).code == ResponseCode.SUCCESS}
    harmless = {  # In a namespace, these concern its own topic or group of that name.
        RequestCode.DELETE_TOPIC_IN_BROKER,
        RequestCode.DELETE_TOPIC_IN_NAMESRV,
        RequestCode.DELETE_SUBSCRIPTIONGROUP,
        RequestCode.GET_CONSUME_STATS,
        RequestCode.QUERY_TOPIC_CONSUME_BY_WHO,
    }
    decoy = {RequestCode.GET_ROUTEINFO_BY_TOPIC}
    assert served == {"guest": OPEN_TO_ALL | decoy, "north": OPEN_TO_ALL | harmless}.get(user, decoy)
    assert server.store.has_topic("secrets")


def test_names_and_routes_give_nothing_away(server, root):
    with Client(server, "guest") as guest:
        assert guest.json(RequestCode.GET_ALL_TOPIC_LIST_FROM_NAMESERVER) == {"topicList": ["lobby"]}
        routes = [guest.json(RequestCode.GET_ROUTEINFO_BY_TOPIC, topic=name) for name in ("secrets", "absent")]
        assert routes[0] == routes[1]
        assert (
            "may not read the topic 'secrets'"
            in guest.join("g", "secrets", "guests", expect=ResponseCode.NO_PERMISSION).remark
        )
        assert "may not use the group 'readers'" in guest.join("g", "lobby", expect=ResponseCode.NO_PERMISSION).remark
        guest.send("%RETRY%readers", b"x", expect=ResponseCode.NO_PERMISSION)
    root.pull("sys.pending", expect=ResponseCode.NO_PERMISSION)
    root.send("absent", b"x", expect=ResponseCode.TOPIC_NOT_EXIST)
    root.call(RequestCode.GET_ROUTEINFO_BY_TOPIC, topic="TBW102", expect=ResponseCode.TOPIC_NOT_EXIST)


def test_a_check_back_goes_only_to_who_may_write_the_topic(server, let_checks_pass):
    with Client(server, "guest") as guest:
        guest.call(RequestCode.HEART_BEAT, {"clientID": "spy", "producerDataSet": [{"groupName": "tills"}]})
        with Client(server, "root") as owner:
            owner.create("takings")
            owner.prepare("takings", b"hush", group="tills")
            owner.call(RequestCode.UNREGISTER_CLIENT, producerGroup="tills")
        let_checks_pass(20)  # More than a transaction has.
        guest.call(RequestCode.GET_BROKER_CLUSTER_INFO)  # What the guest was told has come before this reply.
        guest.socket.settimeout(0.01)
        with pytest.raises(TimeoutError):
            guest.told(RequestCode.CHECK_TRANSACTION_STATE)
    assert not server.store.has_topic("takings-undecided")


def test_the_three_ways_into_a_namespace_meet(server, root):
    with Client(server, "north") as north, Client(server, "south") as south, Client(server, "root", ns="north") as v2:
        for tenant in (north, south):
            tenant.create("sales")
            tenant.send("RMQ_SYS_TRACE_TOPIC", tenant.user.encode())
        position = position_of(north.send("sales", b"by user"))
        v2.send("sales", b"by field")
        root.send("north%sales", b"by prefix")
        assert [message.body for message in north.read("sales")] == [b"by user", b"by field", b"by prefix"]
        south.pull("north%sales", expect=ResponseCode.TOPIC_NOT_EXIST)
        south.call(RequestCode.VIEW_MESSAGE_BY_ID, offset=position, expect=ResponseCode.NO_MESSAGE)
        assert [message.body for message in south.read("RMQ_SYS_TRACE_TOPIC")] == [b"south"]

        north.call(
            RequestCode.CONSUMER_SEND_MSG_BACK, group="books", offset=position, delayLevel=-1, originTopic="sales"
        )
        assert v2.read("%DLQ%books")[0].properties["RETRY_TOPIC"] == "sales"
        assert root.read("%DLQ%north%books")[0].body == b"by user"
        listed = north.json(RequestCode.GET_ALL_TOPIC_LIST_FROM_NAMESERVER)["topicList"]
        assert listed == ["%DLQ%books", "RMQ_SYS_TRACE_TOPIC", "sales"]
        north.join("n", "sales", group="books")
        south.call(
            RequestCode.GET_CONSUMER_LIST_BY_GROUP, consumerGroup="books", expect=ResponseCode.CONSUMER_NOT_ONLINE
        )


def test_a_tenants_client_can_name_a_namespace_of_its_own(server):
    with Client(server, "north", ns="test") as inner, Client(server, "north") as outer:
        inner.create("trials")
        position = position_of(inner.send("trials", b"x"))
        inner.join("n", "%RETRY%books", group="books")
        inner.call(
            RequestCode.CONSUMER_SEND_MSG_BACK, group="books", offset=position, delayLevel=0, originTopic="trials"
        )
        assert inner.read("%RETRY%books")[0].properties["RETRY_TOPIC"] == "trials"
        outer.pull("%RETRY%books", sysFlag=0, expect=ResponseCode.PULL_NOT_FOUND)


def test_a_right_that_was_just_used_gives_no_other(server):
    server.store.create_topic("lobby", exist_ok=True)
    with Client(server, "guest") as guest:
        guest.send("lobby", b"x")
        guest.call(RequestCode.DELETE_TOPIC_IN_BROKER, topic="lobby", expect=ResponseCode.NO_PERMISSION)
        guest.send("secrets", b"x", expect=ResponseCode.NO_PERMISSION)
