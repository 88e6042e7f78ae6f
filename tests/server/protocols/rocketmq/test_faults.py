"""Kills, bad input and clients that stall."""

import random
import threading
import tracemalloc
import zlib
from contextlib import suppress

import pytest

from rsqldb_server.protocols.common import listener
from rsqldb_storage.codecs.rocketmq import batches
from rsqldb_storage.codecs.rocketmq.codes import TRANSACTION_COMMIT, RequestCode, ResponseCode
from rsqldb_storage.common.values import Values
from rsqldb_storage.errors import UnavailableError
from rsqldb_storage.settings import TopicConfig
from tests.server.protocols.rocketmq.client import Client, pulling, sending
from tests.server.protocols.serving import WiredProcess, server_side, until_stalled
from tests.server.serving import until

BATCH = batches.encode(Values.from_list(["one", "two"]), Values.from_list(["KEYS\1a\2", "KEYS\1b\2"]))


def test_kill_loses_nothing_that_was_acknowledged(tmp_path):
    acknowledged = {}

    def send_until_cut_off(name):
        with Client(first) as client, suppress(ConnectionError):
            for number in range(10**9):
                body = f"{name} {number}".encode()
                acknowledged[int(client.send("steady", body).fields["queueOffset"])] = body

    with WiredProcess(tmp_path, "rocketmq") as first, Client(first) as client:
        senders = [threading.Thread(target=send_until_cut_off, args=[name]) for name in "abc"]
        for sender in senders:
            sender.start()
        until(lambda: len(acknowledged) > 100)
        half = client.prepare("waiting", b"half")
        client.call(RequestCode.UPDATE_CONSUMER_OFFSET, consumerGroup="g", topic="steady", queueId=0, commitOffset=7)
        client.send("waiting", b"late", {"TIMER_DELAY_MS": "500"})
        first.kill()
        for sender in senders:
            sender.join()
    with WiredProcess(tmp_path, "rocketmq") as second, Client(second) as client:
        kept = []
        while len(kept) <= max(acknowledged):
            kept += [message.body for message in client.read("steady", len(kept), sysFlag=0)]
        assert {offset: kept[offset] for offset in acknowledged} == acknowledged
        assert (
            client.call(RequestCode.QUERY_CONSUMER_OFFSET, consumerGroup="g", topic="steady", queueId=0).fields[
                "offset"
            ]
            == "7"
        )
        assert client.read("waiting")[0].body == b"late"
        client.call(RequestCode.END_TRANSACTION, commitOrRollback=TRANSACTION_COMMIT, **half)
        assert [message.body for message in client.read("waiting")] == [b"late", b"half"]


@pytest.mark.parametrize("named", [{}, {"DELAY": "1"}, {"TRAN_MSG": "true"}], ids=str)
def test_a_send_is_not_acknowledged_unless_its_flush_works(server, client, monkeypatch, named):
    def fail(_):
        raise UnavailableError("the disk is full")

    client.create("unflushed")
    monkeypatch.setattr(server.store, "_flush", fail)
    assert client.send("unflushed", b"x", named, expect=ResponseCode.SERVICE_NOT_AVAILABLE).remark == "the disk is full"


def test_a_stalled_consumer_holds_little_memory(server):
    with Client(server) as stalled, Client(server) as other:
        other.send("large", bytes(1 << 20))
        connection, pulls = server_side(stalled.socket), []
        stalled.socket.settimeout(1)
        tracemalloc.start()
        try:
            while len(pulls) < 5000:
                try:
                    pulls.append(stalled.post(RequestCode.PULL_MESSAGE, **pulling("large"), padding="x" * 20_000))
                except TimeoutError:
                    break
            until_stalled(connection)
            held_bytes, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert 100 < len(pulls) < 5000  # Each asks for 1 MiB.
        assert 1 << 20 < held_bytes < 50 << 20
        assert other.read("large")[0].body == bytes(1 << 20)
        stalled.socket.settimeout(60)
        assert all(len(stalled.reply_to(pull).body) > 1 << 20 for pull in pulls[:100])


def test_refusals_name_their_cause_and_keep_the_connection(server, client):
    server.store.create_topic("small", TopicConfig(shards=2, max_message_bytes=1000))
    for reply, code, cause in [
        (client.call(200050, expect=None), ResponseCode.REQUEST_CODE_NOT_SUPPORTED, "200050"),
        (client.call(RequestCode.SEND_MESSAGE_V2, expect=None), ResponseCode.INVALID_PARAMETER, "lacks the field"),
        (client.send("small", bytes(2000), expect=None), ResponseCode.MESSAGE_ILLEGAL, "max_message_bytes"),
        (client.send("small", b"x", e=2, expect=None), ResponseCode.MESSAGE_ILLEGAL, "no shard 2"),
        (client.send("small", b"x", f=0x301, expect=None), ResponseCode.MESSAGE_ILLEGAL, "zlib"),
        (
            client.send("small", zlib.compress(bytes(20 << 20)), f=0x301, expect=None),
            ResponseCode.MESSAGE_ILLEGAL,
            "more than",
        ),
        (client.send("small", b"x", {"DELAY": "soon"}, expect=None), ResponseCode.MESSAGE_ILLEGAL, "whole number"),
        (client.send("small", BATCH[:-1], m=True, expect=None), ResponseCode.MESSAGE_ILLEGAL, "do not add up"),
        (client.send("a\nb", b"x", expect=None), ResponseCode.INVALID_PARAMETER, "printable"),
        (client.create("small", 1, expect=None), ResponseCode.INVALID_PARAMETER, "shards"),
        (client.create("small", 2, perm=4, expect=None), ResponseCode.INVALID_PARAMETER, "perm"),
        (client.pull("smal", expect=None), ResponseCode.TOPIC_NOT_EXIST, "'smal'"),
        (client.pull("small", expressionType="SQL92", expect=None), ResponseCode.SUBSCRIPTION_PARSE_FAILED, "SQL92"),
    ]:
        assert (reply.code, cause in reply.remark) == (code, True), reply
    assert server.store.bounds("small", 0).next_offset == 0


