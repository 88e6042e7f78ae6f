"""From mosquitto_pub to mosquitto_sub, through `rsqldb serve` under each flush policy, and through Mosquitto.

    python -m benchmarks.protocols.mqtt_rates [--messages N] [--rounds N]

Mosquitto acknowledges from memory, and rsqldb once it has stored the message. The clients keep 20 messages in flight.
The servers take turns, and the best round of each counts. There is no target.
"""

import argparse
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import mqtt5

from tools.brokers import namespace

PORTS = {"sync": 1884, "async": 1885, "Mosquitto": 1883}
LINE = b"x" * 100 + b"\n"
MOSQUITTO = "listener 1883 127.0.0.1\nallow_anonymous true\nmax_queued_messages 0\nset_tcp_nodelay true\nuser root\n"


class Case(NamedTuple):
    qos: int
    publishers: int = 1
    subscribers: int = 1


CASES = {
    "QoS 0": Case(0),
    "QoS 1": Case(1),
    "QoS 2": Case(2),
    "QoS 1, 16 publishers": Case(1, publishers=16),
    "QoS 0, 8 subscribers": Case(0, subscribers=8),
}


@contextmanager
def running(name: str, folder: Path) -> Iterator[None]:
    config = folder / f"{name}.conf"
    if name == "Mosquitto":
        config.write_text(MOSQUITTO)
        command = ["mosquitto", "-c", config]
    else:
        config.write_text(f'[message_storage]\nflush = "{name}"\n[server]\nport = 0\nmqtt_port = {PORTS[name]}\n')
        command = [sys.executable, "-m", "rsqldb_cli", "serve", "--data", folder / name, "--config", config]
    with (folder / f"{name}.log").open("w+") as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while subprocess.run(client("pub", PORTS[name], "-t", "up", "-n"), capture_output=True).returncode:
                assert process.poll() is None, Path(log.name).read_text()
                time.sleep(0.1)
            yield
        finally:
            process.kill()


def client(kind: str, port: int, *options: object) -> list[str]:
    return [f"mosquitto_{kind}", "-h", "127.0.0.1", "-p", str(port), "--nodelay", *map(str, options)]


def rate(port: int, case: Case, messages: int, folder: Path) -> float:
    """Of messages that reach a subscriber, counted at each."""
    topic, each = uuid.uuid4().hex, messages // case.publishers
    (lines := folder / "lines").write_bytes(LINE * each)
    subprocess.run(client("pub", port, "-t", f"{topic}/ready", "-r", "-q", 1, "-m", "ready"), check=True)
    reading = client("sub", port, "-t", f"{topic}/+", "-q", case.qos, "-C", each * case.publishers + 1)
    outputs = [folder / f"out{number}" for number in range(case.subscribers)]
    with ExitStack() as stack:
        readers = [subprocess.Popen(reading, stdout=stack.enter_context(file.open("w"))) for file in outputs]
        while not all(file.stat().st_size for file in outputs):
            time.sleep(0.01)
        began_s = time.perf_counter()
        for number in range(case.publishers):
            writing = client("pub", port, "-t", f"{topic}/{number}", "-q", case.qos, "-l")
            stack.enter_context(subprocess.Popen(writing, stdin=stack.enter_context(lines.open())))
        for reader in readers:
            reader.wait(60)
        return each * case.publishers * case.subscribers / (time.perf_counter() - began_s)


def latency_ms(port: int) -> float:
    """The median time from publishing at QoS 1 to having both the acknowledgement and the message."""
    wanted = mqtt5.TopicFilter("echo", max_qos=mqtt5.QoS.AT_MOST_ONCE)
    message = mqtt5.PublishPacket("echo", LINE, qos=mqtt5.QoS.AT_LEAST_ONCE, packet_id=1)
    with socket.create_connection(("127.0.0.1", port)) as connection, connection.makefile("rb") as replies:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def exchange(packet: bytes, count: int) -> float:
            began_s = time.perf_counter()
            connection.sendall(packet)
            for _ in range(count):
                replies.read(replies.read(2)[1])
            return (time.perf_counter() - began_s) * 1000

        exchange(mqtt5.ConnectPacket("echo", clean_start=True).write(), 1)
        exchange(mqtt5.SubscribePacket(1, [wanted]).write(), 1)
        return statistics.median(exchange(message.write(), 2) for _ in range(500))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--messages", type=int, default=30_000, help="of 100 bytes, in each round; at most 65,000")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    namespace.enter()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for name in PORTS:
            stack.enter_context(running(name, folder))
        print(f"{'messages a second':24}{'sync flush':>12}{'async flush':>12}{'Mosquitto':>12}{'ratios':>14}")
        for title, case in CASES.items():
            turns = [[rate(to, case, options.messages, folder) for to in PORTS.values()] for _ in range(options.rounds)]
            flushed, unflushed, theirs = map(max, zip(*turns, strict=True))
            ratios = f"{flushed / theirs:7.2f}{unflushed / theirs:7.2f}"
            print(f"{title:24}{flushed:12,.0f}{unflushed:12,.0f}{theirs:12,.0f}{ratios}")
        print(f"{'latency, ms':24}" + "".join(f"{latency_ms(port):12.2f}" for port in PORTS.values()))


if __name__ == "__main__":
    main()
