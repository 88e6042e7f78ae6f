"""Members, locks, resets and check-backs, in the orders of events that a real client makes hard to bring about."""

from rsqldb_server.protocols.rocketmq.client_registry import MAX_SUBSCRIPTION_BYTES
from rsqldb_storage.codecs.rocketmq.codes import PULL_COMMITS, TRANSACTION_COMMIT, RequestCode, ResponseCode
from rsqldb_storage.codecs.rocketmq.frames import ONE_WAY
from tests.server.protocols.rocketmq.client import Client, messages_in, pulling
from tests.server.serving import until


def test_members_are_told_when_one_comes_or_is_cut_off(server, client):
    client.join("first", "t", group="team")
    client.told(RequestCode.NOTIFY_CONSUMER_IDS_CHANGED)
    with Client(server) as other:
        other.join("second", "t", group="team")
        assert client.told(RequestCode.NOTIFY_CONSUMER_IDS_CHANGED).fields == {"consumerGroup": "team"}
        assert client.json(RequestCode.GET_CONSUMER_LIST_BY_GROUP, consumerGroup="team")["consumerIdList"] == [
            "first",
            "second",
        ]
    client.told(RequestCode.NOTIFY_CONSUMER_IDS_CHANGED)
    assert client.json(RequestCode.GET_CONSUMER_LIST_BY_GROUP, consumerGroup="team")["consumerIdList"] == ["first"]


def test_a_queue_has_one_holder_until_it_unlocks(client):
    client.create("locked", 2)

    def ask(code, who, *queues):
        mq_set = [{"topic": "locked", "brokerName": "rsqldb", "queueId": queue} for queue in queues]
        reply = client.call(code, {"consumerGroup": "g", "clientId": who, "mqSet": mq_set})
        return [queue for queue in queues if f'"queueId":{queue}'.encode() in reply.body]

    assert ask(RequestCode.LOCK_BATCH_MQ, "ann", 0, 7) == [0]
    ask(RequestCode.UNLOCK_BATCH_MQ, "bob", 0)
    assert ask(RequestCode.LOCK_BATCH_MQ, "bob", 0, 1) == [1]
    ask(RequestCode.UNLOCK_BATCH_MQ, "ann", 0)
    assert ask(RequestCode.LOCK_BATCH_MQ, "bob", 0, 1) == [0, 1]


def test_a_commit_on_the_way_out_counts(server, client):
    client.send("parting", b"x")
    with Client(server) as leaving:
        fields = {"consumerGroup": "g", "topic": "parting", "queueId": 0, "commitOffset": 1}
        leaving.post(RequestCode.UPDATE_CONSUMER_OFFSET, header_flag=ONE_WAY, **fields)
    until(lambda: server.store.committed_offsets("parting", 0) == {"g": 1})


def test_the_next_holder_of_a_queue_gets_a_commit_that_was_not_waited_for(server, client):
    client.send("passed-on", b"x")
    queue = {"consumerGroup": "relay", "topic": "passed-on", "queueId": 0}
    with Client(server) as leaving:
        leaving.post(RequestCode.UPDATE_CONSUMER_OFFSET, header_flag=ONE_WAY, commitOffset=1, **queue)
        leaving.call(RequestCode.UNREGISTER_CLIENT, consumerGroup="relay")
    assert client.call(RequestCode.QUERY_CONSUMER_OFFSET, **queue).fields["offset"] == "1"


def test_a_reset_wakes_the_pull_and_outlasts_an_old_commit(server, client):
    client.send_batch("again", [(b"a", ""), (b"b", "")])
    client.join("one", "again")
    waiting = client.post(RequestCode.PULL_MESSAGE, **pulling("again", 2))
    client.call(RequestCode.INVOKE_BROKER_TO_RESET_OFFSET, group="readers", topic="again", timestamp=0)
    moved = client.reply_to(waiting)
    assert (moved.code, moved.fields["nextBeginOffset"]) == (ResponseCode.PULL_OFFSET_MOVED, "0")

    client.call(
        RequestCode.INVOKE_BROKER_TO_RESET_OFFSET, group="readers", topic="again", timestamp=0, queueId=0, offset=1
    )
    client.call(RequestCode.UPDATE_CONSUMER_OFFSET, consumerGroup="readers", topic="again", queueId=0, commitOffset=2)
    client.pull("again", 2, sysFlag=PULL_COMMITS, commitOffset=2, expect=ResponseCode.PULL_OFFSET_MOVED)
    offset = client.call(RequestCode.QUERY_CONSUMER_OFFSET, consumerGroup="readers", topic="again", queueId=0)
    assert offset.fields["offset"] == "1"