def test_sends_that_come_together_create_only_so_many_topics(server, client, monkeypatch):
    monkeypatch.setattr(listener, "MAX_AUTO_TOPICS", len(server.store.topics()) + 2)
    monkeypatch.setattr(listener, "_CHECK_INTERVAL_S", 0)
    sent = dict(client.frame(RequestCode.SEND_MESSAGE_V2, b"x", **sending(f"burst-{n}")) for n in range(4))
    client.socket.sendall(b"".join(sent.values()))
    replies = list(map(client.reply_to, sent))
    assert [reply.code for reply in replies] == [0, 0, ResponseCode.TOPIC_NOT_EXIST, ResponseCode.TOPIC_NOT_EXIST]
    assert "topics already" in replies[-1].remark


def sound_requests(client):
    client.create("fuzzed", 2)
    position = int(client.send("fuzzed", b"x", {"KEYS": "k"}).fields["msgId"][-16:], 16)
    fields = pulling("fuzzed") | sending("fuzzed", {"KEYS": "k", "DELAY": "1", "TIMER_DELAY_MS": "1"})
    fields |= client.prepare("fuzzed", b"x") | {"offset": position, "suspendTimeoutMillis": 0, "sysFlag": 5}
    for name in ("offset", "commitLogOffset", "tranStateTableOffset"):  # Their random lengths would undo the seed.
        fields[name] = f"{int(fields[name]):020}"
    fields |= {"group": "g", "groupName": "g", "key": "k", "clientId": "c", "namespace": "ORDER_TOPIC_CONFIG", "ns": ""}
    fields |= dict.fromkeys(["timestamp", "beginTimestamp", "bornTimestamp", "commitOffset", "delayLevel", "j", "l"], 0)
    fields |= {"endTimestamp": 2**62, "maxNum": 9, "writeQueueNums": 2, "commitOrRollback": 8, "maxMsgBytes": 99}
    queue, subscription = '{"topic":"fuzzed","brokerName":"b","queueId":0}', '{"topic":"fuzzed","subString":"a||b"}'
    body = f"""{{"clientID":"c","clientId":"c","consumerGroup":"g","groupName":"g","mqSet":[{queue}],
        "subscriptionData":{subscription},"producerDataSet":[{{"groupName":"p"}}],
        "consumerDataSet":[{{"groupName":"readers","subscriptionDataSet":[{subscription}]}}]}}""".encode()
    skipped = (RequestCode.DELETE_TOPIC_IN_BROKER, RequestCode.GET_CONSUMER_RUNNING_INFO)
    return [(code, fields, body) for code in RequestCode if code not in skipped] + [
        (320, fields | {"m": True}, BATCH)
    ] * 5


def damaged(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(data))
        data[at : at + chance.choice([0, 1, 1, 1, 4])] = chance.randbytes(chance.choice([0, 1, 1, 1, 4]))
    return bytes(data)


def test_fuzzed_requests_are_all_answered(client):
    chance, requests = random.Random(10), sound_requests(client)
    odd = [None, "", "-1", "x", "1.5", 2**31, 2**63 - 1, -(2**63), 2**64, "%RETRY%", "%DLQ%%", "sys.x", "\0", "é" * 300]
    for _ in range(2500):
        code, fields, body = chance.choice(requests)
        changes = {name: chance.choice(odd) for name in chance.sample(sorted(fields), chance.choice([0, 2, 5]))}
        changes.pop("suspendTimeoutMillis", None)
        reply = client.call(code, damaged(body, chance) if chance.random() < 0.4 else body, None, **fields | changes)
        assert "the server failed" not in reply.remark, (code, changes)


def test_fuzzed_frames_close_their_own_connection_at_most(server, client):
    chance, requests, closed = random.Random(11), sound_requests(client), 0
    for number in range(400):
        with Client(server, binary=number % 2 == 1) as sender:
            code, fields, body = chance.choice(requests)
            frame = sender.frame(code, body, **fields)[1]
            rest = damaged(frame[4:], chance)
            sender.socket.sendall(len(rest).to_bytes(4, "big") + rest)
            try:
                sender.call(RequestCode.GET_BROKER_CLUSTER_INFO)
            except ConnectionError:
                closed += 1
    assert 50 < closed < 400
    client.send("fuzzed", b"still served")


def test_a_frame_past_the_limit_is_refused_at_once(client):
    client.socket.sendall((1 << 30).to_bytes(4, "big"))
    assert client.socket.recv(1) == b""
