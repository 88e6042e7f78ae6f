"""Opens the store and the input files for the commands that work on messages. None of it needs Polars."""

import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from io import BufferedReader
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, cast

from rsqldb.client.http.address import locate
from rsqldb.common import option_types
from rsqldb.common.config import load_config
from rsqldb.session.script import Script
from rsqldb_cli.options import Target
from rsqldb_storage import opening
from rsqldb_storage.errors import Error
from rsqldb_storage.protocol import DatabaseStore

if TYPE_CHECKING:
    from rsqldb.client.http.store import RemoteStore

AnyStore: TypeAlias = "DatabaseStore | RemoteStore"

_MAX_CHARACTER_BYTES = 4


def open_store(where: Target) -> AnyStore:
    if address := locate(where.data, where.url):
        from rsqldb.client.http.store import RemoteStore
        from rsqldb.client.http.transport import HttpTransport

        return RemoteStore(HttpTransport(address))
    return opening.open_store(where.data, load_config(where.config, where.data).storage)


def read_script(path: Path, variables: Mapping[str, str]) -> Script:
    from rsqldb.sql.parser.lexer import MAX_SCRIPT_CHARACTERS

    name = "<stdin>" if str(path) == "-" else str(path)
    with open_input(path) as file:
        data = file.read(MAX_SCRIPT_CHARACTERS * _MAX_CHARACTER_BYTES + 1)
    try:
        return Script(data.decode(), name, variables, follow="none")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Error(f"{name}:{line}: the script is not UTF-8; save it in that encoding") from None


def open_input(file: Path) -> AbstractContextManager[BufferedReader]:
    return nullcontext(cast(BufferedReader, sys.stdin.buffer)) if str(file) == "-" else file.open("rb")


def milliseconds(option: str, time: str) -> int:
    return option_types.read(option, time, option_types.instant_us) // 1000


def chosen_shards(store: AnyStore, topic: str, shard: int | None) -> range:
    count = store.topic(topic).config.shards
    if shard is not None and shard >= count:
        raise Error(f"the topic {topic} has no shard {shard}; its last is {count - 1}")
    return range(count) if shard is None else range(shard, shard + 1)
