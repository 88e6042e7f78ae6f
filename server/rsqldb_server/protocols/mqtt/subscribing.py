"""The answers to SUBSCRIBE and UNSUBSCRIBE."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import mqtt5
from mqtt5 import RetainHandling, SubAckReasonCode, UnsubAckReasonCode

from rsqldb_engine.connectors.topic.subtopics import is_filter, is_well_formed, root_of
from rsqldb_server.auth import Right
from rsqldb_server.protocols.common.connection import MalformedError
from rsqldb_server.protocols.mqtt.packets.message import MAX_NAME_CHARACTERS
from rsqldb_server.protocols.mqtt.sessions import MqttSession
from rsqldb_server.protocols.mqtt.subscriptions import FilterIndex, MqttSubscription
from rsqldb_server.protocols.mqtt.topic_tailer import TopicTailer

if TYPE_CHECKING:
    from rsqldb_server.protocols.mqtt.connection import MqttConnection

MAX_SUBSCRIPTIONS = 10_000


def subscribe(client: MqttConnection, session: MqttSession, packet: mqtt5.SubscribePacket) -> None:
    """Adds subscriptions. They start at the topics' ends, once all that was published before is stored."""
    filters = packet.topic_filters
    if not (packet.packet_id and filters) or packet.subscription_id == 0:
        raise MalformedError("a SUBSCRIBE needs its identifier and a filter")
    codes, granted = [], {}
    for place, each in enumerate(filters):
        if (code := _refusal(session, each.pattern)) is None:
            code = SubAckReasonCode(int(each.max_qos))
            options = int(each.max_qos), each.no_local, each.retain_as_published, packet.subscription_id
            granted[place] = MqttSubscription(each.pattern, session.rights.prefix, *options, {})
        codes.append(code)

    def begin(ends: list[TopicTailer] | Exception) -> None:
        if isinstance(ends, Exception):
            client.fail(ends)
        elif session.client is client:
            by_first_level, is_full = _by_first_level(ends, session.rights.prefix), False
            for place, subscription in granted.items():
                near = ends if is_filter(subscription.levels[0]) else by_first_level.get(subscription.levels[0], [])
                if is_full or not _add(session, subscription, filters[place].retain_handling, near):
                    codes[place], is_full = SubAckReasonCode.QUOTA_EXCEEDED, True
            session.outbound_queue.pause(True)
            session.save(acknowledge)

    def acknowledge(result: object) -> None:
        client.reply_if(mqtt5.SubAckPacket(packet.packet_id, codes), result)
        if session.client is client:
            session.outbound_queue.pause(False)
            client.release()

    client.hold()
    client.port.group_committer.run(partial(client.broker.tailers.ends, FilterIndex(granted.values())), begin)


def unsubscribe(client: MqttConnection, session: MqttSession, packet: mqtt5.UnsubscribePacket) -> None:
    if not (packet.packet_id and packet.patterns):
        raise MalformedError("an UNSUBSCRIBE needs its identifier and a filter")
    gone, unknown = UnsubAckReasonCode.SUCCESS, UnsubAckReasonCode.NO_SUBSCRIPTION_EXISTED
    codes = [gone if session.unsubscribe(pattern) else unknown for pattern in packet.patterns]
    session.save(partial(client.reply_if, mqtt5.UnsubAckPacket(packet.packet_id, codes)))


def _by_first_level(ends: list[TopicTailer], prefix: str) -> dict[str, list[TopicTailer]]:
    found: dict[str, list[TopicTailer]] = {}
    for end in ends:
        found.setdefault(end.topic.name.removeprefix(prefix).partition("/")[0], []).append(end)
    return found


def _add(
    session: MqttSession, subscription: MqttSubscription, handling: RetainHandling, ends: list[TopicTailer]
) -> bool:
    """False if there is no room."""
    reached = [end for end in ends if subscription.matches(end.topic.name, or_below=True)]
    subscription.since = {end.topic.id: end.heads for end in reached}
    is_new = subscription.pattern not in session.subscriptions
    if is_new and not (len(session.subscriptions) < MAX_SUBSCRIPTIONS and session.has_room(subscription.size_bytes)):
        return False
    session.subscribe(subscription, reached)
    if handling == RetainHandling.SEND_ALWAYS or (is_new and handling != RetainHandling.SEND_NEVER):
        session.outbound_queue.owed[subscription.pattern] = ""
    return True


def _refusal(session: MqttSession, pattern: str) -> SubAckReasonCode | None:
    """A filter that starts with a wildcard is granted, and brings what the user may read."""
    if len(pattern) > MAX_NAME_CHARACTERS or not is_well_formed(pattern):
        return SubAckReasonCode.TOPIC_FILTER_INVALID
    if pattern.startswith("$share/"):
        return SubAckReasonCode.SHARED_SUBSCRIPTIONS_NOT_SUPPORTED
    if not (is_filter(root_of(pattern)) or session.rights.may(Right.READ, session.rights.prefix + pattern)):
        return SubAckReasonCode.NOT_AUTHORIZED
    return None
