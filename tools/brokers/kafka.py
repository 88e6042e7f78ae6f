"""Kafka: one process that is both broker and controller."""

from tools.brokers import java
from tools.brokers.broker import HOST, PASSWORD, USER, Broker

_BROKER = "kafka.Kafka"
_CLUSTER_ID = "cnNxbGRiLXRlc3Qta2Fma2"
_LOGIN = "org.apache.kafka.common.security.plain.PlainLoginModule required"


class Kafka(Broker):
    """`address` is always open to all. If `secure`, `secure_address` wants TLS and SASL/PLAIN as USER and PASSWORD."""

    name, usual_port = "kafka", 9092

    @property
    def client_ports(self) -> list[int]:
        return [self.port, self.port + 2] if self.secure else [self.port]

    @property
    def secure_address(self) -> str:
        return f"{HOST}:{self.port + 2}"

    def tool(self, name: str, *arguments: object) -> str:
        """What a tool prints: `TopicCommand` or `consumer.group.ConsumerGroupCommand`, say."""
        return java.run("kafka", f"org.apache.kafka.tools.{name}", "--bootstrap-server", self.address, *arguments)

    def _start(self) -> None:
        config = self._write_config("server.properties", self._broker_settings() | self.settings)
        if not (self.folder / "data/meta.properties").exists():
            java.run("kafka", "kafka.tools.StorageTool", "format", "-t", _CLUSTER_ID, "-c", config)
        self._launch(_BROKER, config, flags=["-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info"])
        self._wait_for_line(_BROKER, "Kafka Server started")

    def _broker_settings(self) -> dict[str, object]:
        listeners = f"PLAINTEXT://{self.address}" + (f",SASL_SSL://{self.secure_address}" if self.secure else "")
        settings: dict[str, object] = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{HOST}:{self.port + 1}",
            "controller.listener.names": "CONTROLLER",
            "listeners": f"{listeners},CONTROLLER://{HOST}:{self.port + 1}",
            "listener.security.protocol.map": "CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL",
            "advertised.listeners": listeners,
            "log.dirs": self.folder / "data",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.num.partitions": 1,
            "group.initial.rebalance.delay.ms": 0,
        }
        if self.cheap:
            settings |= {
                "log.segment.bytes": 16 << 20,
                "log.index.size.max.bytes": 1 << 18,
                "log.cleaner.dedupe.buffer.size": 4 << 20,
                "broker.heartbeat.interval.ms": 500,
            }
        if self.sync_flush:
            settings["log.flush.interval.messages"] = 1
        if self.secure:
            settings |= {
                "sasl.enabled.mechanisms": "PLAIN",
                "listener.name.sasl_ssl.plain.sasl.jaas.config": f'{_LOGIN} user_{USER}="{PASSWORD}";',
                "ssl.keystore.type": "PEM",
                "ssl.keystore.location": self._certificate(),
            }
        return settings
