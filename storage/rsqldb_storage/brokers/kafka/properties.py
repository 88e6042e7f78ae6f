"""Translates `properties.*` options, named as in Kafka's Java client or in librdkafka, to librdkafka's settings."""

import re
from collections.abc import Mapping

from rsqldb_storage.errors import SettingError

PREFIX = "properties."

_JAVA_NAMES = {
    "ssl.truststore.location": "ssl.ca.location",
    "ssl.truststore.certificates": "ssl.ca.pem",
    "ssl.keystore.certificate.chain": "ssl.certificate.pem",
    "ssl.keystore.key": "ssl.key.pem",
    "sasl.mechanisms": "sasl.mechanism",
    "fetch.max.wait.ms": "fetch.wait.max.ms",
}
_WITHOUT_EFFECT = (
    *("enable.auto.commit", "auto.commit.interval.ms", "allow.auto.create.topics", "max.poll.records"),
    *("buffer.memory", "max.request.size", "max.block.ms", "ssl.truststore.type", "ssl.keystore.type"),
    *("key.serializer", "value.serializer", "key.deserializer", "value.deserializer", "client.id.prefix"),
    *("partition.discovery.interval.ms", "flink.partition-discovery.interval-millis", "default.api.timeout.ms"),
    *("commit.offsets.on.checkpoint", "register.consumer.metrics", "register.producer.metrics", "zookeeper.connect"),
    *("partition.assignment.strategy", "receive.buffer.bytes", "send.buffer.bytes"),
)
"""Accepted and ignored. Flink's scripts carry these, and they tune things that work differently here."""
_FIXED = {"isolation.level": ("read_committed",), "acks": ("all", "-1"), "enable.idempotence": ("true",)}
_OURS = (
    *("transactional.id", "group.id", "auto.offset.reset", "enable.partition.eof", "metadata.broker.list"),
    *("request.required.acks", "delivery.report.only.error", "default.topic.config", "logger"),
)
_FOR_GUESTS = frozenset(
    {
        *("security.protocol", "sasl.mechanism", "sasl.username", "sasl.password", "sasl.jaas.config", "client.id"),
        *("ssl.ca.pem", "ssl.certificate.pem", "ssl.key.pem", "ssl.key.password", "compression.type", "linger.ms"),
        *("batch.size", "transaction.timeout.ms", *_WITHOUT_EFFECT, *_FIXED),
    }
)
_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")


def allowed_for_untrusted(option: str) -> bool:
    """Whether a server's clients may set it.

    Other options name files, programs and hosts, or weaken security checks.
    """
    name = option.removeprefix(PREFIX)
    return _JAVA_NAMES.get(name, name) in _FOR_GUESTS


def client_settings(options: Mapping[str, str]) -> dict[str, str]:
    given = {key.removeprefix(PREFIX): value for key, value in options.items()}
    _check(given)
    settings = {_JAVA_NAMES.get(name, name): value for name, value in given.items() if name not in _WITHOUT_EFFECT}
    settings = {name: value for name, value in settings.items() if name not in _FIXED}
    if (login := settings.pop("sasl.jaas.config", None)) is not None:
        settings |= _credentials(login)
    if settings.get("ssl.endpoint.identification.algorithm") == "":
        settings["ssl.endpoint.identification.algorithm"] = "none"
    if given.get("ssl.keystore.type", "").upper() == "PEM" and "ssl.keystore.location" in settings:
        settings["ssl.key.location"] = settings["ssl.certificate.location"] = settings.pop("ssl.keystore.location")
    if "sasl.username" in settings:
        if not settings.get("security.protocol", "").upper().startswith("SASL_"):
            raise SettingError(f"a user name needs '{PREFIX}security.protocol' = 'SASL_SSL' or 'SASL_PLAINTEXT'")
        settings["sasl.mechanism"] = settings.get("sasl.mechanism", "PLAIN").upper()
    return settings


def _check(given: Mapping[str, str]) -> None:
    for name, value in given.items():
        if name in _OURS or name.endswith("_cb"):
            raise SettingError(f"'{PREFIX}{name}' cannot be set here: the connector sets it")
        if name in _FIXED and value.lower() not in _FIXED[name]:
            raise SettingError(f"'{PREFIX}{name}' is always '{_FIXED[name][0]}', which exact results depend on")
    store = given.get("ssl.truststore.location", "").lower()
    is_pem = given.get("ssl.truststore.type", "PEM").upper() == "PEM" and not store.endswith((".jks", ".p12"))
    if not is_pem or "ssl.truststore.password" in given:
        raise SettingError(
            f"'{PREFIX}ssl.truststore.location' must be a PEM file, which has no password; "
            "`keytool -list -rfc -keystore FILE > ca.pem` makes one of a Java trust store"
        )


def _credentials(login: str) -> dict[str, str]:
    found = re.findall(r"""\b(username|password)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|([^\s;]+))""", login)
    credentials = {
        f"sasl.{name}": re.sub(r"\\(.)", r"\1", quoted) or other or bare for name, quoted, other, bare in found
    }
    if len(credentials) != 2:
        raise SettingError(
            f"'{PREFIX}sasl.jaas.config' must give a user name and a password, for {' or '.join(_MECHANISMS)}"
        )
    return credentials
