"""Kafka, through confluent-kafka."""

from rsqldb_storage.brokers.broker import Broker, BrokerConfig, BrokerKind
from rsqldb_storage.brokers.kafka import properties


def _connect(broker_config: BrokerConfig) -> Broker:
    from rsqldb_storage.brokers.kafka.broker import KafkaBroker

    return KafkaBroker(broker_config)


KIND = BrokerKind(
    "kafka",
    "Kafka",
    _connect,
    address_option="properties.bootstrap.servers",
    options=(properties.PREFIX,),
    topic_pattern=r"[A-Za-z0-9._-]{1,249}",
    group_pattern=r"[ -~]{1,249}",
    allowed_for_untrusted=properties.allowed_for_untrusted,
    has_tags=True,
    compaction_needs_keys=True,
)
