"""RocketMQ, through its Java client and admin library in one process that lasts until the tests end."""

import json
import subprocess
from base64 import b64decode, b64encode
from functools import cache, cached_property
from pathlib import Path

from tests.brokers.ends import End, Note
from tests.server.serving import until
from tools.brokers import java


@cache
def java_client(broker):
    source = Path(__file__).with_name("RocketMQJava.java")
    command = java.command("rocketmq", source.stem, broker.address, broker.broker_address, sources=[source])
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8")


class OfficialEnd(End):
    def ask(self, do, topic, **more):
        client = java_client(self.broker)
        print(json.dumps({"do": do, "topic": topic, **more}), file=client.stdin, flush=True)
        line = next(line for line in client.stdout if line.startswith(("answer ", "failure ")))
        assert line.startswith("answer "), line
        return json.loads(line.removeprefix("answer "))

    def create(self, topic, shards):
        self.ask("shape", topic, shards=shards)
        until(lambda: self.ask("count", topic) == shards)

    grow = create

    def send(self, topic, notes):
        def plain(note):
            texts = {"value": b64encode(note.value).decode(), "key": note.key and note.key.decode()}
            return note._asdict() | texts | {"headers": note.headers or {}}

        self.ask("send", topic, notes=list(map(plain, notes)))

    def receive(self, topic):
        self.send(self._barrier, [Note(b"x")])
        return [
            Note(value and b64decode(value), key and key.encode(), tag, users_headers(headers), shard)
            for value, key, tag, headers, shard in self.ask("receive", topic)
        ]

    @cached_property
    def _barrier(self):
        """The broker builds all queues from one log: once a message here can be read, so can all that came before."""
        self.create("barrier", 1)
        return "barrier"

    def lag(self, group, topic):
        return self.ask("lag", topic, group=group)


def users_headers(properties):
    return {name: value for name, value in properties.items() if not name.startswith("RSQLDB_")} or None
