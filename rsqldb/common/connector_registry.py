"""Finds a connector by the name that a table gives in `'connector'`. Connectors are imported at first use."""

from functools import cache
from pkgutil import resolve_name
from typing import Any

from rsqldb.common.errors import SqlError

ENTRY_POINT_GROUP = "rsqldb.connectors"
DEFAULT = "topic"
SYSTEM = "system"
"""The connector of the `sys.` tables. Users cannot choose it."""

BUILT_IN = {
    DEFAULT: "rsqldb.connectors.topic:TopicConnector",
    "filesystem": "rsqldb.connectors.filesystem:FilesystemConnector",
    "datagen": "rsqldb.connectors.datagen:DatagenConnector",
    "print": "rsqldb.connectors.print:PrintConnector",
    "blackhole": "rsqldb.connectors.blackhole:BlackholeConnector",
    "kafka": "rsqldb.connectors.broker:BrokerConnector",
    "upsert-kafka": "rsqldb.connectors.broker:UpsertKafkaConnector",
    "rocketmq": "rsqldb.connectors.broker:BrokerConnector",
    "pulsar": "rsqldb.connectors.broker:BrokerConnector",
    "jdbc": "rsqldb.connectors.jdbc.connector:JdbcConnector",
    "postgres-cdc": "rsqldb.connectors.cdc.connector:CdcConnector",
    "mysql-cdc": "rsqldb.connectors.cdc.connector:CdcConnector",
    "webhook": "rsqldb.connectors.webhook:WebhookConnector",
    SYSTEM: "rsqldb.connectors.system:SystemConnector",
}


def names() -> list[str]:
    """The connectors that a table may choose."""
    return [name for name in BUILT_IN | _installed() if name != SYSTEM]


@cache
def find(name: str) -> Any | None:
    """The one instance of a connector, or None if no installed package has it. A package cannot replace ours."""
    if (target := BUILT_IN.get(name) or _installed().get(name)) is None:
        return None
    try:
        return resolve_name(target)()
    except Exception as error:  # It is another package's code.
        raise SqlError(f"the connector '{name}' cannot be loaded from {target}: {error!r}") from error


@cache
def _installed() -> dict[str, str]:
    from importlib.metadata import entry_points  # Slow to import, and seldom needed.

    return {point.name.lower(): point.value for point in entry_points(group=ENTRY_POINT_GROUP)}
