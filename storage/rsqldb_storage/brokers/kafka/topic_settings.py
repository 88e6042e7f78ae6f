"""Converts between our `TopicConfig` and Kafka's topic settings."""

from collections.abc import Mapping

from rsqldb_storage.brokers.kafka.writer import FRAMING_BYTES
from rsqldb_storage.errors import SettingError
from rsqldb_storage.settings import DAY_MS, MAX_MESSAGE_BYTES, TopicConfig

_USUAL_LIMIT_BYTES = 1_048_588
_OWN_LIMIT_BYTES = 8_000_000  # Hosted services allow no more than 8 MiB.
_OWN_SEGMENT_BYTES = 64 << 20  # Space comes back, and compaction begins, only once a segment is full.


def to_config(settings: Mapping[str, str]) -> TopicConfig:
    policy = settings.get("cleanup.policy", "delete")
    age_ms, size_bytes = (int(settings.get(name, -1)) for name in ("retention.ms", "retention.bytes"))
    limit_bytes = int(settings.get("max.message.bytes", _USUAL_LIMIT_BYTES)) - FRAMING_BYTES
    compression = settings.get("compression.type")
    return TopicConfig(
        compression="lz4" if compression == "lz4" else "zstd" if compression == "zstd" else None,
        retention_ms=age_ms if "delete" in policy and 0 <= age_ms <= 2**62 else None,
        retention_bytes=size_bytes if "delete" in policy and 0 <= size_bytes <= 2**62 else None,
        compact="compact" in policy,
        tombstone_retention_ms=min(int(settings.get("delete.retention.ms", DAY_MS)), 2**62),
        max_message_bytes=min(max(limit_bytes, 1), MAX_MESSAGE_BYTES),
    )


def time_limits_ms(settings: Mapping[str, str]) -> tuple[int, int] | None:
    """How far behind and ahead of the broker's clock a message's time may be. None where the broker sets the time."""
    if settings.get("message.timestamp.type") == "LogAppendTime":
        return None
    either = settings.get("message.timestamp.difference.max.ms", 2**62)  # Before Kafka 3.6, the only setting.
    behind, ahead = (int(settings.get(f"message.timestamp.{side}.max.ms", either)) for side in ("before", "after"))
    return min(behind, int(either), 2**62), min(ahead, int(either), 2**62)


def changes(old: TopicConfig, new: TopicConfig) -> dict[str, str]:
    """The Kafka settings to change. The others keep their value, or for a new topic the broker's default."""
    if new.flush != old.flush:
        raise SettingError("a topic on Kafka has no 'flush': a write waits for all the replicas that are in step")
    before = _settings(old)
    return {name: value for name, value in _settings(new).items() if before[name] != value}


def of_own(config: TopicConfig, replicas: int) -> dict[str, str]:
    """The settings of a topic that holds the catalog, a job's state or its steps. A write waits for a majority."""
    durable = {"min.insync.replicas": str(replicas // 2 + 1)}
    limit = {"max.message.bytes": str(_OWN_LIMIT_BYTES), "segment.bytes": str(_OWN_SEGMENT_BYTES)}
    # A delete that went at once could be missed by a reader who has seen what it deletes.
    return _settings(config) | limit | durable | {"delete.retention.ms": str(DAY_MS)}


def _settings(config: TopicConfig) -> dict[str, str]:
    expires = config.retention_ms is not None or config.retention_bytes is not None
    return {
        "cleanup.policy": "delete" if not config.compact else "compact,delete" if expires else "compact",
        "retention.ms": str(-1 if config.retention_ms is None else config.retention_ms),
        "retention.bytes": str(-1 if config.retention_bytes is None else config.retention_bytes),
        "delete.retention.ms": str(config.tombstone_retention_ms),
        "max.message.bytes": str(config.max_message_bytes + FRAMING_BYTES),
        "compression.type": {None: "producer", "none": "uncompressed"}.get(config.compression, str(config.compression)),
    }
