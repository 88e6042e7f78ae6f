"""RocketMQ, through a remoting client of our own."""

from rsqldb_storage.brokers.broker import Broker, BrokerKind, Link


def _connect(link: Link) -> Broker:
    from rsqldb_storage.brokers.rocketmq.adapter import RocketMQ

    return RocketMQ(link)


KIND = BrokerKind(
    name="rocketmq",
    title="RocketMQ",
    connect=_connect,
    address_option="name-server",
    options=("access-key", "secret-key", "cluster"),
    topic_pattern=r"[%|a-zA-Z0-9_-]{1,127}",
    group_pattern=r"[%|a-zA-Z0-9_-]{1,120}",  # Its retry topic is named after it, with seven more characters.
    has_tags=True,
)
