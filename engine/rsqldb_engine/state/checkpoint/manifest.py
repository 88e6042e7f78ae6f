"""The manifest, an item that lists all other items of a checkpoint, and the small head that points to it."""

from dataclasses import asdict, dataclass
from typing import Any

import msgpack

from rsqldb_engine.state.backend.local_store import Items, LocalStateStore
from rsqldb_engine.state.backend.rocksdb import VERSION, check_version


@dataclass(frozen=True)
class Head:
    """The pointer to a checkpoint's manifest. Writing it completes the checkpoint. Its field names are stored."""

    manifest_id: bytes
    manifest_parts: int
    mirror_offset: int
    """The manifest, and everything that later checkpoints add, are in the changelog from this offset on."""

    @property
    def items(self) -> Items:
        return {self.manifest_id: self.manifest_parts}

    def encode(self) -> bytes:
        encoded: bytes = msgpack.packb({"version": VERSION, **asdict(self)})
        return encoded

    @staticmethod
    def decode(encoded: bytes, job: str) -> "Head":
        record = msgpack.unpackb(encoded)
        check_version(record.pop("version"), f"the checkpoint of job '{job}'")
        return Head(**record)


@dataclass(frozen=True)
class Manifest:
    metadata: Any
    scopes: dict[int, dict[str, Any]]
    items: Items
    replaced: Items
    """The items to delete from the changelog after this manifest. A crash may come between."""

    def encode(self) -> bytes:
        encoded: bytes = msgpack.packb(vars(self))
        return encoded

    @staticmethod
    def read(local_store: LocalStateStore, head: Head) -> "Manifest":
        encoded = local_store.read(head.manifest_id, 0, head.manifest_parts)
        return Manifest(**msgpack.unpackb(encoded, strict_map_key=False))
