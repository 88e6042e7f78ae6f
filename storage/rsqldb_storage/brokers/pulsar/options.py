"""The connection options of a Pulsar cluster."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from rsqldb_storage.brokers.broker import BrokerConfig
from rsqldb_storage.errors import SettingError
from rsqldb_storage.settings import check_choice

OPTIONS = ("admin-url", "token", "pulsar.namespace", "tls.ca-file", "compression", "sink.delivery-guarantee")
_HOST = r"(?:[A-Za-z0-9_.-]+|\[[0-9A-Fa-f:]+\])"
_PORT = r"(?::[0-9]{1,5})?"
_SERVICE_URL = re.compile(rf"(?:pulsar(?P<tls>\+ssl)?://)?(?P<hosts>(?P<first>{_HOST}){_PORT}(?:,{_HOST}{_PORT})*)/?")
_ADMIN_URL = re.compile(rf"https?://{_HOST}{_PORT}(?:/[A-Za-z0-9_./-]*)?")


@dataclass(frozen=True)
class Options:
    service_url: str
    admin_url: str
    token: str | None = field(repr=False)
    namespace: str
    ca_file: str | None
    compression: str
    exactly_once: bool
    timeout_s: float

    def split(self, topic: str) -> tuple[str, str]:
        """The namespace of a short or a full name, and the rest of it."""
        if not topic.startswith("persistent://"):
            return self.namespace, topic
        tenant, namespace, rest = topic.removeprefix("persistent://").split("/", 2)
        return f"{tenant}/{namespace}", rest

    @staticmethod
    def of(broker_config: BrokerConfig) -> "Options":
        given = {name: value.strip() for name, value in broker_config.options.items()}
        if not (service := _SERVICE_URL.fullmatch(broker_config.address.strip())):
            raise SettingError("'service-url' must be like pulsar://host:6650 or pulsar+ssl://host:6651")
        usual_admin_url = ("https://{}:8443" if service["tls"] else "http://{}:8080").format(service["first"])
        if not _ADMIN_URL.fullmatch(admin_url := given.get("admin-url", usual_admin_url)):
            raise SettingError("'admin-url' must be like http://host:8080 or https://host:8443")
        if not re.fullmatch(r"\w[\w=:.-]*/\w[\w=:.-]*", namespace := given.get("pulsar.namespace", "public/default")):
            raise SettingError(f"'pulsar.namespace' must be like 'tenant/namespace', not {namespace!r}")
        if not re.fullmatch("[!-~]*", given.get("token", "")):
            raise SettingError("'token' has a space or a character that no token has")
        if (ca_file := given.get("tls.ca-file")) and not Path(ca_file).is_file():
            raise SettingError(f"'tls.ca-file' is {ca_file!r}, and there is no such file")
        compression = given.get("compression", "none").lower()
        check_choice("'compression'", compression, ("none", "lz4", "zlib", "zstd", "snappy"))
        guarantee = given.get("sink.delivery-guarantee", "exactly-once").lower()
        check_choice("'sink.delivery-guarantee'", guarantee, ("exactly-once", "at-least-once"))
        return Options(
            f"pulsar{service['tls'] or ''}://{service['hosts']}",
            admin_url.rstrip("/"),
            given.get("token") or None,
            namespace,
            ca_file or None,
            compression,
            guarantee == "exactly-once",
            broker_config.timeout_s,
        )
