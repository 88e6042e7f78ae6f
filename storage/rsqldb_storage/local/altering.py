"""Changes to a live topic: its settings, more shards, another engine."""

from __future__ import annotations

from dataclasses import fields, replace
from typing import Any

from rsqldb_storage.adapter import Adapter
from rsqldb_storage.errors import SettingError
from rsqldb_storage.local.topic_registry import ShardExpansion, Topic, TopicHandle, TopicRegistry, new_id
from rsqldb_storage.settings import Compression, TopicConfig, check_known

_CATCH_UP_ROUNDS = 3


def alter(
    registry: TopicRegistry, handle: TopicHandle, changes: dict[str, Any], strategy: str | None, default: Compression
) -> None:
    """Applies changes to a topic. The caller holds the topic handle's upkeep lock."""
    for name in changes:
        check_known("topic setting", name, [field.name for field in fields(TopicConfig)])
    old = handle.topic
    config = replace(old.config, **changes)
    config = replace(config, storage_type=config.storage_type or registry.default_engine)
    _check_shards(registry.adapter(old.engine), old, config)
    if strategy not in (None, "migrate", "drop") or (strategy is None and config.storage_type != old.engine):
        raise SettingError(
            f"to move topic '{old.name}' from {old.engine} to {config.storage_type}, name a strategy: "
            "'migrate' copies its messages, 'drop' deletes them"
        )
    if config.storage_type != old.engine:
        moved = old._replace(config=replace(old.config, storage_type=config.storage_type), place=new_id())
        try:
            _move(registry, handle, moved, strategy == "migrate", config.compression or default)
        finally:
            registry.sweep()
    if config != handle.topic.config:
        with handle.lock:
            registry.update(handle, _grown(registry.adapter(handle.topic.engine), handle.topic, config))


def _check_shards(adapter: Adapter, old: Topic, config: TopicConfig) -> None:
    if config.shards < old.config.shards:
        raise SettingError(f"topic '{old.name}' has {old.config.shards} shards: they can be added to, but not removed")
    if config.shards > old.config.shards and config.compact:
        states = map(adapter.state, old.shard_names())
        if any(state.first_offset < state.next_offset for state in states):
            raise SettingError(
                f"cannot add shards to the compacted topic '{old.name}': keys would move, "
                "and their old values would never be replaced"
            )


def _grown(adapter: Adapter, old: Topic, config: TopicConfig) -> Topic:
    topic = old._replace(config=config)
    if config.shards == old.config.shards:
        return topic
    states = [adapter.state(shard) for shard in old.shard_names()]
    sequences: dict[str, int] = {}
    for state in states:
        for writer, (_, sequence) in state.writers.items():
            sequences[writer] = max(sequence, sequences.get(writer, sequence))
    for shard in topic.shard_names()[old.config.shards :]:
        adapter.create_shard(shard)
    adapter.flush()
    return topic._replace(growths=(*old.growths, ShardExpansion([state.next_offset for state in states], sequences)))


def _move(
    registry: TopicRegistry, handle: TopicHandle, moved: Topic, keep_messages: bool, compression: Compression
) -> None:
    """Migrates the topic. It stays whole on its old engine until one write of the topic registry switches it."""
    source, target = registry.adapter(handle.topic.engine), registry.adapter(moved.engine)
    pairs = list(zip(handle.topic.shard_names(), moved.shard_names(), strict=True))

    def catch_up() -> None:
        for old, new in pairs if keep_messages else ():
            end_offset = source.state(old).next_offset
            while (offset := target.state(new).next_offset) < end_offset and (batch := source.export(old, offset)):
                target.adopt(new, batch, compression)

    with registry.draft(moved):
        for _ in range(_CATCH_UP_ROUNDS):
            catch_up()
        with handle.lock:  # Writers wait only for what came in during the last round.
            catch_up()
            for old, new in pairs:
                state = source.state(old)
                target.trim(new, state.first_offset if keep_messages else state.next_offset)
                target.adopt_state(new, state)
            source.flush()  # Other topics' messages that these were written `after` are there.
            target.flush()
            registry.update(handle, moved)
