"""RocketMQ, through a remoting client of our own."""

from rsqldb_storage.brokers.broker import Broker, BrokerConfig, BrokerKind
from rsqldb_storage.common.values import Mask
from rsqldb_storage.messages import Messages


def _connect(broker_config: BrokerConfig) -> Broker:
    from rsqldb_storage.brokers.rocketmq.adapter import RocketMQ

    return RocketMQ(broker_config)


def _refusals(messages: Messages) -> dict[str, Mask]:
    if messages.keys is None and messages.tags is None and messages.headers is None:
        return {}
    from rsqldb_storage.brokers.rocketmq.sends import unfit

    return unfit(messages)


KIND = BrokerKind(
    name="rocketmq",
    title="RocketMQ",
    connect=_connect,
    address_option="name-server",
    options=("access-key", "secret-key", "cluster"),
    topic_pattern=r"[%|a-zA-Z0-9_-]{1,127}",
    group_pattern=r"[%|a-zA-Z0-9_-]{1,120}",  # Its retry topic is named after it, with seven more characters.
    has_tags=True,
    refusals=_refusals,
)
