"""Opening what the commands on messages work with. None of it needs Polars."""

import sys
from contextlib import AbstractContextManager, nullcontext
from io import BufferedReader
from pathlib import Path
from typing import cast

from rsqldb import quantities
from rsqldb.config import load_config
from rsqldb_storage.errors import Error
from rsqldb_storage.store import Store


def open_store(data: Path, config: Path | None) -> Store:
    return Store(data, load_config(config, data).storage)


def open_input(file: Path) -> AbstractContextManager[BufferedReader]:
    return nullcontext(cast(BufferedReader, sys.stdin.buffer)) if str(file) == "-" else file.open("rb")


def milliseconds(option: str, time: str) -> int:
    return quantities.read(option, time, quantities.instant_us) // 1000


def chosen_shards(store: Store, topic: str, shard: int | None) -> range:
    count = store.topic(topic).config.shards
    if shard is not None and shard >= count:
        raise Error(f"the topic {topic} has no shard {shard}; its last is {count - 1}")
    return range(count) if shard is None else range(shard, shard + 1)
