"""The offsets of consumer groups, on one broker at a time."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence

from rsqldb_storage.brokers.rocketmq.client import Client, request
from rsqldb_storage.brokers.rocketmq.codec import bodies
from rsqldb_storage.brokers.rocketmq.codec.codes import Reply, Request


class Groups:
    def __init__(self, client: Client) -> None:
        self._client = client

    def offsets(self, address: str, group: str, topic: str, queue_ids: Sequence[int]) -> dict[int, int]:
        fields = {"consumerGroup": group, "topic": topic, "setZeroIfNotFound": False}
        asked = [request(Request.QUERY_CONSUMER_OFFSET, b"", queueId=id_, **fields) for id_ in queue_ids]
        replies = zip(queue_ids, self._client.call_all(address, asked, [Reply.QUERY_NOT_FOUND]), strict=True)
        return {id_: reply.integer("offset") for id_, reply in replies if reply.code == Reply.SUCCESS}

    def commit(self, address: str, group: str, topic: str, offsets: Mapping[int, int | None]) -> None:
        """The broker takes a negative offset for none.

        One goes ahead of the rest: of a group's first commits for a topic, those that the broker has at once can each
        start its table anew.
        """
        fields = {"consumerGroup": group, "topic": topic}
        asked = [
            request(Request.UPDATE_CONSUMER_OFFSET, b"", queueId=id_, commitOffset=-1 if at is None else at, **fields)
            for id_, at in offsets.items()
        ]
        first, *rest = asked
        if self._client.call(address, first, [Reply.SUBSCRIPTION_GROUP_NOT_EXIST]).code != Reply.SUCCESS:
            self._introduce(address, group)
            self._client.call(address, first)
        if rest:
            self._client.call_all(address, rest)

    def of_topic(self, address: str, topic: str) -> set[str]:
        reply = self._client.call(address, request(Request.QUERY_TOPIC_CONSUME_BY_WHO, topic=topic))
        return set(bodies.loads(reply.body).get("groupList") or ()) - {self._client.group}

    def _introduce(self, address: str, group: str) -> None:
        """A member's heartbeat makes the broker create the group, and the retry topic by which mqadmin finds it."""
        member = {
            "groupName": group,
            "consumeType": "CONSUME_ACTIVELY",
            "messageModel": "CLUSTERING",
            "consumeFromWhere": "CONSUME_FROM_FIRST_OFFSET",
            "subscriptionDataSet": [],
        }
        beat = {"clientID": f"rsqldb-{secrets.token_hex(8)}", "consumerDataSet": [member], "producerDataSet": []}
        asked = [request(Request.HEART_BEAT, bodies.dumps(beat))]
        connection = self._client.connect(address)
        try:
            self._client.checked(address, asked, self._client.exchange(connection, asked))
        finally:
            connection.close()  # That ends the membership.
