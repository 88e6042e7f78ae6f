"""RocketMQ: a name server at `address`, and one broker at `broker_address`."""

import json
import socket
import struct
import tempfile
from pathlib import Path

from tools.brokers import java
from tools.brokers.broker import HOST, PASSWORD, USER, Broker

_NAME_SERVER = "org.apache.rocketmq.namesrv.NamesrvStartup"
_BROKER = "org.apache.rocketmq.broker.BrokerStartup"
_GET_CLUSTER_INFO = 106
_AUTHENTICATION = "org.apache.rocketmq.auth.authentication.provider"
_AUTHORIZATION = "org.apache.rocketmq.auth.authorization.provider"


def mqadmin(name_server: str, command: str, *arguments: object, credentials: tuple[str, str] | None = None) -> str:
    """What RocketMQ's admin tool prints. It also prints its failures, and ends with success all the same."""
    main = "org.apache.rocketmq.tools.command.MQAdminStartup"
    with tempfile.TemporaryDirectory() as home:
        if credentials:
            Path(home, "conf").mkdir()
            Path(home, "conf/tools.yml").write_text(
                json.dumps({"accessKey": credentials[0], "secretKey": credentials[1]})
            )
        return java.run("rocketmq", main, command, "-n", name_server, *arguments, flags=[f"-Drocketmq.home.dir={home}"])


class RocketMQ(Broker):
    """If `secure`, USER and PASSWORD are the access key and secret of a user who may do everything."""

    name, usual_port = "rocketmq", 9876
    cluster, broker_name = "DefaultCluster", "broker-a"

    @property
    def client_ports(self) -> list[int]:
        return [self.port, self.port + 2, self.port + 4]  # The broker also listens two below its port.

    @property
    def broker_address(self) -> str:
        return f"{HOST}:{self.port + 4}"

    def mqadmin(self, command: str, *arguments: object) -> str:
        return mqadmin(self.address, command, *arguments, credentials=(USER, PASSWORD) if self.secure else None)

    def _start(self) -> None:
        name_server = {"listenPort": self.port, "bindAddress": HOST}
        self._launch(_NAME_SERVER, "-c", self._write_config("namesrv.conf", name_server))
        self._wait_for_line(_NAME_SERVER, "boot success")
        self._launch(_BROKER, "-c", self._write_config("broker.conf", self._broker_settings() | self.settings))
        self._wait_for_line(_BROKER, "boot success")
        self._wait_until(self._is_registered)

    def _is_registered(self) -> bool:
        header = json.dumps({"code": _GET_CLUSTER_INFO, "flag": 0, "opaque": 1}).encode()
        with socket.create_connection((HOST, self.port), 10) as connection, connection.makefile("rb") as reply:
            connection.sendall(struct.pack(">ii", 4 + len(header), len(header)) + header)
            return self.broker_address.encode() in reply.read(int.from_bytes(reply.read(4)))

    def _broker_settings(self) -> dict[str, object]:
        settings: dict[str, object] = {
            "namesrvAddr": self.address,
            "brokerClusterName": self.cluster,
            "brokerName": self.broker_name,
            "brokerIP1": HOST,
            "brokerIP2": HOST,
            "bindAddress": HOST,
            "listenPort": self.port + 4,
            "haListenPort": self.port + 5,
            "storePathRootDir": self.folder / "store",
            "flushDiskType": "SYNC_FLUSH" if self.sync_flush else "ASYNC_FLUSH",
            "registerNameServerPeriod": 10_000,
            "diskMaxUsedSpaceRatio": 95,
        }
        if self.cheap:
            settings |= {
                "mappedFileSizeCommitLog": 16 << 20,
                "mappedFileSizeConsumeQueue": 200_000,
                "mappedFileSizeTimerLog": 1 << 20,
                "compactionMappedFileSize": 16 << 20,
                "compactionCqMappedFileSize": 460_000,
                "maxHashSlotNum": 10_000,
                "maxIndexNum": 400_000,
                # On a busy machine the broker would otherwise turn away requests that have waited 200 ms.
                "brokerFastFailureEnable": False,
                "osPageCacheBusyTimeOutMills": 60_000,  # And all sends, while one has taken a second.
                "cleanFileForciblyEnable": False,  # On a disk that is 85% full, it would delete what tests still need.
            }
        if self.secure:
            settings |= {
                "authenticationEnabled": True,
                "authenticationMetadataProvider": f"{_AUTHENTICATION}.LocalAuthenticationMetadataProvider",
                "authorizationEnabled": True,
                "authorizationMetadataProvider": f"{_AUTHORIZATION}.LocalAuthorizationMetadataProvider",
                "initAuthenticationUser": json.dumps({"username": USER, "password": PASSWORD}),
                "innerClientAuthenticationCredentials": json.dumps({"accessKey": USER, "secretKey": PASSWORD}),
            }
        return settings
