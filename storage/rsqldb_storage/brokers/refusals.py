"""Messages that a topic's storage cannot hold, whatever their size. A sink sets them aside, rather than stop."""

from rsqldb_storage.brokers import BROKERS
from rsqldb_storage.brokers.address import kind_named
from rsqldb_storage.format.values import Mask
from rsqldb_storage.messages import Messages


def refusals(storage_type: str | None, messages: Messages) -> dict[str, Mask]:
    return kind_named(storage_type).refusals(messages) if storage_type in BROKERS else {}
