"""Filters messages by tag or by key."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from rsqldb_storage.common.values import Mask
from rsqldb_storage.errors import SettingError
from rsqldb_storage.messages import Messages, Values


def parse_tags(expression: str | None) -> list[bytes] | None:
    """The tags of a filter such as `a || b`. None for no filter, which `*` and an empty one also mean."""
    if expression is None or expression.strip() in ("", "*"):
        return None
    tags = [tag.strip() for tag in expression.split("||")]
    if any(tag in ("", "*") or "|" in tag for tag in tags):
        raise SettingError(f"a tag filter is '*' or tags with || between them, such as 'a || b', not {expression!r}")
    return [tag.encode() for tag in tags]


def has_tag(messages: Messages, tags: list[bytes]) -> Mask:
    found = np.zeros(len(messages), np.bool_)
    if messages.tags is not None:
        for tag in tags:
            found |= messages.tags.equals(tag)
    return found


def has_key(messages: Messages, key: bytes) -> Mask:
    """Which messages have `key` as their key or as an index key."""
    found = np.zeros(len(messages), np.bool_) if messages.keys is None else messages.keys.equals(key)
    if messages.index_keys is not None and key:
        each = Values.from_lines(messages.index_keys.data)
        found[messages.index_keys.offsets.searchsorted(each.offsets[:-1][each.equals(key)], "right") - 1] = True
    return found


def key_hashes(messages: Messages) -> NDArray[np.uint64]:
    """The hashes of all that `has_key` could find, in no order and with repeats."""
    parts = [np.zeros(0, np.uint64)]
    if messages.keys is not None:
        parts.append(messages.keys.hashes()[~messages.keys.is_missing()])
    if messages.index_keys is not None:
        each = Values.from_lines(messages.index_keys.data)
        parts.append(each.hashes()[each.lengths() > 0])
    return np.concatenate(parts)
