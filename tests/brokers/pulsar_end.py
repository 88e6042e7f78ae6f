"""Pulsar, through pulsar-client's public API and the REST API of pulsar-admin."""

import os
from contextlib import closing

import pulsar

from tests.brokers.ends import End, Note


class OfficialEnd(End):
    @property
    def options(self):
        return super().options | {"admin-url": self.broker.admin_url}

    def client(self):
        return closing(pulsar.Client(self.url, logger=pulsar.FileLogger(pulsar.LoggerLevel.Error, os.devnull)))

    def admin(self, method, path, body=None):
        return self.broker.admin(method, f"persistent/public/default/{path}", body)

    def create(self, topic, shards):
        self.admin("PUT", f"{topic}/partitions", shards)

    def grow(self, topic, shards):
        self.admin("POST", f"{topic}/partitions", shards)

    def send(self, topic, notes, compression="ZSTD"):
        results = []
        with self.client() as client:
            for shard in dict.fromkeys(note.shard for note in notes):
                producer = client.create_producer(
                    topic if shard is None else f"{topic}-partition-{shard}",
                    compression_type=getattr(pulsar.CompressionType, compression),
                    batching_enabled=True,
                    batching_max_messages=64,
                    block_if_queue_full=True,
                )
                for note in (note for note in notes if note.shard == shard):
                    properties = (note.headers or {}) | ({"rsqldb.tag": note.tag} if note.tag else {})
                    key = note.key and note.key.decode()
                    producer.send_async(note.value, lambda result, _: results.append(result), properties, key)
                producer.flush()
        assert results == [pulsar.Result.Ok] * len(notes)

    def receive(self, topic):
        notes = []
        with self.client() as client:
            for shard, partition in enumerate(client.get_topic_partitions(topic)):
                reader = client.create_reader(partition, pulsar.MessageId.earliest)
                while reader.has_message_available():
                    message = reader.read_next(60_000)
                    headers = message.properties()
                    tag = headers.pop("rsqldb.tag", None)
                    value = None if message.has_null_value() else message.data()
                    notes.append(Note(value, message.partition_key().encode() or None, tag, headers or None, shard))
        return notes

    def lag(self, group, topic):
        return self.admin("GET", f"{topic}/partitioned-stats?getPreciseBacklog=true")["subscriptions"][group][
            "msgBacklog"
        ]
