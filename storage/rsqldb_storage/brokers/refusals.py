"""Messages that a topic's storage cannot hold, whatever their size. A sink sets them aside, rather than stop."""

from rsqldb_storage.brokers import BROKERS
from rsqldb_storage.brokers.target import kind_named
from rsqldb_storage.messages import Messages
from rsqldb_storage.values import Mask


def refusals(storage_type: str | None, messages: Messages) -> dict[str, Mask]:
    return kind_named(storage_type).refusals(messages) if storage_type in BROKERS else {}
