"""A broker's address and connection options, from a table's options, the config file or a URL."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module

import numpy as np

from rsqldb_storage.brokers.broker import Broker, BrokerConfig, BrokerKind
from rsqldb_storage.brokers.names import DEFAULT_NAMESPACE, OWN_PREFIX, check_namespace
from rsqldb_storage.common.quantities import duration_us
from rsqldb_storage.common.suggestions import did_you_mean
from rsqldb_storage.common.values import Mask
from rsqldb_storage.errors import SettingError
from rsqldb_storage.local.topic_registry import Topic
from rsqldb_storage.messages import Messages
from rsqldb_storage.settings import BROKERS, StoreConfig

COMMON_OPTIONS = ("namespace", "timeout")
FROM_ENVIRONMENT = re.compile(r"\$\{env:([^}]*)\}")
DEFAULT_TIMEOUT = "10 s"


def kind_named(name: str) -> BrokerKind:
    kind: BrokerKind = import_module(f"rsqldb_storage.brokers.{name}").KIND
    return kind


def is_option(kind: BrokerKind, key: str) -> bool:
    """Whether the option is a connection option for this kind of broker."""
    if key == kind.address_option or key in COMMON_OPTIONS:
        return True
    return any(key.startswith(known) if known.endswith(".") else key == known for known in kind.options)


def timeout_s(text: str) -> float:
    with suppress(ValueError):
        if 1 <= (seconds := duration_us(text) / 1e6) <= 7 * 86_400:
            return seconds
    raise SettingError(f"'timeout' must be a length of time from '1 s' to '7 d', such as '30 s', not '{text}'")


@dataclass(frozen=True)
class BrokerAddress:
    """Which broker to connect to, and with which options."""

    kind: BrokerKind
    options: Mapping[str, str] = field(repr=False)
    """As the user wrote them, so they may hold secrets or name them."""

    @staticmethod
    def of_url(url: str) -> BrokerAddress:
        scheme, _, address = url.strip().partition("://")
        name = scheme.lower().partition("+")[0]
        if name not in BROKERS or not address or "@" in address:
            examples = "rocketmq://localhost:9876, kafka://localhost:9092 or pulsar://localhost:6650"
            raise SettingError(f"a broker is given as {examples}, not as {url.rpartition('@')[2]!r}")
        kind = kind_named(name)
        return BrokerAddress(
            kind, {kind.address_option: address.rstrip("/") if scheme.lower() == name else url.strip()}
        )

    @staticmethod
    def configured(name: str, config: StoreConfig) -> BrokerAddress:
        """The default broker of this kind, from the config file. Its address may be missing."""
        kind, options = kind_named(name), dict(config.brokers.get(name, {}))
        for key in options:
            if not is_option(kind, key):
                advice = did_you_mean(key, [kind.address_option, *COMMON_OPTIONS, *kind.options])
                raise SettingError(f"[message_storage.{name}] has no setting {key}{advice}")
        if config.broker and (whole := BrokerAddress.of_url(config.broker)).kind is kind:
            options |= whole.options
        return BrokerAddress(kind, options)

    @property
    def address(self) -> str | None:
        return self.options.get(self.kind.address_option)

    @property
    def namespace(self) -> str:
        return check_namespace(with_environment("namespace", self.options.get("namespace", DEFAULT_NAMESPACE)))

    @property
    def url(self) -> str:
        """A normalized URL, which is the same however the address was written."""
        hosts = re.findall(r"[^\s,;]+", (self.address or "").lower())
        bare = sorted(re.sub(r"^[a-z_+]+://", "", host).rstrip("/") for host in hosts)
        return f"{self.kind.name}://{','.join(bare)}"

    def connect(self) -> Broker:
        kind = self.kind
        options = {key: with_environment(key, value) for key, value in self.options.items()}
        address, patience = options.pop(kind.address_option, "").strip(), options.pop("timeout", DEFAULT_TIMEOUT)
        options.pop("namespace", None)
        if not address:
            raise SettingError(f"{kind.title} needs its address, in '{kind.address_option}'")
        try:
            return kind.connect(BrokerConfig(address, options, OWN_PREFIX, timeout_s(patience)))
        except ModuleNotFoundError as error:
            extra = f"pip install 'rsqldb[{kind.name}]'"
            raise SettingError(f"{kind.title} needs the package {error.name}: {extra}") from None


def with_environment(key: str, text: str) -> str:
    """An option's text, with each `${env:NAME}` replaced by that environment variable."""

    def value(found: re.Match[str]) -> str:
        if found[1] not in os.environ:
            raise SettingError(f"'{key}' needs the environment variable {found[1]}, which is not set")
        return os.environ[found[1]]

    return FROM_ENVIRONMENT.sub(value, text)


def refusals(topic: Topic, messages: Messages, now_ms: int) -> dict[str, Mask]:
    """The messages that the topic's broker would refuse at any size, by reason. A sink rejects them and goes on."""
    if topic.config.storage_type not in BROKERS:
        return {}
    kind = kind_named(topic.config.storage_type)
    where, reasons = f"topic '{topic.name}' on {kind.title}", dict(kind.refusals(messages))
    if kind.compaction_needs_keys and topic.config.compact:
        keyless = np.ones(len(messages), np.bool_) if messages.keys is None else messages.keys.is_missing()
        reasons[f"its message has no key, which the compacted {where} needs"] = keyless
    if topic.time_limits_ms is not None and messages.times is not None:
        behind_ms, ahead_ms = topic.time_limits_ms
        too_early = (messages.times < now_ms - behind_ms) & (messages.times != 0)  # 0 gets the time of its write.
        reasons[f"its time is further back than the {behind_ms} ms that {where} allows"] = too_early
        reasons[f"its time is further ahead than the {ahead_ms} ms that {where} allows"] = (
            messages.times > now_ms + ahead_ms
        )
    return {reason: refused for reason, refused in reasons.items() if refused.any()}
