"""What a table over a topic must provide for formats that use a schema registry."""

from collections.abc import Callable, Mapping

from rsqldb.sql.ir.relations import Table
from rsqldb_engine.formats import confluent
from rsqldb_storage.messages import Messages, Values
from rsqldb_storage.protocol import JobStore

_PREFIXES = [f"{side}{name}" for side in ("", "key.") for name in confluent.FORMATS]
_LOGIN = {
    f"{prefix}.{name}"
    for prefix in _PREFIXES
    for name in (confluent.USER_INFO, confluent.TOKEN, *confluent.CREDENTIAL_SOURCES)
}
_FIRST_MESSAGES = 64


def check_registries(table: Table, require_allowed: Callable[[str, Table], None]) -> None:
    for prefix in _PREFIXES:
        for url in confluent.registry_urls(table.options, prefix):
            require_allowed(url, table)


def without_registry_login(options: Mapping[str, str]) -> dict[str, str]:
    return {key: text for key, text in options.items() if key not in _LOGIN}


def first_messages(store: JobStore, topic: str, tags: str | None) -> Values:
    """The oldest few of each shard, in the order of their times."""
    pages = (
        store.read(topic, shard, bounds.first_offset, max_messages=_FIRST_MESSAGES, tags=tags)
        for shard, bounds in enumerate(store.shard_bounds(topic))
        if bounds.next_offset > bounds.first_offset
    )
    messages = Messages.concat([page.messages for page in pages])
    return messages.values if messages.times is None else messages.values.take(messages.times.argsort(kind="stable"))
