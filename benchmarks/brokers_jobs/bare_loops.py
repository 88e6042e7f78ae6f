"""Copies a topic with nothing but a broker's client. usage: bare_loops.py BROKER ADDRESS SOURCE SINK SHARDS COUNT"""

import sys


def on_kafka(address: str, source: str, sink: str, shards: int, count: int) -> None:
    from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

    consumer = Consumer({"bootstrap.servers": address, "group.id": "bare", "fetch.queue.backoff.ms": 10})
    consumer.assign([TopicPartition(source, shard, OFFSET_BEGINNING) for shard in range(shards)])
    producer = Producer({"bootstrap.servers": address, "enable.idempotence": True, "queue.buffering.max.messages": 0})
    while count:
        records = consumer.consume(min(count, 5000), 1)
        for record in records:
            if record.error():
                sys.exit(str(record.error()))
            producer.produce(sink, record.value(), record.key())
        producer.poll(0)
        count -= len(records)
    producer.flush()


def on_pulsar(address: str, source: str, sink: str, shards: int, count: int) -> None:
    import pulsar

    client = pulsar.Client(f"pulsar://{address}")
    consumer = client.subscribe(
        source,
        "bare",
        initial_position=pulsar.InitialPosition.Earliest,
        receiver_queue_size=5000,
        batch_receive_policy=pulsar.ConsumerBatchReceivePolicy(2000, -1, 10),
    )
    producer = client.create_producer(
        sink, batching_enabled=True, block_if_queue_full=True, max_pending_messages=50_000
    )
    while count:
        records = consumer.batch_receive()
        for record in records:
            producer.send_async(record.data(), None)
        count -= len(records)
    producer.flush()
    client.close()


def on_rocketmq(address: str, source: str, sink: str, shards: int, count: int) -> None:
    """The client is our own, and works on batches."""
    from rsqldb_storage.brokers.address import BrokerAddress
    from rsqldb_storage.messages import Messages

    broker = BrokerAddress.of_url(f"rocketmq://{address}").connect()
    for shard, (offset, end_offset) in enumerate(broker.bounds(source)[:shards]):
        while offset < end_offset:
            messages, offset = broker.read(source, shard, offset, end_offset, 100_000, 16 << 20, True)
            broker.write(sink, Messages(messages.values), shard, None)
    broker.close()


if __name__ == "__main__":
    name, address, source, sink, shards, count = sys.argv[1:]
    {"kafka": on_kafka, "pulsar": on_pulsar, "rocketmq": on_rocketmq}[name](
        address, source, sink, int(shards), int(count)
    )
