"""Kafka, through confluent-kafka as its own documents use it."""

from functools import cached_property

from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    IsolationLevel,
    KafkaError,
    KafkaException,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, NewPartitions, NewTopic, OffsetSpec

from tests.brokers.ends import End, Note
from tests.server.protocols.kafka.clients import once_ready
from tests.server.serving import until


class OfficialEnd(End):
    def settings(self, **more):
        named = {name.replace("_", "."): value for name, value in more.items()}
        return {"bootstrap.servers": self.broker.address, "log_level": 0, **named}

    @cached_property
    def admin(self):
        return AdminClient(self.settings(allow_auto_create_topics=False))

    def create(self, topic, shards, **settings):
        self.admin.create_topics([NewTopic(topic, shards, config=settings)])[topic].result(60)
        until(lambda: self.served_shards(topic) == shards)

    def grow(self, topic, shards):
        self.admin.create_partitions([NewPartitions(topic, shards)])[topic].result(60)
        until(lambda: self.served_shards(topic) == shards)

    def served_shards(self, topic):
        """A broker names a partition before it serves it. One that refuses a first batch may store the second."""
        try:
            return self.shards(topic) and len(self.ends(topic, IsolationLevel.READ_UNCOMMITTED))
        except KafkaException:
            return 0

    def shards(self, topic):
        return len(self.admin.list_topics(topic, 60).topics[topic].partitions)

    def send(self, topic, notes, compression="zstd"):
        settings = self.settings(partitioner="murmur2_random", compression_type=compression, enable_idempotence=True)
        producer, errors = Producer(settings | {"on_delivery": lambda fault, _: errors.append(fault)}), []
        producer.list_topics(topic, 60)
        for note in notes:
            headers = (note.headers or {}) | ({"rsqldb.tag": note.tag} if note.tag else {})
            producer.produce(topic, note.value, note.key, -1 if note.shard is None else note.shard, headers=headers)
        producer.flush(60)
        assert errors == [None] * len(notes)

    def ends(self, topic, isolation):
        asked = {TopicPartition(topic, shard): OffsetSpec.latest() for shard in range(self.shards(topic))}
        answers = self.admin.list_offsets(asked, isolation_level=isolation)
        return [answers[place].result(60).offset for place in asked]

    def receive(self, topic):
        """A commit is answered before the partitions hear of it, so this waits until no transaction is open."""
        until(
            lambda: self.ends(topic, IsolationLevel.READ_COMMITTED) == self.ends(topic, IsolationLevel.READ_UNCOMMITTED)
        )
        consumer = Consumer(
            self.settings(group_id="end", enable_auto_commit=False, enable_partition_eof=True, fetch_wait_max_ms=10)
        )
        unfinished, notes = set(range(self.shards(topic))), []
        consumer.list_topics(topic, 60)
        consumer.assign([TopicPartition(topic, shard, OFFSET_BEGINNING) for shard in unfinished])
        while unfinished:
            record = consumer.poll(60)
            if record.error():
                assert record.error().code() == KafkaError._PARTITION_EOF, record.error()
                unfinished.discard(record.partition())
                continue
            headers = {name: value.decode() for name, value in record.headers() or ()}
            tag = headers.pop("rsqldb.tag", None)
            notes.append(Note(record.value(), record.key(), tag, headers or None, record.partition()))
        consumer.close()
        return sorted(notes, key=lambda note: note.shard)

    def lag(self, group, topic):
        consumer = Consumer(self.settings(group_id=group, enable_auto_commit=False))
        asked = [TopicPartition(topic, shard) for shard in range(self.shards(topic))]
        places = once_ready(lambda: consumer.committed(asked, 60))
        lag = sum(consumer.get_watermark_offsets(place, 60)[1] - max(place.offset, 0) for place in places)
        consumer.close()
        return lag
