"""MQTT topic names within our topics: `sensors/17/temp` is a message of the topic `sensors` with that name as
its key.
"""

import re
from dataclasses import replace

import polars as pl

from rsqldb_engine.connectors.protocols import RawBatch
from rsqldb_engine.formats.text.spans import readable
from rsqldb_storage.messages import Messages

WILDCARDS = ("+", "#")


def root_of(name: str) -> str:
    """The topic that holds a name: its first level, with any slash before that."""
    end = name.find("/", 1)
    return name if end < 0 else name[:end]


def is_filter(name: str) -> bool:
    return any(level in WILDCARDS for level in name.split("/"))


def is_well_formed(topic_filter: str) -> bool:
    """A wildcard is a whole level, and `#` the last."""
    mixed = any(level not in WILDCARDS and ("+" in level or "#" in level) for level in topic_filter.split("/"))
    return bool(topic_filter) and not mixed and "#" not in topic_filter[:-1] and "\0" not in topic_filter


def names_of(topic: str, messages: Messages) -> pl.Series:
    """Each message's key where that is a name within the topic, and otherwise the topic's own name."""
    if messages.keys is None:
        return pl.repeat(topic, len(messages), eager=True)
    key = pl.lit(readable(messages.keys))
    is_name = key.str.starts_with(f"{topic}/") & ~key.str.contains(r"[+#\x00]")
    return pl.select(pl.when(is_name).then(key).otherwise(pl.lit(topic))).to_series()


def matching(piece: RawBatch, topic_filter: str) -> RawBatch:
    """The piece, less the messages whose names the filter does not match."""
    messages: Messages = piece.payload
    matches = names_of(root_of(topic_filter), messages).str.contains(_pattern(topic_filter))
    kept = messages.filter(matches.to_numpy())
    return replace(piece, count=len(kept), size_bytes=kept.size_bytes, payload=kept)


def _pattern(topic_filter: str) -> str:
    levels = topic_filter.removesuffix("/#").split("/")
    spelled = ("[^/]*" if level == "+" else re.sub(r"[\\.*?()|\[\]{}^$+]", r"\\\g<0>", level) for level in levels)
    return f"(?s)^{'/'.join(spelled)}{'(/.*)?' if topic_filter.endswith('/#') else ''}$"
