"""Finding the latest messages by ID, key, tag and time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from rsqldb_server.errors import HttpError
from rsqldb_server.http import models
from rsqldb_server.http.replies.topic_reply import frame_of
from rsqldb_storage import lookup
from rsqldb_storage.format.matching import has_tag, parse_tags
from rsqldb_storage.messages import Messages
from rsqldb_storage.protocol import TopicStore

_PAGE_OFFSETS = 4096
_MAX_BY_KEY = 100_000


class SearchQuery(NamedTuple):
    """What to search for."""

    message_id: str | None
    key: str | None
    tags: str | None
    since_ms: int | None
    until_ms: int | None
    limit: int


def search(store: TopicStore, name: str, wanted: SearchQuery, max_bytes: int) -> list[models.Message]:
    topic, frames, size_bytes = store.topic(name), [], 0
    for shard in range(topic.config.shards):
        left = wanted.limit
        for page in _candidates(store, name, shard, wanted):
            matches = _matching(page, wanted)
            matches = matches.slice(max(len(matches) - left, 0), len(matches))
            if (size_bytes := size_bytes + matches.size_bytes) > max_bytes:
                raise HttpError(413, f"these messages have more than {max_bytes:,} bytes; lower the limit")
            if len(matches):
                frames.append(frame_of(lookup.Found(topic, shard, matches)))
            if not (left := left - len(matches)):
                break
    if not frames:
        return []
    newest = pl.concat(frames).sort("time_ms", "offset", descending=True).head(wanted.limit)
    return [models.Message(**row) for row in newest.iter_rows(named=True)]


def pages_backwards(store: TopicStore, topic: str, shard: int, most: int, *, floor: int = 0) -> Iterator[Messages]:
    """Over the last `most` offsets. Within a page, messages are in their own order."""
    first_offset, end = store.bounds(topic, shard)
    floor, span = max(first_offset, end - most, floor), 128
    while end > floor:
        start = offset = max(end - span, floor)
        pages = []
        while offset < end:
            messages, offset = store.read(topic, shard, offset, end_offset=end)
            pages.append(messages)
        yield from (page for page in reversed(pages) if len(page))
        end, span = start, min(span * 2, _PAGE_OFFSETS)


def _candidates(store: TopicStore, name: str, shard: int, wanted: SearchQuery) -> Iterator[Messages]:
    if wanted.message_id is not None:
        found = lookup.by_id(store, wanted.message_id)
        if found.topic.name != name:
            raise HttpError(404, f"the message {wanted.message_id} is in another topic")
        keys = found.messages.keys
        if found.shard == shard and (wanted.key is None or (keys and keys.to_list() == [wanted.key.encode()])):
            yield found.messages
    elif wanted.key is not None:
        is_filtered = (wanted.tags, wanted.since_ms, wanted.until_ms) != (None, None, None)
        most = _MAX_BY_KEY if is_filtered else wanted.limit
        if len(messages := store.read_by_key(name, shard, wanted.key.encode(), max_messages=most)):
            yield messages
    else:
        floor = 0 if wanted.since_ms is None else store.offset_for_time(name, shard, wanted.since_ms)
        yield from pages_backwards(store, name, shard, 2**63, floor=floor)


def _matching(messages: Messages, wanted: SearchQuery) -> Messages:
    assert messages.times is not None
    keep = np.ones(len(messages), np.bool_)
    if wanted.since_ms is not None:
        keep &= messages.times >= wanted.since_ms
    if wanted.until_ms is not None:
        keep &= messages.times < wanted.until_ms
    if (tags := parse_tags(wanted.tags)) is not None:
        keep &= has_tag(messages, tags)
    return messages.filter(keep)
