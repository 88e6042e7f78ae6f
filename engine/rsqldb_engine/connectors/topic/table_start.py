"""Where in its topic the rows of a `CREATE TABLE AS` begin. Older messages stay in the topic, and are not its rows.

The offsets are known only when the statement runs, by which time later statements have been planned. So the table
holds a token, and the offsets are the one message of an internal topic of that name. With no such topic, all count.
"""

import msgpack

from rsqldb_engine.core.errors import JobError
from rsqldb_engine.core.topic_names import internal_topic
from rsqldb_storage.messages import Messages
from rsqldb_storage.protocol import JobStore

VERSION = 1


def start_topic(token: str) -> str:
    return internal_topic("start", token)


def start_at_end(store: JobStore, topic: str, token: str) -> None:
    if store.has_topic(topic) and any(ends := [end for _, end in store.shard_bounds(topic)]):
        store.flush([topic])
        store.create_topic(start_topic(token), exist_ok=True)
        store.write(
            start_topic(token), Messages.of([msgpack.packb((VERSION, store.topic(topic).id, ends))]), flush=True
        )


def first_offsets(store: JobStore, topic: str, token: str) -> dict[int, int]:
    """By shard."""
    if not (store.has_topic(start_topic(token)) and store.has_topic(topic)):
        return {}
    version, *fields = msgpack.unpackb(store.read(start_topic(token), 0, 0).messages.values[0])
    if version > VERSION:
        raise JobError(f"the start of {topic} was stored by a newer release, in format {version}")
    topic_id, ends = fields
    return dict(enumerate(ends)) if topic_id == store.topic(topic).id else {}
