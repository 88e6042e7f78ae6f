"""A bare client, for what RocketMQ's own would never send and for tests that need no JVM."""

import itertools
import socket
from typing import NamedTuple

from rsqldb_storage.codecs.rocketmq import batches, bodies, frames, properties, signatures, stored
from rsqldb_storage.codecs.rocketmq.codes import PULL_HAS_SUBSCRIPTION, PULL_WAITS, RequestCode
from rsqldb_storage.common.values import Values


class Message(NamedTuple):
    body: bytes
    properties: dict


class Client:
    def __init__(self, server, user=None, binary=False, **every_time):
        """A user's secret is its name, and "-secret"."""
        self.socket = socket.create_connection(("127.0.0.1", server.ports["rocketmq"]), timeout=60)
        self.user, self.binary, self.every_time = user, binary, every_time
        self._reader, self._opaques, self._come = frames.FrameReader(64 << 20), itertools.count(1), []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def frame(self, code, body=b"", header_flag=0, **fields):
        body = bodies.dumps(body) if isinstance(body, dict) else body
        request = frames.Command(int(code), frames.as_fields(self.every_time | fields), body, flag=header_flag)
        request.opaque, request.is_binary = next(self._opaques), self.binary
        if self.user:
            signatures.sign(request, self.user, f"{self.user}-secret")
        return request.opaque, frames.encode(request)

    def post(self, code, body=b"", **fields):
        opaque, frame = self.frame(code, body, **fields)
        self.socket.sendall(frame)
        return opaque

    def reply_to(self, opaque):
        return self.await_command(lambda command: command.is_reply and command.opaque == opaque)

    def told(self, code):
        return self.await_command(lambda command: not command.is_reply and command.code == code)

    def await_command(self, is_wanted):
        while not (found := next(filter(is_wanted, self._come), None)):
            if not (data := self.socket.recv(1 << 20)):
                raise ConnectionError("the server has closed the connection")
            self._come += self._reader.feed(data)
        self._come.remove(found)
        return found

    def call(self, code, body=b"", expect=0, **fields):
        reply = self.reply_to(self.post(code, body, **fields))
        assert expect is None or reply.code == expect, reply
        return reply

    def json(self, code, body=b"", **fields):
        return bodies.loads(self.call(code, body, **fields).body)

    def create(self, topic, queues=1, **fields):
        return self.call(RequestCode.UPDATE_AND_CREATE_TOPIC, topic=topic, writeQueueNums=queues, **fields)

    def send(self, topic, body, named=None, **fields):
        return self.call(RequestCode.SEND_MESSAGE_V2, body, **sending(topic, named) | fields)

    def send_batch(self, topic, messages, **fields):
        body = batches.encode(*map(Values.from_list, zip(*messages, strict=True)))
        return self.call(RequestCode.SEND_BATCH_MESSAGE, body, **sending(topic) | {"m": True} | fields)

    def pull(self, topic, offset=0, **fields):
        return self.call(RequestCode.PULL_MESSAGE, **pulling(topic, offset) | fields)

    def read(self, topic, offset=0, **fields):
        return messages_in(self.pull(topic, offset, **fields))

    def join(self, name, topic, group="readers", model="CLUSTERING", tags="*", expect=0):
        subscription = {"topic": topic, "subString": tags, "subVersion": 1}
        consumer = {"groupName": group, "messageModel": model, "subscriptionDataSet": [subscription]}
        return self.call(RequestCode.HEART_BEAT, {"clientID": name, "consumerDataSet": [consumer]}, expect)

    def prepare(self, topic, body, group="shop"):
        """Gives the fields with which to end the transaction."""
        half = self.send(topic, body, {"TRAN_MSG": "true", "PGROUP": group}).fields
        numbers = {"commitLogOffset": int(half["msgId"][-16:], 16), "tranStateTableOffset": half["queueOffset"]}
        return numbers | {"producerGroup": group}


def sending(topic, named=None):
    return {"a": "senders", "b": topic, "e": 0, "f": 0, "g": 1234, "h": 0, "i": properties.to_text(named or {})}


def pulling(topic, offset=0):
    where = {"consumerGroup": "readers", "topic": topic, "queueId": 0, "queueOffset": offset, "maxMsgNums": 1000}
    return where | {"sysFlag": PULL_WAITS | PULL_HAS_SUBSCRIPTION, "suspendTimeoutMillis": 30_000, "subscription": "*"}


def messages_in(reply):
    found = stored.decode(reply.body)
    texts = [properties.parse(text.decode()) for text in found.properties.to_list()]
    own = [{name: item for name, item in text.items() if name not in ("MSG_REGION", "TRACE_ON")} for text in texts]
    return list(map(Message, found.bodies.to_list(), own))
