"""`rsqldb backup`: copies a database, running or not, into a data folder."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import msgpack

from rsqldb.client.http.address import Address, locate
from rsqldb.client.http.transport import HttpTransport
from rsqldb.common.config import load_config
from rsqldb_cli.options import Target
from rsqldb_cli.output import terminal
from rsqldb_storage.backup.folder import write_backup
from rsqldb_storage.backup.snapshot import Entry, Inventory, StoreSnapshot
from rsqldb_storage.opening import open_store


def backup(folder: Path, source: Target) -> None:
    address = locate(source.data, source.url)
    with terminal.working("backing up", lambda: (0, None, "")):
        size = write_backup(folder, partial(_from_process, address) if address else partial(_from_folder, source))
    kept = f", and kept {size.kept_bytes:,} of the earlier backup" * bool(size.kept_bytes)
    terminal.say(f"copied {size.copied_bytes:,} bytes to {folder}{kept}")


def _from_folder(source: Target, earlier: Inventory) -> Iterator[Entry]:
    with open_store(source.data, load_config(source.config, source.data).storage) as store:
        snapshot = StoreSnapshot(store)
    return snapshot.entries(earlier)


def _from_process(address: Address, earlier: Inventory) -> Iterator[Entry]:
    with closing(HttpTransport(address)) as client, client.reporting():
        reply = client.request("POST", "/backup", stream=True, repeatable=True, content=msgpack.packb(earlier))
        unpacker = msgpack.Unpacker()
        for chunk in reply.iter_bytes():
            unpacker.feed(chunk)
            yield from (Entry(*fields) for fields in unpacker)
