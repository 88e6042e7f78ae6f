"""Pulsar, through pulsar-client for messages and the admin API for what that client cannot ask."""

from rsqldb_storage.brokers.broker import Broker, BrokerConfig, BrokerKind
from rsqldb_storage.brokers.pulsar import offsets
from rsqldb_storage.brokers.pulsar.options import OPTIONS, Options

_NAME = r"[A-Za-z0-9_=:-][A-Za-z0-9_=:.-]*"


def _connect(broker_config: BrokerConfig) -> Broker:
    from rsqldb_storage.brokers.pulsar.adapter import PulsarBroker

    return PulsarBroker(Options.of(broker_config))


KIND = BrokerKind(
    name="pulsar",
    title="Pulsar",
    connect=_connect,
    address_option="service-url",
    options=OPTIONS,
    topic_pattern=f"(?:persistent://{_NAME}/{_NAME}/)?{_NAME}",
    group_pattern=_NAME,
    allowed_for_untrusted=lambda option: option not in ("admin-url", "tls.ca-file"),
    keeps_jobs=False,
    distance=offsets.distance,
)
