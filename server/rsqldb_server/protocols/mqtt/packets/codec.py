"""Encodes and decodes the packets of MQTT 5 and 3.1.1. The `mqtt5` library's classes represent both."""

from typing import Any

import mqtt5
from mqtt5 import ConnAckReasonCode, QoS

from rsqldb_server.protocols.common.connection import MalformedError
from rsqldb_server.protocols.mqtt.packets.fields import CONNECT, PUBLISH, SUBSCRIBE, UNSUBSCRIBE, Fields, vet
from rsqldb_storage.common import varints

QOS = (QoS.AT_MOST_ONCE, QoS.AT_LEAST_ONCE, QoS.EXACTLY_ONCE)
PUBACK, PUBREC, PUBREL, PUBCOMP = b"\x40\x02", b"\x50\x02", b"\x62\x02", b"\x70\x02"
"""With a packet's identifier after it, each is a whole packet in both versions."""

_PLAIN_BYTES = {0x40: 4, 0x50: 4, 0x62: 4, 0x70: 4, 0xC0: 2, 0xE0: 2}
"""The packets of 3.1.1 that version 5 reads as they are."""
_VERSIONS = {(b"MQIsdp", 3), (b"MQTT", 4), (b"MQTT", 5)}
_OLD_CONNACK_CODES = {
    int(ConnAckReasonCode.SUCCESS): 0,
    int(ConnAckReasonCode.UNSUPPORTED_PROTOCOL_VERSION): 1,
    int(ConnAckReasonCode.CLIENT_ID_NOT_VALID): 2,
    int(ConnAckReasonCode.BAD_USER_NAME_OR_PASSWORD): 4,
    int(ConnAckReasonCode.NOT_AUTHORIZED): 5,
}
_OLD_UNAVAILABLE, _OLD_FAILURE = 3, 0x80
NEVER_EXPIRES_S = 0xFFFFFFFF


def frame_bytes(data: bytes, start: int) -> int | None:
    try:
        length, end = varints.read_unsigned(data, start + 1, max_bytes=4)
    except IndexError:
        return None
    except ValueError:
        raise MalformedError("a packet's length has more than four bytes") from None
    return end - start + length


def version_of(frame: bytes) -> int | None:
    """Of a connection's first packet: 3 for MQTT 3.1, 4 for 3.1.1, 5, or None for a version that is not known."""
    if frame[0] != CONNECT:
        raise MalformedError("the first packet is not an MQTT CONNECT")
    fields = Fields(frame)
    name, level, flags = fields.binary(), fields.number(1), fields.number(1)
    if (name, level) not in _VERSIONS:
        return None
    if flags & 0x01 or (flags & 0x38 and not flags & 0x04) or (level < 5 and flags & 0xC0 == 0x40):
        raise MalformedError("the flags of CONNECT contradict each other")
    return level


def read(frame: bytes, version: int) -> Any:
    try:
        if _PLAIN_BYTES.get(frame[0]) != len(frame):
            if version < 5:
                return _read_old(frame)
            vet(frame)
        return mqtt5.read(memoryview(frame))[0]
    except (ValueError, IndexError) as error:
        raise MalformedError(f"a packet of type {frame[0] >> 4} is malformed: {error}") from None


def write(packet: Any, version: int) -> bytes:
    """Encodes any packet that a server sends, except PUBLISH. Empty if 3.1.1 has no such packet."""
    if version == 5:
        return bytes(packet.write())
    match packet:
        case mqtt5.ConnAckPacket():
            code = _OLD_CONNACK_CODES.get(int(packet.reason_code), _OLD_UNAVAILABLE)
            return _framed(0x20, bytes([packet.session_present and version == 4, code]))
        case mqtt5.SubAckPacket():
            codes = bytes(min(int(code), _OLD_FAILURE) for code in packet.reason_codes)
            return _framed(0x90, packet.packet_id.to_bytes(2) + codes)
        case mqtt5.UnsubAckPacket():
            return _framed(0xB0, packet.packet_id.to_bytes(2))
        case mqtt5.PubRelPacket():
            return PUBREL + int(packet.packet_id).to_bytes(2)
        case mqtt5.PubCompPacket():
            return PUBCOMP + int(packet.packet_id).to_bytes(2)
    return b""


def old_publish(name: str, payload: bytes, qos: int, retain: bool, packet_id: int | None, duplicate: bool) -> bytes:
    spelled = name.encode()
    body = b"".join((len(spelled).to_bytes(2), spelled, packet_id.to_bytes(2) if packet_id else b"", payload))
    return _framed(PUBLISH | duplicate << 3 | qos << 1 | retain, body)


def _framed(first: int, body: bytes) -> bytes:
    return bytes([first]) + varints.write_unsigned(len(body)) + body


def _read_old(frame: bytes) -> Any:
    first, fields = frame[0], Fields(frame)
    if first & 0xF0 == PUBLISH:
        name, qos = fields.text(), first >> 1 & 3
        packet_id = fields.number(2) if qos else None
        return mqtt5.PublishPacket(name, fields.rest(), qos=QOS[qos], retain=bool(first & 1), packet_id=packet_id)
    if first == CONNECT:
        return _old_connect(fields)
    if first not in (SUBSCRIBE, UNSUBSCRIBE):
        raise ValueError("its flags or its length are wrong, or no client sends it")
    packet_id = fields.number(2)
    if first == UNSUBSCRIBE:
        return mqtt5.UnsubscribePacket(packet_id, [pattern for pattern, _ in fields.filters(0)])
    wanted = [mqtt5.TopicFilter(each, max_qos=QOS[qos], retain_as_published=False) for each, qos in fields.filters(1)]
    return mqtt5.SubscribePacket(packet_id, wanted)


def _old_connect(fields: Fields) -> mqtt5.ConnectPacket:
    _, _, flags, keep_alive_s = fields.binary(), fields.number(1), fields.number(1), fields.number(2)
    client_id, will = fields.text(), None
    if flags & 0x04:
        will = mqtt5.Will(fields.text(), payload=fields.binary(), qos=QOS[flags >> 3 & 3], retain=bool(flags & 0x20))
    username = fields.text() if flags & 0x80 else None
    password = fields.binary() if flags & 0x40 else None
    if fields.are_left:
        raise ValueError("it has bytes to spare")
    is_clean = bool(flags & 0x02)
    return mqtt5.ConnectPacket(
        client_id,
        username=username,
        password=password,
        clean_start=is_clean,
        will=will,
        keep_alive=keep_alive_s,
        session_expiry_interval=0 if is_clean else NEVER_EXPIRES_S,
    )
