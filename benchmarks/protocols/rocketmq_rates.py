"""Send with RocketMQ's Java producer, to `rsqldb serve` and to RocketMQ, under each flush policy.

    python -m benchmarks.protocols.rocketmq_rates [--seconds S] [--rounds N] [--flush sync|async]

Each message has a tag and a key, and the topic has four queues. The servers take turns after the JVMs have warmed up,
and the best round of each counts.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tools.brokers import java, namespace
from tools.brokers.rocketmq import RocketMQ

TARGET = 0.5


class Case(NamedTuple):
    threads: int
    in_flight: int = 0  # Of asynchronous sends.
    batch: int = 1
    body_bytes: int = 128


CASES = {
    "single, 1 thread": Case(1),
    "single, 64 threads": Case(64),
    "single, asynchronous": Case(1, in_flight=512),
    "batches of 32, 16 threads": Case(16, batch=32),
    "batches of 500, 4 threads": Case(4, batch=500),
}


@contextmanager
def rsqldb(folder: Path, flush: str) -> Iterator[str]:
    (config := folder / "server.toml").write_text(f'[message_storage]\nflush = "{flush}"\n')
    options = ["--data", folder / "rsqldb", "--config", config, "--port", "0", "--rocketmq-port", "0"]
    with subprocess.Popen(
        [sys.executable, "-m", "rsqldb_cli", "serve", *options], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            port = next(found[1] for line in process.stderr if (found := re.search(r"rocketmq.* port (\d+)", line)))
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


def measure(client: subprocess.Popen[str], address: str, seconds: float, case: Case) -> float:
    print(address, seconds, *case, file=client.stdin, flush=True)
    return float(client.stdout.readline())


def compare(client: subprocess.Popen[str], flush: str, seconds: float, rounds: int) -> None:
    # Under load RocketMQ would otherwise turn away the sends that have waited 200 ms.
    options = {"cheap": False, "sync_flush": flush == "sync", "settings": {"brokerFastFailureEnable": False}}
    with (
        tempfile.TemporaryDirectory() as folder,
        rsqldb(Path(folder), flush) as address,
        RocketMQ(Path(folder, "rocketmq"), **options) as rocketmq,
    ):
        for case in CASES.values():
            measure(client, rocketmq.address, 3 * seconds, case)
        for title, case in CASES.items():
            rates = [[measure(client, to, seconds, case) for to in (address, rocketmq.address)] for _ in range(rounds)]
            ours, theirs = map(max, zip(*rates, strict=True))
            verdict = "" if ours / theirs >= TARGET else "  MISSED"
            print(
                f"{f'{flush} flush: {title}':40}{ours:12,.0f}{theirs:12,.0f}{ours / theirs:8.2f}{TARGET:8.2f}{verdict}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=1.5, help="of each round")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--flush", choices=["sync", "async"], help="both, unless given")
    options = parser.parse_args()
    namespace.enter()
    source = Path(__file__).with_name("RocketMQLoad.java")
    command = java.command("rocketmq", "RocketMQLoad", sources=[source], cheap=False)
    print(f"{'messages a second':40}{'rsqldb':>12}{'RocketMQ':>12}{'ratio':>8}{'target':>8}")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as client:
        for flush in [options.flush] if options.flush else ["sync", "async"]:
            compare(client, flush, options.seconds, options.rounds)


if __name__ == "__main__":
    main()
