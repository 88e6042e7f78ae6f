"""The private encoding between our own client and server: messages and topics as msgpack values."""

from dataclasses import asdict
from typing import Any

import numpy as np

from rsqldb_storage.common.values import NEWLINE
from rsqldb_storage.errors import SettingError
from rsqldb_storage.local.topic_registry import Topic
from rsqldb_storage.messages import Messages, Values
from rsqldb_storage.settings import TopicConfig

MEDIA_TYPE = "application/vnd.rsqldb.v1+msgpack"
FOLDER_HEADER = "rsqldb-working-folder"
"""Heeded only at a data folder's socket."""
UNTOUCHED_HEADER = "rsqldb-untouched"
"""On a refusal that came before anything was done."""

_INTEGER = np.dtype("<i8")


def topic_to_plain(topic: Topic) -> list[Any]:
    return [topic.name, topic.id, asdict(topic.config)]


def topic_from_plain(plain: list[Any]) -> Topic:
    return Topic(plain[0], plain[1], TopicConfig(**plain[2]), "")


def messages_to_plain(messages: Messages) -> list[Any]:
    def column(values: Values) -> list[Any]:
        missing = None if values.missing is None else values.missing.tobytes()
        return [np.ascontiguousarray(values.data).data, values.offsets.astype(_INTEGER).tobytes(), missing]

    texts = [None if values is None else column(values) for values in messages.text_columns]
    numbers = [None if each is None else each.astype(_INTEGER).tobytes() for each in (messages.times, messages.offsets)]
    return [*texts, *numbers]


def messages_from_plain(plain: list[Any]) -> Messages:
    """The store trusts the buffers that it is given, so they are checked here."""
    try:
        keys, tags, headers, index_keys = (None if column is None else _values(*column) for column in plain[1:5])
        times, offsets = (None if column is None else np.frombuffer(column, _INTEGER) for column in plain[5:])
        return Messages(_values(*plain[0]), keys, tags, headers, index_keys, times, offsets)
    except (TypeError, ValueError, IndexError):
        raise SettingError("this batch of messages is malformed") from None


def _values(data: bytes, offsets: bytes, missing: bytes | None) -> Values:
    gone = None if missing is None else np.frombuffer(missing, np.uint8) != 0
    values = Values(np.frombuffer(data, np.uint8), np.frombuffer(offsets, _INTEGER), gone)
    ends = values.offsets
    in_order = ends[0] == 0 and ends[-1] == len(data) and (ends[1:] > ends[:-1]).all()
    if not in_order or (values.data[ends[1:] - 1] != NEWLINE).any():
        raise ValueError
    if gone is not None and (len(gone) != len(values) or values.lengths()[gone].any()):
        raise ValueError
    return values
