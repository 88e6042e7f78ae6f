"""`rsqldb produce`: appends lines to a topic as messages, a block at a time."""

import codecs
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from io import BufferedReader
from typing import TYPE_CHECKING

import numpy as np

from rsqldb.catalog import topics
from rsqldb.catalog.primary_keys import stored_keyed_table
from rsqldb.common.serde import from_plain
from rsqldb_cli import stores
from rsqldb_cli.output import terminal
from rsqldb_cli.stores import AnyStore
from rsqldb_storage.errors import Error
from rsqldb_storage.messages import Messages, Values
from rsqldb_storage.protocol import DatabaseStore

if TYPE_CHECKING:
    from rsqldb.sql.ir.relations import Table

_BLOCK_BYTES = 8 << 20
_PIPE_BYTES = 1 << 20
_TRANSACTION_BYTES = 8 << 20
_PRODUCER = "rsqldb-produce"


@dataclass(frozen=True)
class MessageAttributes:
    """The key, tag and other attributes that each message gets beside its value."""

    key: str | None
    key_field: str | None
    key_separator: str | None
    tag: str | None
    shard: int | None
    due_ms: int | None
    index_fields: tuple[str, ...]
    key_table: "Table | None" = None
    """The table whose primary key gives the keys, where no option does."""


class _BadLine(Exception):
    def __init__(self, index: int, reason: str) -> None:
        self.index, self.reason = index, reason


def produce(store: AnyStore, topic: str, file: BufferedReader, marks: MessageAttributes, print_offsets: bool) -> None:
    topics.check_name(topic)
    limit_bytes = store.create_topic(topic, exist_ok=True).config.max_message_bytes
    stores.chosen_shards(store, topic, marks.shard)
    marks = _with_key_table(store, topic, marks)
    size_bytes, done_bytes, count = os.fstat(file.fileno()).st_size, 0, 0
    # A file is flushed once, at its end. A pipe's writer may be watching, so its blocks follow the topic's flush
    # policy.
    flush = False if size_bytes and not print_offsets else None
    terminal.stop_on_signals()
    try:
        with terminal.working(f"producing to {topic}", lambda: (done_bytes, size_bytes, f"{count:,} messages")):
            for lines in _blocks(file, limit_bytes):
                messages, bad = _good_start(store, topic, lines, marks, limit_bytes)
                written = _write(store, topic, messages, marks, flush) if len(messages) else {}
                count, done_bytes = count + len(messages), done_bytes + len(lines.data)
                if print_offsets:
                    terminal.write("".join(f"{at}\t{o[0]}\t{o[-1]}\n" for at, o in sorted(written.items())).encode())
                if bad:
                    raise Error(f"{file.name}, line {count + 1}: {bad.reason}")
    finally:
        store.flush([topic])
        terminal.say(f"produced {count:,} message{'' if count == 1 else 's'} to {topic}")


def prepare(store: AnyStore, topic: str, file: BufferedReader, marks: MessageAttributes) -> None:
    """Stores all the lines as one transaction, or none of them."""
    topics.check_name(topic)
    limit_bytes = store.create_topic(topic, exist_ok=True).config.max_message_bytes
    marks = _with_key_table(store, topic, marks)
    parts, count, size_bytes = [], 0, 0
    for lines in _blocks(file, limit_bytes):
        messages, bad = _good_start(store, topic, lines, marks, limit_bytes)
        count, size_bytes = count + len(messages), size_bytes + messages.size_bytes
        if bad:
            raise Error(f"{file.name}, line {count + 1}: {bad.reason}")
        if size_bytes > _TRANSACTION_BYTES:
            raise Error(f"{file.name} is over the {_TRANSACTION_BYTES >> 20} MiB that one transaction may have")
        parts.append(messages)
    transaction_id = store.pending.prepare(topic, Messages.concat(parts), _PRODUCER, shard=marks.shard)
    terminal.write(f"{transaction_id}\n".encode())


def _with_key_table(store: AnyStore, topic: str, marks: MessageAttributes) -> MessageAttributes:
    if marks.key is not None or marks.key_field or marks.key_separator:
        return marks
    if isinstance(store, DatabaseStore):
        return replace(marks, key_table=stored_keyed_table(topic, store))
    if (plain := store.call("keyed_table", topic=topic)) is None:
        return marks
    from rsqldb.catalog.catalog import STORED_CLASSES

    return replace(marks, key_table=from_plain(plain, STORED_CLASSES))


