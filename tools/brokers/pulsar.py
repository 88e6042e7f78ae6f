"""Pulsar, standalone: a broker, its storage and its metadata in one process."""

import base64
import hmac
import json
import urllib.request
from pathlib import Path
from typing import Any

from tools.brokers.broker import HOST, PASSWORD, USER, Broker

_STANDALONE = Path(__file__).with_name("SweptStandalone.java")
_TOKEN_KEY = PASSWORD.encode() * 3  # At least 256 bits.


def token(role: str = USER, key: bytes = _TOKEN_KEY) -> str:
    def encoded(content: bytes) -> bytes:
        return base64.urlsafe_b64encode(content).rstrip(b"=")

    signed = encoded(b'{"alg":"HS256"}') + b"." + encoded(json.dumps({"sub": role}).encode())
    return (signed + b"." + encoded(hmac.digest(key, signed, "sha256"))).decode()


class Pulsar(Broker):
    """The namespace public/default is always open to all. If `secure`, every other one wants `token()`."""

    name, usual_port = "pulsar", 6650

    @property
    def client_ports(self) -> list[int]:
        return [self.port, self._admin_port]

    @property
    def _admin_port(self) -> int:
        return 8080 if self.port == self.usual_port else self.port + 1

    @property
    def service_url(self) -> str:
        return f"pulsar://{self.address}"

    @property
    def admin_url(self) -> str:
        return f"http://{HOST}:{self._admin_port}"

    @property
    def tls_urls(self) -> tuple[str, str]:
        """If `secure`: the service's and the admin API's."""
        return f"pulsar+ssl://{HOST}:{self.port + 2}", f"https://{HOST}:{self.port + 3}"

    def admin(self, method: str, path: str, body: object = None) -> Any:
        """Calls the REST API that pulsar-admin calls. `path` is what follows /admin/v2/."""
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {token()}"}
        content = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.admin_url}/admin/v2/{path}", content, headers, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
            return json.loads(reply.read() or "null")

    def _start(self) -> None:
        config = self._write_config("standalone.conf", self._broker_settings() | self.settings)
        metadata = self.folder / "metadata"
        options = ["--config", config, "--no-functions-worker", "--no-stream-storage", "--metadata-dir", metadata]
        options += ["--bookkeeper-dir", self.folder / "bookkeeper", "--bookkeeper-port", self.port + 4]
        self._launch(_STANDALONE.stem, f"rocksdb://{metadata}", *options, sources=[_STANDALONE])
        # The last thing that it makes, after public/default, is the topic of its transactions' coordinator.
        self._wait_until(lambda: self.admin("GET", "persistent/pulsar/system/partitioned?includeSystemTopic=true"))
        if self.secure:
            self.admin("POST", "namespaces/public/default/permissions/anonymous", ["produce", "consume"])

    def _broker_settings(self) -> dict[str, object]:
        settings: dict[str, object] = {
            "clusterName": "standalone",
            "bindAddress": HOST,
            "advertisedAddress": HOST,
            "brokerServicePort": self.port,
            "webServicePort": self._admin_port,
            "allowLoopback": True,
            "allowEphemeralPorts": True,  # Despite its name, this is what makes the bookie keep to the port given.
            "managedLedgerDefaultEnsembleSize": 1,
            "managedLedgerDefaultWriteQuorum": 1,
            "managedLedgerDefaultAckQuorum": 1,
            "loadBalancerEnabled": False,
            "brokerDeduplicationEnabled": True,
            "transactionCoordinatorEnabled": True,
            # By default Pulsar keeps only the messages that a subscription waits for, and drops idle topics.
            "defaultRetentionTimeInMinutes": -1,
            "defaultRetentionSizeInMB": -1,
            "brokerDeleteInactiveTopicsEnabled": False,
            # A restart may trim the compacted snapshots of transactions under the broker's own reader. It then stalls
            # topics for 30 s and drops their clients. Zero turns off compaction that nobody has asked for.
            "brokerServiceCompactionMonitorIntervalInSeconds": 0,
            "journalSyncData": self.sync_flush is not False,
            "diskUsageThreshold": 0.999,
            "diskUsageWarnThreshold": 0.99,
        }
        if self.cheap:
            settings |= {
                "journalMaxSizeMB": 16,
                "journalPreAllocSizeMB": 1,
                "defaultNumberOfNamespaceBundles": 1,
            }
        if self.secure:
            settings |= {
                "brokerServicePortTls": self.port + 2,
                "webServicePortTls": self.port + 3,
                "tlsCertificateFilePath": self._certificate().with_suffix(".crt"),
                "tlsKeyFilePath": self._certificate(),
                "authenticationEnabled": True,
                "authenticationProviders": "org.apache.pulsar.broker.authentication.AuthenticationProviderToken",
                "tokenSecretKey": f"data:;base64,{base64.b64encode(_TOKEN_KEY).decode()}",
                "anonymousUserRole": "anonymous",
                "authorizationEnabled": True,
                "superUserRoles": USER,
                "brokerClientAuthenticationPlugin": "org.apache.pulsar.client.impl.auth.AuthenticationToken",
                "brokerClientAuthenticationParameters": f"token:{token()}",
            }
        return settings
