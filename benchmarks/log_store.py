"""The commit log against plain files, and the rate of each other engine.

python benchmarks/log_store.py [--messages 10000000] [--folder DIR]
"""

import argparse
import itertools
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from rsqldb_storage.messages import Messages, Values
from rsqldb_storage.settings import StoreConfig, TopicConfig
from rsqldb_storage.store import Store

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.storage.servers import REMOTE_ENGINES, MissingServerError, Server

MESSAGE_BYTES = 200
BATCH_MESSAGES = 1000
ROUNDS = 3


def make_batches():
    rng = random.Random(0)
    lines = [[rng.randbytes(MESSAGE_BYTES // 2).hex() for _ in range(BATCH_MESSAGES)] for _ in range(16)]
    return [Messages.of(batch) for batch in lines]


BATCHES = make_batches()


def batches(messages):
    return itertools.islice(itertools.cycle(BATCHES), messages // BATCH_MESSAGES)


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def drop_from_cache(folder):
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def plain_file(folder, messages, flush):
    """Seconds to write the same bytes, and to read them back a batch at a time: from the cache, then from the disk."""

    def write():
        with (folder / "plain").open("wb", buffering=0) as file:
            for batch in batches(messages):
                file.write(batch.values.data)
                if flush == "sync":
                    os.fsync(file.fileno())
            os.fsync(file.fileno())

    def read():
        with (folder / "plain").open("rb", buffering=0) as file:
            while file.read(BATCHES[0].size_bytes):
                pass

    times = seconds(write), seconds(read)
    drop_from_cache(folder)
    return *times, seconds(read)


def log_store(folder, messages, flush, shards=4, config=None):
    """The same for a store. Under either policy, everything is durable before the clock stops."""

    def write():
        for number, batch in enumerate(batches(messages)):
            store.write("t", batch, shard=number % shards)
        store.flush()

    def read():
        count = 0
        for shard in range(shards):
            offset, end = store.bounds("t", shard)
            while offset < end:
                page, offset = store.read("t", shard, offset)
                count += len(page)
        assert count == messages // BATCH_MESSAGES * BATCH_MESSAGES

    with Store(folder / "store", replace(config or StoreConfig(), flush=flush)) as store:
        store.create_topic("t", TopicConfig(shards=shards))
        times = seconds(write), seconds(read)
    if config is not None:
        return times
    drop_from_cache(folder)
    with Store(folder / "store") as store:
        return *times, seconds(read)


def median_seconds(parent, contestants):
    """They take turns, so that a busy moment does not fall on one alone."""
    times = [[] for _ in contestants]
    for _ in range(ROUNDS):
        for taken, contestant in zip(times, contestants, strict=True):
            with tempfile.TemporaryDirectory(dir=parent) as folder:
                taken.append(contestant(Path(folder)))
    return [np.median(taken, axis=0) for taken in times]


def rate(messages, elapsed_s):
    return f"{messages * MESSAGE_BYTES / elapsed_s / 1e6:6,.0f} MB/s {messages / elapsed_s / 1e6:6.2f} M messages/s"


def report(name, detail, ratio, *, at_least=None, at_most=None):
    is_met = ratio >= at_least if at_most is None else ratio <= at_most
    target = f"at least {at_least}" if at_most is None else f"at most {at_most}"
    print(f"{name:<28}{detail:<36} ratio {ratio:5.2f}, {target}: {'met' if is_met else 'MISSED'}", flush=True)
    return is_met


def throughput(parent, messages):
    for flush in ("sync", "async"):
        plain, few, many = median_seconds(
            parent,
            [
                lambda folder, flush=flush: plain_file(folder, messages, flush),
                lambda folder, flush=flush: log_store(folder, messages, flush),
                lambda folder, flush=flush: log_store(folder, messages, flush, shards=1000),
            ],
        )
        yield report(f"append {flush} / plain", rate(messages, few[0]), plain[0] / few[0], at_least=0.4)
        yield report(f"1,000 shards {flush} / 4", rate(messages, many[0]), few[0] / many[0], at_least=0.5)
    yield report("read from disk / plain", rate(messages, few[2]), plain[2] / few[2], at_least=0.4)
    yield report("read from cache / plain", rate(messages, few[1]), plain[1] / few[1], at_least=0.4)


def fill(folder, messages):
    """Each message has its number as its key and as its time."""
    with Store(folder, StoreConfig(flush="async")) as store:
        store.create_topic("t")
        for number, batch in enumerate(batches(messages)):
            numbers = np.arange(BATCH_MESSAGES) + number * BATCH_MESSAGES
            lines = np.full((BATCH_MESSAGES, 11), ord("\n"), np.uint8)
            lines[:, :10] = numbers[:, None] // 10 ** np.arange(9, -1, -1) % 10 + ord("0")
            store.write("t", replace(batch, keys=Values.from_lines(lines.tobytes()), times=numbers))


def look_up_seconds(folder, messages):
    def timed(find):
        wanted = random.Random(0).sample(range(messages), 300)
        start = time.perf_counter()
        assert [find(number) for number in wanted] == wanted
        return (time.perf_counter() - start) / len(wanted)

    opening_s = statistics.median(seconds(lambda: Store(folder).close()) for _ in range(30))
    with Store(folder) as store:
        store.read_by_key("t", 0, b"")  # The first look-up checks the CRCs of the index files.
        return (
            opening_s,
            timed(lambda number: store.read("t", 0, number, max_messages=1).messages.times[0]),
            timed(lambda number: store.read_by_key("t", 0, b"%010d" % number).offsets[0]),
            timed(lambda number: store.offset_for_time("t", 0, number)),
        )


def growth(parent, messages):
    sizes = [messages // 10 // BATCH_MESSAGES * BATCH_MESSAGES, messages // BATCH_MESSAGES * BATCH_MESSAGES]
    for size in sizes:
        fill(parent / str(size), size)
    small, large = median_seconds(parent, [lambda _, n=size: look_up_seconds(parent / str(n), n) for size in sizes])
    for name, before, after in zip(("open", "find offset", "find key", "find time"), small, large, strict=True):
        detail = f"{before * 1e3:.2f} ms, then {after * 1e3:.2f} ms"
        yield report(f"{name}, tenfold size", detail, after / before, at_most=2)
    for size in sizes:
        shutil.rmtree(parent / str(size))


def other_engines(parent, messages):
    for engine in ("memory", "rocksdb", *REMOTE_ENGINES):
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=parent)))
            try:
                settings = stack.enter_context(Server(engine, folder)).settings if engine in REMOTE_ENGINES else {}
            except MissingServerError as error:
                print(f"{engine:<10}{error}")
                continue
            write_s, read_s = log_store(
                folder, messages, "sync", config=StoreConfig(engine, engines={engine: settings})
            )
            print(f"{engine:<10}append {rate(messages, write_s)}   read {rate(messages, read_s)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=10_000_000, help="the largest store (at least 100,000)")
    parser.add_argument("--folder", type=Path, help="where to write; by default the system's temporary folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        results = [*throughput(Path(folder), arguments.messages // 5), *growth(Path(folder), arguments.messages)]
        other_engines(Path(folder), arguments.messages // 40)
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
