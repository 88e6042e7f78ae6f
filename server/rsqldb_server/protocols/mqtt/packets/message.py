"""An MQTT message, to and from the row that the store keeps."""

import base64
import json
from functools import lru_cache
from typing import Any, NamedTuple

import mqtt5

from rsqldb_server.protocols.common.rows import (
    INDEX_KEYS_HEADER,
    PRIVATE_MARK,
    TAG_HEADER,
    Row,
    pack_headers,
    unpack_headers,
)

MAX_NAME_CHARACTERS = 1024
ORIGIN, RECEIPT = "$mqtt.origin", "$mqtt.receipt"
_QOS, _RETAIN, _EXPIRY, _UTF8 = "$mqtt.qos", "$mqtt.retain", "$mqtt.expiry", "$mqtt.utf8"
EXPIRY_MARK = _EXPIRY.encode()
"""In the packed headers of every message that can expire."""
_CORRELATION, _PAIRS = "$mqtt.correlation", "$mqtt.properties"
_TEXTS = {"content_type": "$mqtt.content-type", "response_topic": "$mqtt.response-topic"}
_PLAIN_HEADERS = [pack_headers({_QOS: str(qos)}) for qos in range(3)]
_MAX_TEXT_BYTES = 0xFFFF
_CACHED_BYTES = 128


class PublishProperties(NamedTuple):
    """What a message has beside its name and payload. The defaults are those of one that did not come over MQTT."""

    qos: int = 2
    retain: bool = False
    origin: str | None = None
    expiry_s: int | None = None
    properties: dict[str, Any] = {}  # noqa: RUF012
    """Arguments of `mqtt5.PublishPacket`."""


class MqttMessage(NamedTuple):
    name: str
    payload: bytes
    time_ms: int
    marks: PublishProperties

    def seconds_left(self, now_ms: int) -> int | None:
        """Negative once it has expired."""
        if self.marks.expiry_s is None:
            return None
        waited_ms = max(now_ms - self.time_ms, 0)
        return -1 if waited_ms > self.marks.expiry_s * 1000 else self.marks.expiry_s - waited_ms // 1000


def is_name(name: str) -> bool:
    return 0 < len(name) <= MAX_NAME_CHARACTERS and "+" not in name and "#" not in name and "\0" not in name


def name_of(topic: str, key: bytes | None) -> str:
    """As `subtopics.names_of`, for one message."""
    name = key.decode(errors="replace") if key else ""
    return name if name.startswith(topic + "/") and is_name(name) else topic


def row_of(packet: mqtt5.PublishPacket | mqtt5.Will, key: bytes | None, notes: dict[str, str], now_ms: int) -> Row:
    """`notes` are further private headers, and are added to."""
    if packet.retain:
        notes[_RETAIN] = "1"
    if (expiry_s := packet.message_expiry_interval) is not None:
        notes[_EXPIRY] = str(expiry_s)
    if packet.payload_format_indicator:
        notes[_UTF8] = "1"
    if (correlation := packet.correlation_data) is not None:
        notes[_CORRELATION] = base64.b64encode(correlation).decode()
    for field, header in _TEXTS.items():
        if (text := getattr(packet, field)) is not None:
            notes[header] = text
    qos, pairs = int(packet.qos), packet.user_properties
    if not (notes or pairs):
        return packet.payload or b"", key, None, _PLAIN_HEADERS[qos], None, now_ms
    headers = {name: text for name, text in pairs if not name.startswith(PRIVATE_MARK)}
    columns = [headers.pop(name, None) for name in (TAG_HEADER, INDEX_KEYS_HEADER)]
    tag, index_keys = (None if text is None else text.encode() for text in columns)
    if len(headers) < len(pairs):  # Subscribers get them all, in their order [MQTT-3.3.2-18].
        notes[_PAIRS] = json.dumps(pairs)
    return packet.payload or b"", key, tag, pack_headers({**headers, _QOS: str(qos), **notes}), index_keys, now_ms


def message_of(name: str, row: Row) -> MqttMessage:
    value, _, tag, headers, index_keys, time_ms = row
    is_common = tag is None and index_keys is None and len(headers or b"") <= _CACHED_BYTES
    return MqttMessage(
        name, value or b"", time_ms, _cached_marks(headers) if is_common else _marks(headers, tag, index_keys)
    )


def _marks(packed: bytes | None, tag: bytes | None = None, index_keys: bytes | None = None) -> PublishProperties:
    try:
        headers = {name: text for name, text in unpack_headers(packed).items() if isinstance(text, str)}
        for name, column in ((TAG_HEADER, tag), (INDEX_KEYS_HEADER, index_keys)):
            if column is not None:
                headers[name] = column.decode(errors="replace")
        expiry_s = min(max(int(headers[_EXPIRY]), 0), 0xFFFFFFFF) if _EXPIRY in headers else None
        qos = range(3)[int(headers.get(_QOS, 2))]
        properties = _properties(headers)
        mqtt5.PublishPacket("trial", b"", **properties).write()
        return PublishProperties(qos, _RETAIN in headers, headers.get(ORIGIN), expiry_s, properties)
    except (ValueError, TypeError, AttributeError, IndexError, RecursionError):
        return PublishProperties()  # SQL can write anything as headers, and that must not stop the topic's subscribers.


_cached_marks = lru_cache(1024)(_marks)


def _properties(headers: dict[str, str]) -> dict[str, Any]:
    pairs = [pair for pair in headers.items() if not pair[0].startswith(PRIVATE_MARK)]
    if _PAIRS in headers:
        pairs = json.loads(headers[_PAIRS])
    correlation = base64.b64decode(headers[_CORRELATION])[:_MAX_TEXT_BYTES] if _CORRELATION in headers else None
    return {
        "user_properties": [(name, text) for name, text in pairs if _fits(name) and _fits(text)],
        "payload_format_indicator": int(_UTF8 in headers),
        "correlation_data": correlation,
        **{field: headers[header] for field, header in _TEXTS.items() if header in headers and _fits(headers[header])},
    }


def _fits(text: str) -> bool:
    return len(text.encode()) <= _MAX_TEXT_BYTES and "\0" not in text
