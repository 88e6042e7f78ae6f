"""Wraps pulsar-client's native layer and translates its errors. Its Python layer would double each message's cost."""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import _pulsar

from rsqldb_storage.brokers.pulsar.options import Options
from rsqldb_storage.errors import AccessError, BrokerDownError, SettingError, StorageError, UnknownTopicError

_LASTING_FAULTS = {
    "AuthenticationError": (AccessError, "the 'token' is missing or wrong"),
    "AuthorizationError": (AccessError, "the 'token' is missing, or lacks the right"),
    "TopicNotFound": (UnknownTopicError, "there is no such topic"),
    "TopicTerminated": (SettingError, "the topic has been terminated, and takes no more messages"),
    "MessageTooBig": (SettingError, "a message is larger than the broker's maxMessageSize"),
    "NotAllowedError": (SettingError, "a policy forbids it, such as the topic's limit on a message's size"),
    "IncompatibleSchema": (SettingError, "the topic enforces a schema, and messages are written without one"),
    "InvalidTopicName": (SettingError, "that is no valid name"),
    "InvalidUrl": (SettingError, "'service-url' is not valid"),
    "ProducerFenced": (SettingError, "another producer has exclusive access to the topic"),
}


class PulsarClient:
    """Opens readers and producers, each on one partition."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._lock = threading.Lock()
        self._native: Any = None

    def reader(self, partition: str, start: Any, queue_size: int) -> Any:
        settings = _pulsar.ReaderConfiguration()
        settings.receiver_queue_size(queue_size)
        settings.start_message_id_inclusive(True)
        return self._connected().create_reader(self._full_name(partition), start, settings)

    def producer(self, partition: str, name: str | None) -> Any:
        """Opens a producer that sends a batch only on `flush`, and retries for ever, so that it never skips a batch."""
        settings = _pulsar.ProducerConfiguration()
        if name is not None:
            settings.producer_name(name)
        kinds = {kind.lower(): value for kind, value in _pulsar.CompressionType.__members__.items()}
        settings.compression_type(kinds[self.options.compression])
        settings.send_timeout_millis(0)
        settings.max_pending_messages(0)
        settings.batching_enabled(True)
        settings.batching_max_messages(1 << 30)
        settings.batching_max_allowed_size_in_bytes(1 << 30)
        settings.batching_max_publish_delay_ms(1 << 30)
        return self._connected().create_producer(self._full_name(partition), settings)

    @contextmanager
    def errors(self, partition: str) -> Iterator[None]:
        try:
            yield
        except _pulsar.PulsarException as error:
            raise self.fault(partition, type(error).__name__) from None

    def fault(self, partition: str, result: str) -> StorageError:
        where = f"Pulsar at {self.options.service_url}"
        if result in _LASTING_FAULTS:
            kind, cause = _LASTING_FAULTS[result]
            return kind(f"{where} refuses '{partition}': {cause}")
        if self.options.token and result in ("Timeout", "ConnectError"):
            result += "; a wrong 'token' looks the same to its client"  # The broker just closes the connection.
        return BrokerDownError(f"{where} does not serve '{partition}' now: {result}")

    def close(self) -> None:
        with self._lock:
            native, self._native = self._native, None
        if native is not None:
            native.shutdown()

    def _full_name(self, partition: str) -> str:
        return "persistent://{}/{}".format(*self.options.split(partition))

    def _connected(self) -> Any:
        with self._lock:
            if self._native is None:
                self._native = _pulsar.Client(self.options.service_url, self._settings())
            return self._native

    def _settings(self) -> Any:
        settings = _pulsar.ClientConfiguration()
        settings.set_file_logger(_pulsar.LoggerLevel.Error, os.devnull)  # It would log to standard output.
        settings.operation_timeout_seconds(math.ceil(self.options.timeout_s))
        settings.connection_timeout(math.ceil(self.options.timeout_s * 1000))
        settings.tls_validate_hostname(True)
        if self.options.ca_file:
            settings.tls_trust_certs_file_path(self.options.ca_file)
        if self.options.token:
            settings.authentication(_pulsar.AuthenticationToken.create(self.options.token))
        return settings


def discard(reader_or_producer: Any) -> None:
    """Closes it without waiting for a broker that may be down."""
    reader_or_producer.close_async(None)
