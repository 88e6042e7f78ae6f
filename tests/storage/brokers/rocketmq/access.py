"""Our adapter on a real broker."""

import secrets

from rsqldb_storage.brokers.broker import BrokerConfig
from rsqldb_storage.brokers.names import OWN_PREFIX
from rsqldb_storage.brokers.rocketmq import KIND
from rsqldb_storage.messages import Messages
from rsqldb_storage.settings import TopicConfig


def open_adapter(address, timeout_s=30, **options):
    return KIND.connect(
        BrokerConfig(address, {name.replace("_", "-"): v for name, v in options.items()}, OWN_PREFIX, timeout_s)
    )


def new_topic(adapter, shards=1, *, own=False, compact=False):
    topic = f"{OWN_PREFIX if own else ''}test-{secrets.token_hex(4)}"
    adapter.create_topic(topic, TopicConfig(shards=shards, compact=compact))
    return topic


def await_queues(adapter, topic):
    """Until others can read the adapter's writes too. The broker builds its queues after it has acknowledged them."""
    adapter.bounds(topic)


def read_shards(adapter, topic, max_messages=1 << 20):
    shards = []
    for shard, (offset, end) in enumerate(adapter.bounds(topic)):
        pages = []
        while offset < end:
            messages, offset = adapter.read(topic, shard, offset, end, max_messages, 8 << 20)
            pages.append(messages)
        shards.append(Messages.concat(pages))
    return shards


def values(adapter, topic):
    return [value for messages in read_shards(adapter, topic) for value in messages.values.to_list()]
