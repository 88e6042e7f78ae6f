"""`rsqldb consume`: prints a topic's messages as lines, a page at a time."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, cast

from rsqldb.catalog.primary_keys import CATALOG_TOPIC
from rsqldb.common.metadata_table import MetadataTable, latest_values
from rsqldb_cli import stores
from rsqldb_cli.output import terminal
from rsqldb_cli.stores import AnyStore
from rsqldb_storage.messages import Messages, Values
from rsqldb_storage.protocol import DatabaseStore


@dataclass(frozen=True)
class MessageFilter:
    """Which messages to print."""

    offset: int | None
    since: str | None
    group: str | None
    shard: int | None
    key: str | None
    tag: str | None
    limit: int | None


class Shown(NamedTuple):
    """What to print beside each value."""

    offsets: bool
    keys: bool
    tags: bool


def consume(store: AnyStore, topic: str, choice: MessageFilter, shown: Shown, follow: bool) -> None:
    terminal.stop_on_signals()
    left, topic = choice.limit, topic if store.has_topic(topic) else _view_topic(store, topic) or topic
    try:
        for shard, messages, next_offset in _pages(store, topic, choice, follow):
            if choice.key is not None:
                keys = messages.keys or Values.repeat(None, len(messages))
                messages = messages.filter(keys.equals(os.fsencode(choice.key)))
            if left is not None and len(messages) > left and messages.offsets is not None:
                next_offset, messages = int(messages.offsets[left]), messages.slice(0, left)
            terminal.write(_lines(messages, shard, shown).data.data)
            if choice.group:
                store.commit_offsets(choice.group, topic, {shard: next_offset})
            if left is not None and not (left := left - len(messages)):
                return
    except KeyboardInterrupt:
        if not follow:
            raise


def _view_topic(store: AnyStore, name: str) -> str | None:
    if not isinstance(store, DatabaseStore):
        return cast(str | None, store.call("view_topic", name=name))
    stored = latest_values(store, CATALOG_TOPIC) if store.has_topic(CATALOG_TOPIC) else {}
    if not stored.get(name.casefold()):
        return None
    from rsqldb.catalog.catalog import STORED_CLASSES, CatalogEntry  # It loads Polars.
    from rsqldb.catalog.view_topics import view_topic

    return view_topic(name, MetadataTable[CatalogEntry](store, CATALOG_TOPIC, STORED_CLASSES).records)


def _pages(store: AnyStore, topic: str, choice: MessageFilter, follow: bool) -> Iterator[tuple[int, Messages, int]]:
    offsets: dict[int, int] = {}
    with store.watch([topic]) as watch:
        while True:
            for shard in stores.chosen_shards(store, topic, choice.shard):
                offset = offsets[shard] if shard in offsets else _start(store, topic, shard, choice)
                end = store.bounds(topic, shard).next_offset
                while offset < end:
                    messages, offset = store.read(topic, shard, offset, end_offset=end, tags=choice.tag)
                    yield shard, messages, offset
                offsets[shard] = offset
            if not follow:
                return
            watch.wait()


def _start(store: AnyStore, topic: str, shard: int, choice: MessageFilter) -> int:
    if choice.offset is not None:
        return choice.offset
    if choice.since is not None:
        return store.offset_for_time(topic, shard, stores.milliseconds("--since", choice.since))
    first_offset = store.bounds(topic, shard).first_offset
    return store.committed_offsets(topic, shard).get(choice.group, first_offset) if choice.group else first_offset


def _lines(messages: Messages, shard: int, shown: Shown) -> Values:
    if not any(shown) or not len(messages):
        return messages.values
    import pyarrow as pa
    import pyarrow.compute as pc

    def constant(text: str) -> object:
        return pa.scalar(text.encode(), pa.large_binary())

    fields = [constant(str(shard)), pa.array(messages.offsets).cast(pa.string()).cast(pa.large_binary())]
    fields = fields if shown.offsets else []
    for wanted, column in ((shown.keys, messages.keys), (shown.tags, messages.tags), (True, messages.values)):
        if wanted:
            fields.append(constant("") if column is None else column.to_arrow())
    return Values.from_arrow(pc.binary_join_element_wise(*fields, constant("\t"), null_handling="replace"))
