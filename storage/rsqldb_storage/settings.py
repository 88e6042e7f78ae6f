"""The settings of a store and of a topic."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeAlias

from rsqldb_storage.common.suggestions import did_you_mean
from rsqldb_storage.errors import SettingError

Flush: TypeAlias = Literal["sync", "async"]
Compression: TypeAlias = Literal["none", "lz4", "zstd"]

MAX_SHARDS = 10_000
MAX_MESSAGE_BYTES = 256 << 20
BROKERS = ("rocketmq", "kafka", "pulsar")  # Each is a package in `rsqldb_storage.brokers`.
DAY_MS = 86_400_000
JOURNAL = "sys.pending"  # The topic in which delayed messages and open transactions wait.


@dataclass(frozen=True)
class TopicConfig:
    """The settings of one topic."""

    shards: int = 1
    storage_type: str | None = None  # None: the store's. A topic that exists always names its engine.
    flush: Flush | None = None  # None: the store's.
    compression: Compression | None = None  # None: the store's.
    retention_ms: int | None = None  # Counted from the write. None: for ever.
    retention_bytes: int | None = None  # For each shard.
    compact: bool = False  # Keep only the latest message of each key.
    tombstone_retention_ms: int = DAY_MS  # How long compaction keeps a delete, for readers to see.
    max_message_bytes: int = 16 << 20

    def __post_init__(self) -> None:
        check_number("shards", self.shards, 1, MAX_SHARDS)
        check_choice("flush", self.flush, ("sync", "async", None))
        check_choice("compression", self.compression, ("none", "lz4", "zstd", None))
        check_choice("compact", self.compact, (True, False))
        for name in ("retention_ms", "retention_bytes"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), 0)
        check_number("tombstone_retention_ms", self.tombstone_retention_ms, 0)
        check_number("max_message_bytes", self.max_message_bytes, 1, MAX_MESSAGE_BYTES)


@dataclass(frozen=True)
class StoreConfig:
    """The config file's `[message_storage]`."""

    storage_type: str | None = None  # None: "commitlog" on a folder, "memory" without one.
    flush: Flush = "sync"
    flush_interval_ms: int = 500  # How long an asynchronous write may stay unflushed.
    compression: Compression = "none"
    clean_interval_ms: int = 10_000
    clean_hour: int | None = None  # The hour of the day, in UTC, to which clean-up is kept. None: any.
    disk_warn_ratio: float = 0.85  # Past it: warn, and clean up whatever the hour.
    disk_full_ratio: float | None = None  # Past it: refuse writes. None: 0.98, once under 1 GiB is free.
    drop_unexpired_when_full: bool = False
    engines: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # Each engine's settings, by its name.
    broker: str | None = None  # Such as "kafka://host:9092". It then has all the topics.
    brokers: Mapping[str, Mapping[str, str]] = field(default_factory=dict, repr=False)  # Options, by kind.
    allowed_brokers: Sequence[str] = ()  # Further brokers that SQL which is sent to a server may name.
    allowed_urls: Sequence[str] = ()  # The HTTP servers, such as S3 endpoints, that such SQL may name.

    def __post_init__(self) -> None:
        check_choice("flush", self.flush, ("sync", "async"))
        check_choice("compression", self.compression, ("none", "lz4", "zstd"))
        check_choice("drop_unexpired_when_full", self.drop_unexpired_when_full, (True, False))
        check_number("flush_interval_ms", self.flush_interval_ms, 1, DAY_MS)
        check_number("clean_interval_ms", self.clean_interval_ms, 1, DAY_MS)
        if self.clean_hour is not None:
            check_number("clean_hour", self.clean_hour, 0, 23)
        for name in ("disk_warn_ratio", "disk_full_ratio"):
            ratio = getattr(self, name)
            if ratio is not None and not (isinstance(ratio, int | float) and 0 < ratio <= 1):
                raise SettingError(f"{name} must be a number above 0 and at most 1, such as 0.85, not {ratio!r}")
        if not isinstance(self.broker, str | None):
            raise SettingError('broker must be text in quotes, such as "kafka://localhost:9092"')
        for name, example in (("allowed_brokers", "kafka://localhost:9092"), ("allowed_urls", "http://localhost:9000")):
            allowed = getattr(self, name)
            if not isinstance(allowed, list | tuple) or not all(isinstance(url, str) for url in allowed):
                raise SettingError(f'{name} must be a list, such as ["{example}"]')

    @staticmethod
    def from_mapping(section: Mapping[str, Any]) -> StoreConfig:
        """From the parsed `[message_storage]`, in which a table such as `[message_storage.mysql]` sets an engine."""
        engines = {name: value for name, value in section.items() if isinstance(value, Mapping)}
        plain = {name: value for name, value in section.items() if name not in engines}
        known = [f.name for f in fields(StoreConfig) if f.name not in ("engines", "brokers")]
        for name in plain:
            check_known("[message_storage] setting", name, known)
        brokers = {name: _as_options(engines.pop(name)) for name in BROKERS if name in engines}
        return StoreConfig(**plain, engines=engines, brokers=brokers)


def _as_options(table: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """The settings as flat options, like those of a SQL table. TOML nests a key that has dots and no quotes."""
    options: dict[str, str] = {}
    for key, value in table.items():
        if isinstance(value, Mapping):
            options |= _as_options(value, f"{prefix}{key}.")
        else:
            options[f"{prefix}{key}".lower()] = str(value).lower() if isinstance(value, bool) else str(value)
    return options


def check_number(name: str, value: object, least: int, most: int = 2**62) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or not least <= value <= most:
        raise SettingError(f"{name} must be a whole number from {least} to {most}, not {value!r}")


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        listed = " or ".join(repr(choice) for choice in choices if choice is not None)
        raise SettingError(f"{name} must be {listed}, not {value!r}")


def check_known(kind: str, name: str, known: list[str]) -> None:
    if name not in known:
        raise SettingError(f"unknown {kind} {name!r}{did_you_mean(name, known)} (known: {', '.join(known) or 'none'})")


def check_name(kind: str, name: str, longest: int = 255) -> None:
    """Names are only ever data, never part of a path or a query, so any printable text will do."""
    if not name.strip() or len(name) > longest or not name.isprintable():
        raise SettingError(f"the name of a {kind} must be 1 to {longest} printable characters, not {name[:300]!r}")
