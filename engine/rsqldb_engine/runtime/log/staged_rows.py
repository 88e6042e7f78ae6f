"""The topic in which a changed or rewound job sets its output aside until it has caught up.

Its first message names the sinks that are staged, and the job's generation. Each later one holds some rows of one write
for one sink, as an Arrow stream. While the topic exists, those sinks get nothing; see `output.staging`.
"""

from collections.abc import Iterator, Sequence

import polars as pl

from rsqldb_engine.core.topic_names import internal_topic
from rsqldb_engine.runtime.log.step_log import pack, unpack
from rsqldb_storage.messages import Messages
from rsqldb_storage.protocol import JobStore
from rsqldb_storage.settings import MAX_MESSAGE_BYTES, TopicConfig

_MESSAGE_BYTES = 256 << 10


def staging_topic(job: str) -> str:
    return internal_topic("staged", job)


def previous_topic(job: str) -> str:
    """It has, in the same form, what the job wrote before its change to the sinks that cannot tell."""
    return internal_topic("previous", job)


def create_previous(store: JobStore, job: str) -> str:
    """One that an unfinished change has left still holds."""
    store.create_topic(previous_topic(job), TopicConfig(max_message_bytes=MAX_MESSAGE_BYTES), exist_ok=True)
    return previous_topic(job)


def begin(store: JobStore, job: str, generation: int, sinks: Sequence[int]) -> None:
    """Stage these sinks, by rank, from nothing. It has no effect until the job is in that generation."""
    discard(store, job)
    if sinks:
        store.create_topic(staging_topic(job), TopicConfig(max_message_bytes=MAX_MESSAGE_BYTES))
        store.write(staging_topic(job), Messages.of([pack("staging", (generation, sinks))]), flush=True)


def discard(store: JobStore, job: str) -> None:
    store.drop_topic(staging_topic(job), missing_ok=True)


def staged_sinks(store: JobStore, job: str, generation: int) -> tuple[int, ...]:
    topic = staging_topic(job)
    if not store.has_topic(topic) or not (first := store.read(topic, 0, 0, max_messages=1).messages):
        return ()
    _, (staged_generation, sinks) = unpack(first.values[0] or b"", job)
    return tuple(sinks) if staged_generation == generation else ()


def to_messages(sink: int, sequence: int, rows: pl.DataFrame) -> Messages:
    height = max(int(rows.height * _MESSAGE_BYTES / max(rows.estimated_size(), 1)), 1)
    streams = (part.write_ipc_stream(None, compat_level=pl.CompatLevel.oldest()) for part in rows.iter_slices(height))
    return Messages.of([pack("rows", (sink, sequence, stream.getvalue())) for stream in streams])


def read(store: JobStore, topic: str, sink: int) -> Iterator[tuple[int, pl.DataFrame]]:
    """One sink's rows, in order, each part with the sequence number of its write."""
    offset, end = store.bounds(topic, 0) if store.has_topic(topic) else (0, 0)
    while offset < end:
        messages, offset = store.read(topic, 0, offset, end_offset=end)
        for kind, content in (unpack(value or b"", topic) for value in messages.values.to_list()):
            if kind == "rows" and content[0] == sink:
                yield content[1], pl.read_ipc_stream(content[2])
