"""Delivers messages to one session.

No message is buffered. A session that cannot take one only notes its offset, and later reads the topic from there.
"""

from __future__ import annotations

import asyncio
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from rsqldb_server.auth import Right
from rsqldb_server.errors import log
from rsqldb_server.protocols.mqtt.packets.codec import PUBREL
from rsqldb_server.protocols.mqtt.packets.message import MqttMessage, message_of, name_of
from rsqldb_server.protocols.mqtt.subscriptions import MqttSubscription
from rsqldb_server.protocols.mqtt.topic_tailer import RETRY_S, Lane
from rsqldb_storage.errors import Error

if TYPE_CHECKING:
    from rsqldb_server.protocols.mqtt.connection import MqttConnection
    from rsqldb_server.protocols.mqtt.sessions import MqttSession

MAX_IN_FLIGHT = 256
_MAX_WITHHELD_BYTES = 1 << 20


@dataclass(slots=True)
class InflightMessage:
    """A message that awaits its acknowledgement."""

    place: tuple[str, int, int] | str
    """A topic's shard and an offset, or a retained message's name."""
    qos: int
    retain: bool
    identifiers: list[int]
    is_released: bool = False


class OutboundQueue:
    """One session's deliveries: its position in each shard, and its messages in flight."""

    def __init__(self, session: MqttSession) -> None:
        self._session, self._tailers = session, session.broker.tailers
        self.behind: dict[Lane, int] = {}
        self.inflight: dict[int, InflightMessage] = {}
        self.owed: dict[str, str] = {}
        """The filters whose retained messages are due, each with the last name that was sent."""
        self._client: MqttConnection | None = None
        self._last_id = 0
        self._unsent: set[int] = set()
        self._missed_until: dict[Lane, int] = {}
        self._unreadable: set[Lane] = set()
        """The shards that are behind and could not be read. They pause for a while, so that the others go on."""
        self._outbox: list[bytes] = []
        self._withheld_bytes = 0
        self._is_paused = False
        self._changed = asyncio.Event()

    def attach(self, client: MqttConnection) -> None:
        self._client, self._unsent, self._is_paused = client, set(self.inflight), False
        self._outbox, self._withheld_bytes = [], 0
        self._missed_until = dict(self._tailers.lanes(self._session.subscriptions.values()))
        client.spawn(self._pump(client))

    def detach(self) -> None:
        self._client = None

    def pause(self, is_paused: bool) -> None:
        self._is_paused = is_paused
        self._changed.set()

    def wake(self) -> None:
        self._changed.set()

    def offer(self, lane: Lane, offset: int, message: MqttMessage, subscriptions: list[MqttSubscription]) -> None:
        if lane in self.behind:
            return
        if self._has_room() and not (self.owed or self._unsent):
            self._take(lane, offset, message, subscriptions)
        else:
            self.behind[lane] = offset
            self._changed.set()

    def settle(self, packet_id: int, qos: int) -> None:
        """For PUBACK, PUBCOMP, and a PUBREC that refuses."""
        if (inflight_message := self.inflight.get(packet_id)) and inflight_message.qos == qos:
            del self.inflight[packet_id]
            self._unsent.discard(packet_id)
            self._session.save_soon()
            self._changed.set()

    def release(self, packet_id: int) -> bool:
        """For PUBREC. False if there is no such message."""
        if (inflight_message := self.inflight.get(packet_id)) is None or inflight_message.qos != 2:
            return False
        inflight_message.is_released = True
        self._emit(PUBREL + packet_id.to_bytes(2), 2)
        return True

    def snapshot(self) -> dict[str, Any]:
        cursors = dict(self._tailers.lanes(self._session.subscriptions.values())) | self.behind
        inflight = [[at, f.place, f.qos, f.retain, f.identifiers, f.is_released] for at, f in self.inflight.items()]
        return {"cursors": [[*lane, at] for lane, at in cursors.items()], "flights": inflight, "owed": self.owed}

    def restore(self, record: dict[str, Any]) -> None:
        cursors = {(topic_id, shard): offset for topic_id, shard, offset in record["cursors"]}
        lanes = self._tailers.lanes(self._session.subscriptions.values())
        self.behind = {lane: cursors.get(lane, 0) for lane, head in lanes if cursors.get(lane, 0) < head}
        self.inflight = {packet_id: InflightMessage(*fields) for packet_id, *fields in record["flights"]}
        self.owed = {each: name for each, name in record["owed"].items() if each in self._session.subscriptions}

    def _has_room(self) -> bool:
        client = self._client
        return (
            client is not None
            and len(self.inflight) - len(self._unsent) < client.window
            and client.is_open
            and client.is_writable
            and self._withheld_bytes < _MAX_WITHHELD_BYTES
            and not self._is_paused
        )

    async def _room(self) -> None:
        while not self._has_room():
            self._changed.clear()
            await self._changed.wait()

    async def _pump(self, client: MqttConnection) -> None:
        await self._resend(client)
        while True:
            await self._room()
            if self.owed:
                await self._send_retained(next(iter(self.owed)))
            elif lane := next((each for each in self.behind if each not in self._unreadable), None):
                try:
                    await self._catch_up(lane)
                except Error as error:
                    log.warning("mqtt: some messages to the client %r wait: %s", self._session.client_id, error)
                    self._unreadable.add(lane)
                    asyncio.get_running_loop().call_later(RETRY_S, self._try_again, lane)
            else:
                self._changed.clear()
                await self._changed.wait()

    def _try_again(self, lane: Lane) -> None:
        self._unreadable.discard(lane)
        self._changed.set()

    async def _resend(self, client: MqttConnection) -> None:
        """In the first order, under the same identifiers [MQTT-4.4.0-1]."""
        for packet_id, inflight_message in [*self.inflight.items()]:
            message = None if inflight_message.is_released else await self._read_again(inflight_message.place)
            await self._room()
            if packet_id not in self._unsent:
                continue
            self._unsent.remove(packet_id)
            if inflight_message.is_released:
                self._emit(PUBREL + packet_id.to_bytes(2), 2)
            elif message and (data := client.encode(message, inflight_message, packet_id, duplicate=True)):
                self._emit(data, 0)
            elif inflight_message.qos == 2:  # The message is gone, but the client may be holding its identifier.
                self.release(packet_id)
            else:
                self.settle(packet_id, 1)

    async def _read_again(self, place: tuple[str, int, int] | str) -> MqttMessage | None:
        if isinstance(place, str):
            message = self._session.broker.retained.get(place)
        else:
            topic_id, shard, offset = place
            topic = next((each for each in await self._tailers.topics() if each.id == topic_id), None)
            rows = (await self._tailers.read(topic, shard, offset, offset + 1)).rows if topic else ()
            message = next((message_of(name_of(topic.name, row[1]), row) for _, row in rows if topic), None)
        return message if message and self._session.rights.may(Right.READ, message.name) else None

    async def _send_retained(self, pattern: str) -> None:
        """Sends one page of retained messages, after which the other connections have their turn."""
        subscription, retained = self._session.subscriptions[pattern], self._session.broker.retained
        due, last = retained.matching(subscription, after=self.owed[pattern])
        for name in due:
            await self._room()
            if self._session.subscriptions.get(pattern) is not subscription:
                return
            self.owed[pattern] = name
            if message := retained.get(name):
                self._send(name, message, [subscription], 0)
        if last is None:
            del self.owed[pattern]
        else:
            self.owed[pattern] = last
        await asyncio.sleep(0)

    async def _catch_up(self, lane: Lane) -> None:
        """Sends one page of a shard's backlog, after which that shard goes to the back of the queue."""
        if tailer := self._tailers.by_id.get(lane[0]):
            page = await self._tailers.read(tailer.topic, lane[1], self.behind[lane], tailer.head(lane[1]))
            for offset, row in page.rows:
                if not self._has_room():
                    await self._room()
                if self.owed:
                    return
                self.behind[lane] = offset + 1
                if subscriptions := self._tailers.tree.matching_of(self, name := name_of(tailer.topic.name, row[1])):
                    self._take(lane, offset, message_of(name, row), subscriptions)
        del self.behind[lane]
        if tailer and page.next_offset < tailer.head(lane[1]):
            self.behind[lane] = page.next_offset

    def _take(self, lane: Lane, offset: int, message: MqttMessage, subscriptions: list[MqttSubscription]) -> None:
        topic_id, shard = lane
        if wanted := [each for each in subscriptions if each.was_made_before(topic_id, shard, offset)]:
            least_qos = 1 if offset < self._missed_until.get(lane, 0) else 0
            self._send((topic_id, shard, offset), message, wanted, least_qos)

    def _send(
        self, place: tuple[str, int, int] | str, message: MqttMessage, wanted: list[MqttSubscription], least: int
    ) -> None:
        """Sends a message once, however many filters match. It is dropped if its QoS would be below `least`."""
        session, properties = self._session, message.marks
        if properties.origin == session.uid:
            wanted = [each for each in wanted if not each.no_local]
        if not wanted or not (session.rights.reads_all or session.rights.may(Right.READ, message.name)):
            return
        qos = min(properties.qos, max([each.qos for each in wanted]))
        if qos < least or (properties.expiry_s is not None and (message.seconds_left(session.broker.clock()) or 0) < 0):
            return
        retain = isinstance(place, str) or (properties.retain and any(each.retain_as_published for each in wanted))
        inflight_message = InflightMessage(place, qos, retain, [each.identifier for each in wanted if each.identifier])
        packet_id = self._free_id() if qos else None
        assert self._client is not None
        if data := self._client.encode(message, inflight_message, packet_id):
            if packet_id:
                self.inflight[packet_id] = inflight_message
            self._emit(data, qos)

    def _free_id(self) -> int:
        self._last_id = self._last_id % 0xFFFF + 1
        while self._last_id in self.inflight:
            self._last_id = self._last_id % 0xFFFF + 1
        return self._last_id

    def _emit(self, data: bytes, qos: int) -> None:
        """A step of QoS 2 leaves only once the session is stored with it, so that no kill can make it happen twice."""
        assert self._client is not None
        if not (self._withheld_bytes or (qos == 2 and self._session.expiry_s)):
            self._client.send(data)
            return
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._save_for, self._client)
        self._outbox.append(data)
        self._withheld_bytes += len(data)

    def _save_for(self, client: MqttConnection) -> None:
        if client is self._client:
            data, self._outbox = b"".join(self._outbox), []
            self._session.save(partial(self._send_saved, client, data))

    def _send_saved(self, client: MqttConnection, data: bytes, result: object) -> None:
        if isinstance(result, Exception):
            client.fail(result)
        elif client is self._client:
            self._withheld_bytes -= len(data)
            client.send(data)
            self._changed.set()
