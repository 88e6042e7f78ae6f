"""Messages that a kind of broker cannot hold, whatever their size. A sink sets them aside, rather than stop."""

from rsqldb_storage.messages import Messages
from rsqldb_storage.values import Mask


def refusals(storage_type: str | None, messages: Messages) -> dict[str, Mask]:
    """Which of them, for each reason. No message has two."""
    if storage_type != "rocketmq" or (messages.keys is None and messages.tags is None and messages.headers is None):
        return {}
    from rsqldb_storage.brokers.rocketmq.sends import unfit

    return unfit(messages)
