"""One client's connection, and the answer to each packet that it sends."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import mqtt5
from mqtt5 import ConnAckReasonCode, DisconnectReasonCode, PubAckReasonCode

from rsqldb_server.protocols.common.connection import FramedConnection, FrameSizeError, MalformedError
from rsqldb_server.protocols.common.listener import Listener
from rsqldb_server.protocols.common.rows import size_bytes_of
from rsqldb_server.protocols.mqtt import subscribing
from rsqldb_server.protocols.mqtt.broker import MqttBroker
from rsqldb_server.protocols.mqtt.outbound_queue import MAX_IN_FLIGHT, InflightMessage
from rsqldb_server.protocols.mqtt.packets import codec
from rsqldb_server.protocols.mqtt.packets.message import ORIGIN, RECEIPT, MqttMessage, is_name, row_of
from rsqldb_server.protocols.mqtt.persistence.publishing import MqttError, Receipt, confirmed
from rsqldb_server.protocols.mqtt.sessions import MqttSession, Will
from rsqldb_storage.errors import Error, SettingError

_MAX_ALIASES = 64
_MAX_PACKET_BYTES = 268_435_460
_KEEP_ALIVE_GRACE = 1.5
_MAX_REASON_CHARACTERS = 300
_CONNACK_CODES = {int(code) for name, code in vars(ConnAckReasonCode).items() if name.isupper()}


class MqttConnection(FramedConnection):
    def __init__(self, port: Listener, broker: MqttBroker) -> None:
        super().__init__(port)
        self.broker, self.rights = broker, None
        self.version, self.window = 0, MAX_IN_FLIGHT
        self.session: MqttSession | None = None
        self._is_accepted, self._wants_reasons = False, True
        self._max_packet_bytes = _MAX_PACKET_BYTES
        self._aliases: dict[int, str] = {}

    def frame_bytes(self, data: bytes, start: int) -> int | None:
        return codec.frame_bytes(data, start)

    def handle(self, frame: bytes) -> None:
        if self.session is None:
            self._connect(frame)
            return
        packet = codec.read(frame, self.version)
        if (answer := self._ANSWERS.get(type(packet))) is None:
            raise MqttError(DisconnectReasonCode.PROTOCOL_ERROR, f"a {type(packet).__name__} is out of place")
        answer(self, self.session, packet)

    def reply(self, packet: Any) -> None:
        if len(data := codec.write(packet, self.version)) <= self._max_packet_bytes:
            self.send(data)

    def encode(
        self, message: MqttMessage, inflight_message: InflightMessage, packet_id: int | None, duplicate: bool = False
    ) -> bytes:
        """Empty if it is larger than the client takes [MQTT-3.1.2-25]."""
        name = message.name.removeprefix(self.rights.prefix if self.rights else "")
        if not name or len(message.payload) > self._max_packet_bytes:
            return b""
        if self.version < 5:
            return codec.old_publish(
                name, message.payload, inflight_message.qos, inflight_message.retain, packet_id, duplicate
            )
        left_s = message.seconds_left(self.broker.clock())
        data = mqtt5.PublishPacket(
            name,
            message.payload,
            qos=codec.QOS[inflight_message.qos],
            retain=inflight_message.retain,
            packet_id=packet_id,
            duplicate=duplicate,
            message_expiry_interval=left_s and max(left_s, 0),
            subscription_ids=inflight_message.identifiers,
            **message.marks.properties,
        ).write()
        return data if len(data) <= self._max_packet_bytes else b""

    def leave(self) -> None:
        self.cancel_tasks()
        if self.session and self.session.client is self:
            self.session.leave()

    def close(self) -> None:
        super().close()
        self.port.loop.call_soon(self.leave)  # Without waiting for a client that may never read the rest.

    def closed(self) -> None:
        self.leave()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self.session:
            self.session.outbound_queue.wake()

    def refuse(self, fault: Exception) -> None:
        code, reason = _code_of(fault), self._reason(fault)
        if self._is_accepted:
            self.reply(mqtt5.DisconnectPacket(reason_code=DisconnectReasonCode(code), reason_str=reason))
        elif self.version == 5 or (self.version and not isinstance(fault, MalformedError)):
            code = code if code in _CONNACK_CODES else int(ConnAckReasonCode.SERVER_UNAVAILABLE)
            self.reply(mqtt5.ConnAckPacket(reason_code=ConnAckReasonCode(code), reason_str=reason))

    def _reason(self, fault: Exception) -> str | None:
        is_told = self._wants_reasons and isinstance(fault, Error) and self._max_packet_bytes > 2048
        text = self.rights.told(fault) if self.rights else str(fault)
        return text[:_MAX_REASON_CHARACTERS].replace("\0", "") if is_told else None

    def _connect(self, frame: bytes) -> None:
        version = codec.version_of(frame)
        self.version = version or 4
        if version is None:
            raise MqttError(ConnAckReasonCode.UNSUPPORTED_PROTOCOL_VERSION, "its version of MQTT is not known")
        packet: mqtt5.ConnectPacket = codec.read(frame, version)
        if packet.receive_max == 0 or packet.max_packet_size == 0:
            raise MqttError(ConnAckReasonCode.PROTOCOL_ERROR, "it would take no packets")
        self.window, self._wants_reasons = min(packet.receive_max, MAX_IN_FLIGHT), packet.request_problem_info
        self._max_packet_bytes = packet.max_packet_size or _MAX_PACKET_BYTES
        if packet.authentication_method is not None:
            raise MqttError(ConnAckReasonCode.BAD_AUTHENTICATION_METHOD, "log in with a user name and a password")
        if not (rights := self.port.users.log_in(packet.username or "", packet.password or b"")):
            raise MqttError(ConnAckReasonCode.BAD_USER_NAME_OR_PASSWORD, "the user name or the password is wrong")
        if "\0" in packet.client_id or not (packet.client_id or packet.clean_start or version == 5):
            raise MqttError(ConnAckReasonCode.CLIENT_ID_NOT_VALID, "a kept session needs a client's identifier")
        will = None
        if last := packet.will:
            route = self.broker.publisher.route(rights, last.topic)
            will = Will(last.topic, row_of(last, route.key, {}, 0), last.retain, last.will_delay_interval)
            self.broker.publisher.check(route, will.row, will.retain)
        client_id = packet.client_id or secrets.token_hex(11)
        will_bytes = (size_bytes_of(will.row) if will else 0) if packet.session_expiry_interval else None
        self.session, is_present = self.broker.session_for(rights, client_id, packet.clean_start, will_bytes)
        self.session.enter(self, packet.session_expiry_interval, will)
        self.rights = rights
        self.hold()
        self.session.save(partial(self._accept, self.session, packet, is_present))

    def _accept(self, session: MqttSession, packet: mqtt5.ConnectPacket, is_present: bool, result: object) -> None:
        if isinstance(result, Exception):
            if session.client is self:
                session.will = None
            self.fail(MqttError(ConnAckReasonCode.SERVER_UNAVAILABLE, str(result)))
        if not self.is_open:
            return
        keep_alive_s = packet.keep_alive or min(max(int(self.idle_timeout_s / _KEEP_ALIVE_GRACE), 1), 0xFFFF)
        self.idle_timeout_s = keep_alive_s * _KEEP_ALIVE_GRACE
        acceptance = mqtt5.ConnAckPacket(
            session_present=is_present,
            assigned_client_id=None if packet.client_id else session.client_id,
            server_keep_alive=None if packet.keep_alive else keep_alive_s,
            topic_alias_max=_MAX_ALIASES,
            max_packet_size=min(self.port.settings.max_frame_bytes, _MAX_PACKET_BYTES),
            shared_subscription_available=False,
        )
        self.reply(acceptance)
        self._is_accepted = True
        session.outbound_queue.attach(self)
        self.release()

    def _publish(self, session: MqttSession, packet: mqtt5.PublishPacket, stored_as: Receipt | None = None) -> None:
        name, packet_id, qos, publisher = (
            self._name_of(packet),
            packet.packet_id or 0,
            int(packet.qos),
            self.broker.publisher,
        )
        if (qos and not packet_id) or packet.subscription_ids or not is_name(packet.response_topic or "none"):
            raise MalformedError("a PUBLISH lacks its identifier, or has a property that it must not")
        if qos == 2 and packet_id in session.received:
            self.broker.writer.after_earlier_writes(partial(self._acknowledge_repeat, session, packet_id))
            return
        if qos == 2 and packet_id in session.unacknowledged:
            self._publish_after_error(session, packet, packet_id)
            return
        done = partial(self._acknowledge, session, qos, packet_id)
        notes, receipt = {ORIGIN: session.uid} if session.has_no_local else {}, None
        if qos == 2 and session.expiry_s:
            notes[RECEIPT] = secrets.token_hex(8)
        try:
            route = publisher.route(session.rights, name)
            row = row_of(packet, route.key, notes, self.broker.clock())
            exists = publisher.check(route, row, packet.retain, is_noted=RECEIPT in notes)
        except MqttError as refusal:
            if not qos or self.version < 5:
                self.hold()  # It will be closed, and nothing after this may be stored.
            self.broker.writer.after_earlier_writes(partial(lambda fault, _: done(fault), refusal))
            return
        if qos == 2:
            session.received.add(packet_id)
        if RECEIPT in notes:
            session.unacknowledged[packet_id] = stored_as or Receipt(route.topic, row[5], notes[RECEIPT])
            receipt = session.receipt_name(packet_id), session.unacknowledged[packet_id]
        publisher.publish(route, row, packet.retain, done, receipt, stored_as is not None)
        if not exists:  # One new topic at a time, so that the other producers have their turns between.
            self.hold()
            self.broker.writer.after_earlier_writes(lambda _: self.release())

    def _publish_after_error(self, session: MqttSession, packet: mqtt5.PublishPacket, packet_id: int) -> None:
        """The first try may have stored it, and failed only to flush it. Then its topic is just flushed again."""
        receipt = session.unacknowledged[packet_id]

        def go_on(found: set[str] | Exception) -> None:
            if isinstance(found, Exception):
                self.fail(found)
            elif session.client is self:
                session.unacknowledged.pop(packet_id, None)
                try:
                    self._publish(session, packet, receipt if found else None)
                except Error as error:
                    self.fail(error)
                self.release()

        self.hold()
        self.port.group_committer.run(partial(confirmed, self.port.store, {"": receipt}), go_on, [receipt.topic])

    def _name_of(self, packet: mqtt5.PublishPacket) -> str:
        name, alias = packet.topic, packet.topic_alias
        if alias is None:
            return name
        if not 0 < alias <= _MAX_ALIASES or not (name or alias in self._aliases):
            raise MqttError(DisconnectReasonCode.TOPIC_ALIAS_INVALID, f"there is no topic alias {alias}")
        self._aliases[alias] = name or self._aliases[alias]
        return self._aliases[alias]

    def _acknowledge(self, session: MqttSession, qos: int, packet_id: int, result: object) -> None:
        if qos == 2 and (isinstance(result, MqttError | SettingError) or not isinstance(result, Exception)):
            session.unacknowledged.pop(packet_id, None)
        if not isinstance(result, Exception):
            if qos:
                self.send((codec.PUBACK if qos == 1 else codec.PUBREC) + packet_id.to_bytes(2))
            return
        if qos == 2:
            session.received.discard(packet_id)
        if not qos or self.version < 5 or not isinstance(result, MqttError | SettingError):
            self.fail(result)  # A client sends again what was not acknowledged, and not what was refused.
        elif qos == 1:
            code, reason = PubAckReasonCode(_code_of(result)), self._reason(result)
            self.reply(mqtt5.PubAckPacket(packet_id, reason_code=code, reason_str=reason))
        else:
            refusal, reason = mqtt5.PubRecReasonCode(_code_of(result)), self._reason(result)
            self.reply(mqtt5.PubRecPacket(packet_id, reason_code=refusal, reason_str=reason))

    def _acknowledge_repeat(self, session: MqttSession, packet_id: int, result: object) -> None:
        is_stored = packet_id in session.received
        self._acknowledge(session, 2, packet_id, None if is_stored else Error("a message could not be stored"))

    def _released(self, session: MqttSession, packet: mqtt5.PubRelPacket) -> None:
        packet_id, reason = packet.packet_id, mqtt5.PubCompReasonCode
        code = reason.SUCCESS if packet_id in session.received else reason.PACKET_ID_NOT_FOUND
        session.received.discard(packet_id)
        completion = mqtt5.PubCompPacket(packet_id, reason_code=code)
        if session.expiry_s:  # After a kill, a receipt that is left would hide the next message with its identifier.
            self.broker.writer.keep(
                "receipt", session.receipt_name(packet_id), None, partial(self.reply_if, completion)
            )
        else:
            self.reply(completion)

    def reply_if(self, packet: Any, result: object) -> None:
        """Replies if the write has succeeded."""
        self.fail(result) if isinstance(result, Exception) else self.reply(packet)

    def _received(self, session: MqttSession, packet: mqtt5.PubRecPacket) -> None:
        if int(packet.reason_code) >= int(mqtt5.PubRecReasonCode.UNSPECIFIED_ERROR):
            session.outbound_queue.settle(packet.packet_id, 2)
        elif not session.outbound_queue.release(packet.packet_id):
            self.reply(mqtt5.PubRelPacket(packet.packet_id, reason_code=mqtt5.PubRelReasonCode.PACKET_ID_NOT_FOUND))

    def _disconnect(self, session: MqttSession, packet: mqtt5.DisconnectPacket) -> None:
        if (expiry_s := packet.session_expiry_interval) is not None:
            if expiry_s and not session.expiry_s:
                raise MqttError(DisconnectReasonCode.PROTOCOL_ERROR, "only CONNECT can ask to keep a session")
            session.expiry_s = expiry_s
        if packet.reason_code == DisconnectReasonCode.NORMAL_DISCONNECTION:
            session.will = None
        self.close()

    _ANSWERS: ClassVar[dict[type, Callable[[MqttConnection, MqttSession, Any], None]]] = {
        mqtt5.PublishPacket: _publish,
        mqtt5.PubAckPacket: lambda _, session, packet: session.outbound_queue.settle(packet.packet_id, 1),
        mqtt5.PubRecPacket: _received,
        mqtt5.PubRelPacket: _released,
        mqtt5.PubCompPacket: lambda _, session, packet: session.outbound_queue.settle(packet.packet_id, 2),
        mqtt5.SubscribePacket: subscribing.subscribe,
        mqtt5.UnsubscribePacket: subscribing.unsubscribe,
        mqtt5.PingReqPacket: lambda client, session, packet: client.send(mqtt5.PingRespPacket().write()),
        mqtt5.DisconnectPacket: _disconnect,
    }


def _code_of(fault: Exception) -> int:
    match fault:
        case MqttError():
            return fault.code
        case FrameSizeError():
            return int(DisconnectReasonCode.PACKET_TOO_LARGE)
        case MalformedError():
            return int(DisconnectReasonCode.MALFORMED_PACKET)
        case SettingError():
            return int(DisconnectReasonCode.QUOTA_EXCEEDED)
    return int(DisconnectReasonCode.UNSPECIFIED_ERROR)
