"""DescribeConfigs and AlterConfigs: a topic's settings under Kafka's names."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from rsqldb_server.auth import Right
from rsqldb_server.protocols.kafka.call import KafkaCall, attempt
from rsqldb_server.protocols.kafka.codec.codes import Code, RefusedError
from rsqldb_server.protocols.kafka.codec.frames import Fields, Reply
from rsqldb_storage.errors import SettingError
from rsqldb_storage.settings import TopicConfig, check_choice, check_known

_NEVER = 2**63 - 1
_NUMBERS = {
    "retention.ms": "retention_ms",
    "retention.bytes": "retention_bytes",
    "delete.retention.ms": "tombstone_retention_ms",
    "max.message.bytes": "max_message_bytes",
}
_COMPRESSIONS = {"producer": None, "uncompressed": "none", "lz4": "lz4", "zstd": "zstd"}
_FIXED = {"message.timestamp.type": "CreateTime", "min.insync.replicas": "1", "min.compaction.lag.ms": "0"}
# They tune Kafka's files.
_IGNORED = ("segment.bytes", "segment.ms", "segment.index.bytes", "min.cleanable.dirty.ratio")
_TOPIC_RESOURCE, _BROKER_RESOURCE = 2, 4
_SET_FOR_TOPIC, _DEFAULT = 1, 5
_SET, _DELETE = 0, 1

Changes = Mapping[str, str | None]


def changed(config: TopicConfig, changes: Changes, flush: str) -> TopicConfig:
    """None puts a setting back to its default. `flush` is the store's policy."""
    defaults = _settings(TopicConfig(), flush)
    try:
        for name in changes:
            check_known("topic setting", name, [*defaults, *_IGNORED])
        texts = {name: defaults[name] if text is None else text for name, text in changes.items() if name in defaults}
        fields = _fields(_settings(config, flush) | texts)
        if changes.get("flush.messages") is None:
            fields["flush"] = None if "flush.messages" in changes else config.flush
        return replace(config, **fields)
    except SettingError as error:
        raise RefusedError(Code.INVALID_CONFIG, str(error)) from None


def described(config: TopicConfig, flush: str) -> list[Reply]:
    defaults = _settings(TopicConfig(), flush)
    return [
        {"name": name, "value": text, "config_source": _DEFAULT if text == defaults[name] else _SET_FOR_TOPIC}
        for name, text in _settings(config, flush).items()
    ]


def describe_configs(call: KafkaCall) -> Reply:
    def describe(resource: Fields) -> Reply:
        if resource.resource_type == _BROKER_RESOURCE:
            return {}
        entries = described(call.topic(_topic_name(resource), None).config, call.store.config.flush)
        wanted = resource.configuration_keys
        return {"configs": [entry for entry in entries if not wanted or entry["name"] in wanted]}

    resources = {(resource.resource_type, resource.resource_name): resource for resource in call.body.resources}
    return {"results": [{**vars(resource), **attempt(describe, resource)} for resource in resources.values()]}


def alter_configs(call: KafkaCall) -> Reply:
    """The settings that the request leaves out go back to their defaults."""
    unset = dict.fromkeys(_settings(TopicConfig(), call.store.config.flush))
    return _alter(call, lambda entries: unset | {entry.name: entry.value for entry in entries})


def alter_configs_incrementally(call: KafkaCall) -> Reply:
    def changes(entries: Sequence[Fields]) -> Changes:
        if any(entry.config_operation not in (_SET, _DELETE) for entry in entries):
            raise RefusedError(Code.INVALID_REQUEST, "a setting can be set or deleted, but not appended to or cut")
        return {entry.name: entry.value if entry.config_operation == _SET else None for entry in entries}

    return _alter(call, changes)


def _alter(call: KafkaCall, changes_of: Callable[[Sequence[Fields]], Changes]) -> Reply:
    def alter(resource: Fields) -> None:
        topic, changes = call.topic(_topic_name(resource), Right.MANAGE), changes_of(resource.configs)
        old, new = asdict(topic.config), asdict(changed(topic.config, changes, call.store.config.flush))
        if not call.body.validate_only:
            call.store.alter_topic(topic.name, **{name: value for name, value in new.items() if value != old[name]})

    return {"responses": [{**vars(resource), **attempt(alter, resource)} for resource in call.body.resources]}


def _topic_name(resource: Fields) -> str:
    if resource.resource_type != _TOPIC_RESOURCE:
        raise RefusedError(Code.INVALID_REQUEST, "only topics have settings here")
    return str(resource.resource_name)


def _settings(config: TopicConfig, flush: str) -> dict[str, str]:
    numbers = {name: getattr(config, field) for name, field in _NUMBERS.items()}
    expires = config.retention_ms is not None or config.retention_bytes is not None
    return {
        "cleanup.policy": ("compact,delete" if expires else "compact") if config.compact else "delete",
        "compression.type": next(name for name, ours in _COMPRESSIONS.items() if ours == config.compression),
        "flush.messages": str(1 if (config.flush or flush) == "sync" else _NEVER),
        **{name: str(-1 if number is None else number) for name, number in numbers.items()},
        **_FIXED,
    }


def _fields(settings: Mapping[str, str]) -> dict[str, Any]:
    for name, only in _FIXED.items():
        check_choice(name, settings[name], (only,))
    check_choice("compression.type", settings["compression.type"], tuple(_COMPRESSIONS))
    policies = [policy.strip() for policy in settings["cleanup.policy"].split(",")]
    for policy in policies:
        check_choice("cleanup.policy", policy, ("compact", "delete"))
    fields: dict[str, Any] = {field: _number(settings, name) for name, field in _NUMBERS.items()}
    for field in ("retention_ms", "retention_bytes"):
        if fields[field] in (-1, _NEVER) or "delete" not in policies:
            fields[field] = None
    return {
        **fields,
        "compact": "compact" in policies,
        "compression": _COMPRESSIONS[settings["compression.type"]],
        "flush": "sync" if _number(settings, "flush.messages") == 1 else "async",
    }


def _number(settings: Mapping[str, str], name: str) -> int:
    try:
        return int(settings[name])
    except ValueError:
        raise SettingError(f"{name} must be a whole number, not {settings[name]!r}") from None
