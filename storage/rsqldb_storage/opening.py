"""Opens the kind of store that a config asks for: local, or on a broker."""

import os
from dataclasses import replace
from pathlib import Path

from rsqldb_storage.protocol import DatabaseStore
from rsqldb_storage.settings import StoreConfig
from rsqldb_storage.store import Store

BROKER_VARIABLE = "RSQLDB_BROKER"


def open_store(folder: Path | None, config: StoreConfig | None) -> DatabaseStore:
    """Opens the store. A broker in the environment overrides the one in the config."""
    config = config or StoreConfig()
    config = replace(config, broker=os.environ.get(BROKER_VARIABLE) or config.broker)
    if config.broker is None:
        return Store(folder, config)
    from rsqldb_storage.brokers.address import BrokerAddress
    from rsqldb_storage.brokers.store import BrokerStore

    return BrokerStore(BrokerAddress.configured(BrokerAddress.of_url(config.broker).kind.name, config), folder, config)