def _write(
    store: AnyStore, topic: str, messages: Messages, marks: MessageAttributes, flush: bool | None
) -> dict[int, range]:
    if marks.due_ms is None:
        return store.write(topic, messages, shard=marks.shard, flush=flush)
    store.pending.delay(topic, messages, marks.due_ms, shard=marks.shard)
    return {}


def _blocks(file: BufferedReader, limit_bytes: int) -> Iterator[Values]:
    """Yields whole lines as soon as they arrive. A line past the limit is cut short, to be refused later."""
    rest = file.readline(len(codecs.BOM_UTF8)).removeprefix(codecs.BOM_UTF8)
    if rest.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise Error(f"{file.name} is UTF-16; save it as UTF-8")
    more = True
    while more:
        block = b"" if rest.endswith(b"\n") else file.read1(_BLOCK_BYTES if file.seekable() else _PIPE_BYTES)
        more = bool(block) or rest.endswith(b"\n")
        data = rest + block
        end = data.rfind(b"\n") + 1
        if not more or len(data) - end > limit_bytes + 1:
            end = len(data)
        data, rest = data[:end], data[end:]
        if data:
            yield Values.from_lines(data.replace(b"\r\n", b"\n") if b"\r" in data else data)


def _good_start(
    store: AnyStore, topic: str, lines: Values, marks: MessageAttributes, limit_bytes: int
) -> tuple[Messages, _BadLine | None]:
    """The messages of the lines before the first bad one."""
    try:
        if len(long := np.flatnonzero(lines.lengths() > limit_bytes)):
            raise _BadLine(int(long[0]), f"it is longer than the {limit_bytes:,} bytes that {topic} allows a message")
        return _indexed(store, topic, _messages(store, topic, lines, marks), marks.index_fields), None
    except _BadLine as bad:
        messages, earlier = _good_start(store, topic, lines.slice(0, bad.index), marks, limit_bytes)
        return messages, earlier or bad


def _messages(store: AnyStore, topic: str, lines: Values, marks: MessageAttributes) -> Messages:
    tags = None if marks.tag is None else Values.repeat(os.fsencode(marks.tag), len(lines))
    if marks.key_separator and len(lines):
        return Messages(*_split(lines, marks.key_separator), tags)
    if marks.key_field and len(lines):
        from rsqldb.client.producer import Destination

        keys = Destination(store, topic).keys(lines, (marks.key_field,))
        if keyless := int(np.count_nonzero(keys.is_missing() & (lines.lengths() > 0))):
            terminal.say(f"warning: no key for {keyless:,} of the lines, which lack the JSON field {marks.key_field}")
        return Messages(lines, keys, tags)
    if marks.key_table and len(lines):
        from rsqldb.client.producer import Destination

        return Messages(
            lines, Destination(store, topic, marks.key_table).keys(lines, marks.key_table.primary_key), tags
        )
    return Messages(lines, None if marks.key is None else Values.repeat(os.fsencode(marks.key), len(lines)), tags)


def _indexed(store: AnyStore, topic: str, messages: Messages, fields: tuple[str, ...]) -> Messages:
    if not fields or not len(messages):
        return messages
    import pyarrow.compute as pc

    from rsqldb.client.producer import Destination

    columns = [Destination(store, topic).keys(messages.values, (field,)).to_arrow() for field in fields]
    newline = Values.from_list([b"\n"]).to_arrow()[0]
    joined = pc.binary_join_element_wise(*columns, newline, null_handling="replace")
    return replace(messages, index_keys=Values.from_arrow(joined))


def _split(lines: Values, separator: str) -> tuple[Values, Values]:
    """Values and keys. An empty value or key is a missing one."""
    import pyarrow.compute as pc

    pairs = pc.split_pattern(lines.to_arrow(), os.fsencode(separator.replace(r"\t", "\t")), max_splits=1)
    if len(whole := np.flatnonzero(pc.list_value_length(pairs).to_numpy() < 2)):
        raise _BadLine(int(whole[0]), f"it has no '{separator}' between key and value")
    keys, values = (Values.from_arrow(pc.list_element(pairs, place)) for place in (0, 1))
    return _empty_as_missing(values), _empty_as_missing(keys)


def _empty_as_missing(column: Values) -> Values:
    return Values(column.data, column.offsets, column.lengths() == 0)
