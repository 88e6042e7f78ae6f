"""The other end of a topic: a real broker, written and read with its official client.

`NAME_end.py` has a subclass named `OfficialEnd` for each broker, and the tests of this folder run on all of them.
"""

import json
import secrets
from typing import NamedTuple

from rsqldb_storage.brokers.address import BrokerAddress
from rsqldb_storage.brokers.store import BrokerStore


class Note(NamedTuple):
    """A message. Without a `shard`, the client chooses one by its own rule."""

    value: bytes | None
    key: bytes | None = None
    tag: str | None = None
    headers: dict[str, str] | None = None
    shard: int | None = None


class End:
    def __init__(self, broker):
        self.broker = broker

    @property
    def options(self):
        """What a table needs besides the address, such as a token. On a busy machine, a JVM can rest for seconds."""
        return {"timeout": "30 s"}

    def create(self, topic, shards):
        raise NotImplementedError

    def grow(self, topic, shards):
        raise NotImplementedError

    def send(self, topic, notes):
        """In order within a shard, and batched or compressed if the client can."""
        raise NotImplementedError

    def receive(self, topic):
        """All that is committed, each with its shard, in order within it. Headers are None where there are none."""
        raise NotImplementedError

    def lag(self, group, topic):
        """How many messages the broker's own tools say that the group has left to read."""
        raise NotImplementedError

    @property
    def url(self):
        return f"{self.broker.name}://{self.broker.address}"

    @property
    def target(self):
        bare = BrokerAddress.of_url(self.url)
        return BrokerAddress(bare.kind, {**bare.options, **self.options})

    def store(self, **options):
        return BrokerStore(BrokerAddress(self.target.kind, {**self.target.options, **options}))

    def topic(self, shards=1):
        """A new one."""
        name = f"t_{secrets.token_hex(4)}"
        self.create(name, shards)
        return name

    def table_options(self, topic, **more):
        """The inside of a WITH clause."""
        options = {"connector": self.broker.name, "topic": topic, **self.target.options, **more}
        return ", ".join(f"'{key}' = '{value}'" for key, value in options.items())

    def config(self, **more):
        """The text of a config file that puts a whole database on the broker, in a namespace of its own."""
        options = {**self.options, "namespace": secrets.token_hex(4), **more}
        lines = "".join(f'"{key}" = {json.dumps(str(value))}\n' for key, value in options.items())
        return f'[message_storage]\nbroker = "{self.url}"\n[message_storage.{self.broker.name}]\n{lines}'

    def send_rows(self, topic, rows, shards=1):
        self.send(topic, [Note(json.dumps(row).encode(), shard=at % shards) for at, row in enumerate(rows)])

    def rows(self, topic):
        return [tuple(json.loads(note.value).values()) for note in self.receive(topic)]
