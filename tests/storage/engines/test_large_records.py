"""Large records take a way of their own out of the commit log."""

import random

import numpy as np
import pytest

from rsqldb_storage.errors import CorruptionError
from rsqldb_storage.messages import Messages, Values
from rsqldb_storage.settings import StoreConfig, TopicConfig
from rsqldb_storage.store import Store


def batch(rng):
    count, size = rng.choice([1, 30, 400]), rng.choice([100, 50_000, 90_000, 90_000])
    holes = rng.choice([0, 0.2])

    def column(size):
        return Values.from_list([None if rng.random() < holes else rng.randbytes(size) for _ in range(count)])

    keys, tags = (column(1) if rng.random() < 0.5 else None for _ in range(2))
    times = np.arange(count) if rng.random() < 0.5 else None
    return Messages(column(size // count), keys, tags, times=times)


def rows(messages):
    texts = [column.to_list() if column else [None] * len(messages) for column in messages.text_columns]
    return list(zip(messages.offsets.tolist(), messages.times.tolist(), *texts, strict=True))


@pytest.mark.parametrize("seed", range(6))
def test_pages_are_those_of_the_memory_engine(tmp_path, seed):
    rng = random.Random(seed)
    config = StoreConfig(flush="async", engines={"commitlog": {"segment_bytes": 1 << 20}})
    with Store(tmp_path, config, clock=lambda: 7, background=False) as store:
        for engine in ("commitlog", "memory"):
            store.create_topic(engine, TopicConfig(storage_type=engine, compact=seed == 0))
        for number in range(30):
            messages = batch(rng)
            store.alter_topic("commitlog", compression="lz4" if seed == 1 and number % 5 == 0 else "none")
            for engine in ("commitlog", "memory"):
                store.write(engine, messages)
        store.clean()
        for _ in range(25):
            offset = rng.randrange(store.bounds("memory", 0).next_offset)
            limits = {"max_messages": rng.choice([1, 500, 10**6]), "max_bytes": rng.choice([1, 300_000, 10**9])}
            found, wanted = (store.read(engine, 0, offset, **limits) for engine in ("commitlog", "memory"))
            assert (rows(found.messages), found.next_offset) == (rows(wanted.messages), wanted.next_offset)


@pytest.mark.parametrize("harm", ["header", "values", "cut"])
def test_damage_is_reported_by_the_process_that_wrote_and_read_the_record(tmp_path, harm):
    with Store(tmp_path, background=False) as store:
        store.create_topic("t")
        store.write("t", Messages.of([b"x" * 100_000]))
        assert store.read("t", 0, 0).messages.values[0] == b"x" * 100_000
        with next(tmp_path.rglob("*.log")).open("r+b") as file:
            at = file.read().index(b"xxxx")
            file.seek(at - 50 if harm == "header" else at + 5000)
            file.truncate() if harm == "cut" else file.write(b"\xff")
        with pytest.raises(CorruptionError, match=r"damage at byte \d+ of .*\.log"):
            store.read("t", 0, 0)
