"""The ticket job, broker to broker, beside a bare read-and-write loop on the same client; and on Kafka, Quix Streams.

Each is a whole process. The ticket job's ratio leaves out start-up, which is timed by a run with nothing to read; those
beside Quix Streams include it. Ours writes exactly once, and the others do not. The brokers are those of
`python -m tools.brokers fetch`, and the first run installs Quix Streams in an environment of its own.

usage: python benchmarks/brokers.py [rocketmq] [kafka] [pulsar] [quix] [--scale 1.0] [--environments DIR]
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from rsqldb_storage.brokers.address import BrokerAddress
from rsqldb_storage.brokers.store import BrokerStore
from rsqldb_storage.messages import Messages
from rsqldb_storage.settings import TopicConfig
from tools.brokers import namespace
from tools.brokers.__main__ import BROKERS
from tools.brokers.broker import Broker
from tools.brokers.pulsar import Pulsar

JOBS = Path(__file__).resolve().with_name("brokers_jobs")
TICKETS = Path(__file__).resolve().parents[1] / "samples/tickets/tickets.sql"
PURCHASES = {"rocketmq": 1_000_000, "kafka": 4_000_000, "pulsar": 1_000_000}
USERS, SHARDS, WRITE_MESSAGES = 10_000, 4, 50_000
VISITS, VISITORS, VISITS_A_WINDOW = 600_000, 1000, 60_000
LEAST_OF_BARE_LOOP = 0.7
LEAST_TIMES_QUIX = 3.0


def install_quix(environments: Path) -> str:
    python, done = environments / "quix/bin/python", environments / "quix/installed"
    if not done.exists():
        subprocess.run(["uv", "venv", "-q", "--allow-existing", "-p", "3.11", environments / "quix"], check=True)
        install = ["uv", "pip", "install", "-q", "--compile-bytecode", "-p", str(python), "quixstreams==3.28.*"]
        subprocess.run(install, check=True)
        done.touch()
    return str(python)


def timed(label: str, command: list[object], folder: Path, messages: int) -> float:
    """Gives its seconds."""
    began_s, cpu_s = time.monotonic(), -sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True, check=False)
    taken_s, cpu_s = time.monotonic() - began_s, cpu_s + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    if done.returncode:
        sys.exit(f"{label} failed:\n{done.stderr}")
    rate = f"{messages / taken_s:12,.0f} messages a second" if messages else ""
    print(f"  {label:28} {taken_s:6.2f} s {cpu_s:6.2f} s of CPU {rate}", flush=True)
    return taken_s


def judge(label: str, ratio: float, least: float) -> bool:
    print(f"  {label:28} {ratio:6.2f}     target: at least {least}{'' if ratio >= least else '   MISSED'}", flush=True)
    return ratio >= least


def fill(store: BrokerStore, topic: str, lines: list[str], keys: list[str] | None = None) -> None:
    store.create_topic(topic, TopicConfig(shards=SHARDS))
    for start in range(0, len(lines), WRITE_MESSAGES):
        part = slice(start, start + WRITE_MESSAGES)
        store.write(topic, Messages.of(lines[part], keys and keys[part]))


def values(store: BrokerStore, topic: str) -> Iterator[bytes]:
    for shard, (offset, end_offset) in enumerate(store.shard_bounds(topic)):
        while offset < end_offset:
            messages, offset = store.read(topic, shard, offset, end_offset=end_offset)
            yield from filter(None, messages.values.to_list())


def race_tickets(broker: Broker, store: BrokerStore, ours: list[object], folder: Path, count: int) -> bool:
    print(f"{store.target.kind.title}: the ticket job, {count:,} purchases")
    buyers = np.random.default_rng(0).integers(USERS, size=count).tolist()
    bought = '{"ticket_id":"ticket-%d","user_id":"user-%d","event_time":1735689600000}'
    fill(store, "user_info_topic", [f'{{"user_id":"user-{n}","user_name":"Name {n}"}}' for n in range(USERS)])
    fill(store, "ticket_purchase_topic", [bought % pair for pair in enumerate(buyers)])
    for topic in ("copies", "purchase_detail_sink"):
        store.create_topic(topic, TopicConfig(shards=SHARDS))
    loop = [sys.executable, JOBS / "bare_loops.py", broker.name, broker.address, "ticket_purchase_topic", "copies"]
    bare_s = timed("bare loop", [*loop, SHARDS, count], folder, count)
    bare_s -= timed("  its start-up", [*loop, 0, 0], folder, 0)
    ours_s = timed("rsqldb", [*ours, TICKETS], folder, count)
    ours_s -= timed("  its start-up", [*ours, TICKETS], folder, 0)
    detail = b'{"ticket_id":"ticket-%d","user_name":"Name %d","event_time":1735689600000}'
    if sum(map(hash, values(store, "purchase_detail_sink"))) != sum(hash(detail % pair) for pair in enumerate(buyers)):
        sys.exit("the job wrote the wrong rows")
    return judge("of the bare loop's rate", bare_s / ours_s, LEAST_OF_BARE_LOOP)


def race_quix(broker: Broker, store: BrokerStore, ours: list[object], folder: Path, count: int, python: str) -> bool:
    """One more visit of each visitor closes the last window. Visits are keyed, so Quix needs no shuffle."""
    windows = max(count // VISITS_A_WINDOW, 1)
    numbers = range(count := windows * VISITS_A_WINDOW + VISITORS)
    lines = [f'{{"visitor":"v{n % VISITORS}","page":{n % 10},"at":{1735689600000 + n}}}' for n in numbers]
    fill(store, "visits", lines, [f"v{n % VISITORS}" for n in numbers])
    met = []
    for job, outputs in (("filter", count // 10), ("count", windows * VISITORS)):
        print(f"Kafka: a {'filter' if job == 'filter' else 'windowed count'}, {count:,} visits")
        for topic in (f"{job}_quix", f"{job}_ours"):
            store.create_topic(topic, TopicConfig(shards=SHARDS))
        theirs_s = timed("Quix Streams", [python, JOBS / "with_quix.py", broker.address, job, outputs], folder, count)
        ours_s = timed("rsqldb", [*ours, JOBS / f"{job}.sql"], folder, count)
        quix_rows, our_rows = (
            sorted(tuple(json.loads(value).values()) for value in values(store, f"{job}_{side}"))
            for side in ("quix", "ours")
        )
        if quix_rows != our_rows or len(our_rows) != outputs:
            sys.exit(f"Quix Streams wrote {len(quix_rows)} rows and rsqldb {len(our_rows)}, which are not the same")
        met.append(judge("times Quix Streams' rate", theirs_s / ours_s, LEAST_TIMES_QUIX))
    return all(met)


def race_on(name: str, races: list[str], scale: float, quix_python: str) -> bool:
    with tempfile.TemporaryDirectory() as scratch, BROKERS[name](Path(scratch, "broker"), cheap=False) as broker:
        folder, url = Path(scratch), f"{name}://{broker.address}"
        options = {"admin-url": broker.admin_url} if isinstance(broker, Pulsar) else {}
        lines = [f'[message_storage]\nbroker = "{url}"\n[message_storage.{name}]']
        (folder / "broker.toml").write_text("\n".join(lines + [f'{key} = "{text}"' for key, text in options.items()]))
        ours: list[object] = [sys.executable, "-m", "rsqldb_cli", "run", "--data", "data", "--config", "broker.toml"]
        target, met = BrokerAddress.of_url(url), True
        with BrokerStore(BrokerAddress(target.kind, {**target.options, **options})) as store:
            # A new broker makes its own topics, and compiles its code, at first use.
            timed(f"(warming {name} up)", [*ours, JOBS / "warm_up.sql"], folder, 0)
            if name in races:
                met &= race_tickets(broker, store, ours, folder, int(PURCHASES[name] * scale))
            if name == "kafka" and "quix" in races:
                met &= race_quix(broker, store, ours, folder, int(VISITS * scale), quix_python)
        return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("races", nargs="*", help="by default, all")
    parser.add_argument("--scale", type=float, default=1.0, help="of the numbers of messages")
    parser.add_argument("--environments", type=Path, default=Path.home() / ".cache/rsqldb-benchmarks")
    given = parser.parse_args()
    races = given.races or [*BROKERS, "quix"]
    if unknown := set(races) - {*BROKERS, "quix"}:
        parser.error(f"there is no race {min(unknown)}")
    quix_python = install_quix(given.environments.resolve()) if "quix" in races else ""
    namespace.enter()
    names = [name for name in BROKERS if name in races or (name == "kafka" and "quix" in races)]
    return int(not all([race_on(name, races, given.scale, quix_python) for name in names]))  # noqa: C419  All must run.


if __name__ == "__main__":
    sys.exit(main())
