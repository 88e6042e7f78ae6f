"""The JSON of bodies, as fastjson writes it: the key of a map may be a bare number or a whole object.

A number as a key is read as its text. An object as a key is read, and written, as a `Key`.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from rsqldb_storage.codecs.rocketmq.codes import MalformedError

_STRING = r'"(?:[^"\\]++|\\.)*+"'
_FLAT_OBJECT = rf'\{{(?:[^{{}}"]++|{_STRING})*+\}}'
# Strings and numbers match whether or not they are keys, so that the search never starts again inside one.
_TOKEN = re.compile(rf'"(?:[^"\\]++|\\.)*+"?|(-?\d++|{_FLAT_OBJECT}(?=\s*+:))(\s*+:)?', re.DOTALL)
_OBJECT_MARK = "\0"


class Key(NamedTuple):
    """A queue, which is the only kind of object that the protocol uses as a key."""

    topic: str
    broker_name: str
    queue_id: int

    @staticmethod
    def of(fields: Any) -> Key:
        match fields:
            case {"topic": str(topic), "brokerName": str(broker_name), "queueId": int(queue_id)}:
                return Key(topic, broker_name, queue_id)
        raise MalformedError("a queue in a RocketMQ body needs a topic, a brokerName and a queueId")

    def as_object(self) -> dict[str, Any]:
        return {"brokerName": self.broker_name, "queueId": self.queue_id, "topic": self.topic}


def loads(body: bytes) -> dict[Any, Any]:
    try:
        value = json.loads(_TOKEN.sub(_quote_key, body.decode()), object_pairs_hook=_to_dict, strict=False)
    except (ValueError, RecursionError) as error:
        raise MalformedError(f"the body of a RocketMQ frame is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise MalformedError("the body of a RocketMQ frame is not a JSON object")
    return value


def dumps(value: Mapping[Any, Any]) -> bytes:
    """A key may be text, a number or a `Key`."""
    return _text(value).encode()


def _quote_key(token: re.Match[str]) -> str:
    key, colon = token.groups()
    if colon is None:
        return token[0]
    return json.dumps(_OBJECT_MARK + key if key[0] == "{" else key) + ":"


def _to_dict(pairs: list[tuple[str, Any]]) -> dict[Any, Any]:
    return {Key.of(json.loads(key[1:])) if key.startswith(_OBJECT_MARK) else key: value for key, value in pairs}


def _text(value: Any) -> str:
    if isinstance(value, Key):
        value = value.as_object()
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{_text(key)}:{_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_text, value)) + "]"
    return json.dumps(value)
