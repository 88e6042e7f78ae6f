"""Creates librdkafka clients, and translates their errors into ours."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from confluent_kafka import KafkaError, KafkaException, Producer

from rsqldb_storage.brokers.broker import BrokerConfig
from rsqldb_storage.brokers.kafka.properties import client_settings
from rsqldb_storage.errors import AccessError, BrokerDownError, SettingError, StorageError, UnknownTopicError

Client = TypeVar("Client")
Answer = TypeVar("Answer")

_NOWHERE = logging.Logger("librdkafka")  # What matters of its log also comes as an error, and is raised.
_NOWHERE.addHandler(logging.NullHandler())

_USUAL: dict[str, Any] = {
    "client.id": "rsqldb",
    "allow.auto.create.topics": False,
    "enable.metrics.push": False,
    "socket.nagle.disable": True,
    "reconnect.backoff.ms": 20,
    "reconnect.backoff.max.ms": 1000,
    "retry.backoff.ms": 5,  # A transaction that follows another at once is first told to try again.
    "retry.backoff.max.ms": 500,
    "logger": _NOWHERE,
    "log_level": 0,
}


def _codes(names: str) -> frozenset[int]:
    return frozenset(getattr(KafkaError, name) for name in names.split())


UNKNOWN_TOPIC = _codes("UNKNOWN_TOPIC_OR_PART _UNKNOWN_TOPIC")
_REFUSED = _codes(
    "TOPIC_AUTHORIZATION_FAILED GROUP_AUTHORIZATION_FAILED CLUSTER_AUTHORIZATION_FAILED "
    "TRANSACTIONAL_ID_AUTHORIZATION_FAILED SASL_AUTHENTICATION_FAILED UNSUPPORTED_SASL_MECHANISM"
)
_TOO_LARGE = _codes("MSG_SIZE_TOO_LARGE RECORD_LIST_TOO_LARGE")
_LASTING = _codes(
    "INVALID_RECORD INVALID_TIMESTAMP INVALID_CONFIG INVALID_PARTITIONS INVALID_REPLICATION_FACTOR INVALID_REQUEST "
    "TOPIC_EXCEPTION POLICY_VIOLATION TOPIC_DELETION_DISABLED INVALID_TRANSACTION_TIMEOUT UNSUPPORTED_VERSION "
    "UNSUPPORTED_COMPRESSION_TYPE UNKNOWN_MEMBER_ID INVALID_GROUP_ID NON_EMPTY_GROUP _INVALID_ARG _BAD_COMPRESSION "
    "_UNSUPPORTED_FEATURE _NOT_IMPLEMENTED"
)
_CONNECTION_LOST = re.compile("transport failure|timed out|disconnected|reset by peer", re.IGNORECASE)


class Clients:
    """The factory of the librdkafka clients for one cluster."""

    def __init__(self, broker_config: BrokerConfig) -> None:
        self.broker_config = broker_config
        self.place = f"Kafka at {broker_config.address}"
        self._given = client_settings(broker_config.options)
        self._trouble: tuple[float, Any] | None = None
        self.make(Producer, connected=False)

    def make(
        self,
        kind: type[Client],
        fixed: Mapping[str, Any] = {},
        defaults: Mapping[str, Any] = {},
        *,
        connected: bool = True,
    ) -> Client:
        """Makes a client. The user's settings override `defaults`, and `fixed` overrides both."""
        settings = {**_USUAL, **defaults, **self._given, **fixed, "error_cb": self._note}
        if connected:
            settings["bootstrap.servers"] = self.broker_config.address
        try:
            return kind(settings)  # type: ignore[call-arg]
        except KafkaException as error:
            raise SettingError(f"Kafka's client refuses its 'properties': {error.args[0].str()}") from None

    def check_login(self, since_s: float) -> None:
        """Raises if the broker has refused the credentials, which librdkafka would retry for ever."""
        if (error := self._trouble_since(since_s)) is None:
            return
        if error.code() == KafkaError._AUTHENTICATION and not _CONNECTION_LOST.search(error.str()):
            raise AccessError(f"{self.place} refused the login: {_gist(error)}")
        if error.code() == KafkaError._SSL and re.search("certificate", error.str(), re.IGNORECASE):
            raise AccessError(f"no TLS connection to {self.place}: {_gist(error)}")

    def silence(self) -> BrokerDownError:
        error = self._trouble_since(time.monotonic() - 4 * self.broker_config.timeout_s)
        cause = (
            "; it is slow, or wants another 'properties.security.protocol'" if error is None else f": {_gist(error)}"
        )
        return BrokerDownError(f"{self.place} has not answered for {self.broker_config.timeout_s:g} s{cause}")

    def explain(self, error: Any, doing: str) -> StorageError:
        """Translates a client error.

        `doing` completes "could not". An error is transient unless known to be permanent.
        """
        code, text = error.code(), f"{self.place} could not {doing}: {error.str()}"
        if code in UNKNOWN_TOPIC:
            return UnknownTopicError(text)
        if code in _REFUSED:
            return AccessError(f"{text}; the user lacks that right")
        if code in _TOO_LARGE:
            return SettingError(f"{text}; see the topic's max.message.bytes")
        if code in _LASTING:
            return SettingError(text)
        is_silence = code in (KafkaError._TIMED_OUT, KafkaError._TIMED_OUT_QUEUE, KafkaError._MSG_TIMED_OUT)
        return self.silence() if is_silence else BrokerDownError(text)

    def persist(self, ask: Callable[[], Answer]) -> Answer:
        """Retries after transient errors, as when a leader or a coordinator moves, until the time is up."""
        deadline_s, pause_s = time.monotonic() + self.broker_config.timeout_s, 0.01
        while True:
            try:
                return ask()
            except BrokerDownError:
                if time.monotonic() + pause_s > deadline_s:
                    raise
            time.sleep(pause_s)
            pause_s = min(pause_s * 2, 0.5)

    @contextmanager
    def explaining(self, doing: str) -> Iterator[None]:
        try:
            yield
        except KafkaException as error:
            raise self.explain(error.args[0], doing) from None

    def _note(self, error: Any) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:  # That one follows each of the others, and names no cause.
            self._trouble = time.monotonic(), error

    def _trouble_since(self, since_s: float) -> Any:
        trouble = self._trouble
        return trouble[1] if trouble is not None and trouble[0] >= since_s else None


def _gist(error: Any) -> str:
    """The error's text without the broker's name and the timings, which would make each repeat look new."""
    return re.sub(r"^\S+/(?:bootstrap|-?\d+): | \(after \d+ms in state .*", "", error.str())