def test_the_filter_of_the_heartbeat_is_applied_unless_it_is_out_of_date(client):
    client.send_batch("tagged", [(b"a", "TAGS\1a"), (b"b", "TAGS\1b")])
    client.join("one", "tagged", tags="b ||")
    assert [message.body for message in client.read("tagged", sysFlag=0, subVersion=1)] == [b"b"]
    assert [message.body for message in client.read("tagged", sysFlag=0, subVersion=2)] == [b"a", b"b"]
    assert (
        client.pull("tagged", subscription="c", expect=ResponseCode.PULL_RETRY_IMMEDIATELY).fields["nextBeginOffset"]
        == "2"
    )
    assert len(client.read("tagged", subscription="b" + "||c" * 1000)) == 2
    client.pull("tagged", 2, suspendTimeoutMillis=10, expect=ResponseCode.PULL_NOT_FOUND)


def test_a_transaction_waits_for_a_producer_and_is_committed_once(server, client, let_checks_pass):
    with Client(server) as gone:
        gone.prepare("orders", b"half", group="tills")
    until(lambda: client.call(RequestCode.GET_PRODUCER_CONNECTION_LIST, expect=None, producerGroup="tills").code)
    let_checks_pass(20)  # More than a transaction has.
    client.call(RequestCode.HEART_BEAT, {"clientID": "heir", "producerDataSet": [{"groupName": "tills"}]})
    client.send("after-heartbeat", b"x")  # The store is told of a producer in turn with the writes.
    let_checks_pass(1)
    check = client.told(RequestCode.CHECK_TRANSACTION_STATE)
    assert messages_in(check)[0].body == b"half"
    verdict = check.fields | {"commitOrRollback": TRANSACTION_COMMIT}
    client.call(RequestCode.END_TRANSACTION, expect=ResponseCode.NO_PERMISSION, producerGroup="others", **verdict)
    client.call(RequestCode.END_TRANSACTION, producerGroup="tills", **verdict)
    client.call(RequestCode.END_TRANSACTION, expect=ResponseCode.INVALID_PARAMETER, producerGroup="tills", **verdict)
    assert [message.body for message in client.read("orders")] == [b"half"]


def test_a_transaction_that_is_never_decided_becomes_a_dead_letter(server, client):
    client.prepare("limbo", b"half", group="silent")
    until(lambda: server.store.has_topic("limbo-undecided"))
    assert [message.body for message in client.read("limbo-undecided")] == [b"half"]
    assert not [topic for topic in server.store.topics() if topic.name.startswith("silent")]
    assert server.store.bounds("limbo", 0).next_offset == 0


def test_a_pull_past_the_end_goes_back_to_what_the_group_has_committed(client):
    client.send_batch("shorter", [(b"a", ""), (b"b", "")])
    assert client.pull("shorter", 9, expect=ResponseCode.PULL_OFFSET_MOVED).fields["nextBeginOffset"] == "0"
    client.call(RequestCode.UPDATE_CONSUMER_OFFSET, consumerGroup="readers", topic="shorter", queueId=0, commitOffset=1)
    assert client.pull("shorter", 9, expect=ResponseCode.PULL_OFFSET_MOVED).fields["nextBeginOffset"] == "1"


def test_deleting_a_group_forgets_its_offsets(server, client):
    client.send("forgotten", b"x")
    client.call(RequestCode.UPDATE_CONSUMER_OFFSET, consumerGroup="past", topic="forgotten", queueId=0, commitOffset=1)
    client.call(RequestCode.DELETE_SUBSCRIPTIONGROUP, groupName="past", cleanOffset=True)
    assert server.store.committed_offsets("forgotten", 0) == {}


def test_a_deleted_topic_costs_no_lock_of_another(client):
    client.create("kept")
    mq_set = [{"topic": topic, "brokerName": "rsqldb", "queueId": 0} for topic in ("deleted", "kept")]
    held = client.json(RequestCode.LOCK_BATCH_MQ, {"consumerGroup": "g", "clientId": "ann", "mqSet": mq_set})
    assert held["lockOKMQSet"] == mq_set[1:]


def test_a_reset_that_a_newcomer_has_followed_is_not_repeated(server, client):
    client.send_batch("handed", [(b"a", ""), (b"b", "")])
    client.join("old", "handed")
    client.call(RequestCode.INVOKE_BROKER_TO_RESET_OFFSET, group="readers", topic="handed", timestamp=0)
    with Client(server) as newcomer:
        newcomer.join("new", "handed")
        assert len(newcomer.read("handed")) == 2
    client.pull("handed", 2, sysFlag=0, expect=ResponseCode.PULL_NOT_FOUND)


def test_a_connections_subscriptions_take_bounded_memory(client):
    tags = "x" * (MAX_SUBSCRIPTION_BYTES * 2 // 3)
    for _ in range(2):
        client.join("one", "t", group="first", tags=tags)
    client.join("one", "t", group="second", tags=tags, expect=ResponseCode.SYSTEM_BUSY)
    client.call(RequestCode.UNREGISTER_CLIENT, consumerGroup="first")
    client.join("one", "t", group="second", tags=tags)
    assert "at most" in client.call(RequestCode.LOCK_BATCH_MQ, bytes(2 << 20), ResponseCode.INVALID_PARAMETER).remark
