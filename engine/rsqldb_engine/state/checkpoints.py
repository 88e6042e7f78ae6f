"""Writing checkpoints and finding the last one. The order in which things become durable stands here."""

from dataclasses import dataclass
from typing import Any

from rsqldb_engine.state.manifest import Head, Manifest
from rsqldb_engine.state.mirror import Mirror
from rsqldb_engine.state.run import RunSnapshot
from rsqldb_engine.state.run_file import RunFile
from rsqldb_engine.state.shelf import Items, Shelf, new_id


@dataclass(frozen=True)
class Snapshot:
    """A job's state between two steps. Later steps do not change it."""

    metadata: Any
    scopes: dict[int, dict[str, Any]]
    """As in a manifest, but with a `RunSnapshot` for each run."""

    def runs(self) -> list[RunSnapshot]:
        collections = [each for scope in self.scopes.values() for each in scope["collections"].values()]
        return [run for collection in collections for run in collection["runs"]]


class Checkpoints:
    def __init__(self, job: str, shelf: Shelf, mirror: Mirror | None) -> None:
        self._job = job
        self._shelf = shelf
        self._mirror = mirror
        self._shelved: dict[bytes, int] = {}
        """What checkpoints have put on the shelf, or taken over from spills, and not yet deleted."""
        self._sent: dict[bytes, int] = {}
        """What the mirror may have, in whole or in part."""
        self._mirrored: set[bytes] = set()
        """What it surely has."""
        self._promised: set[RunFile] = set()

    def recover(self) -> Manifest | None:
        """Bring the shelf in line with the mirror, which is the truth wherever it has a checkpoint."""
        encoded = self._shelf.head()
        head = None if encoded is None else Head.decode(encoded, self._job)
        manifest = None if head is None else Manifest.read(self._shelf, head)
        if head is not None and manifest is not None:
            self._shelved = {**manifest.items, **head.items}
        if self._mirror is not None:
            tail = self._mirror.tail()
            self._sent = dict(tail.strays)
            if tail.head is not None:
                latest = Head.decode(tail.head, self._job)
                if manifest is None or latest != head:
                    manifest = self._catch_up(self._mirror, latest, 0 if head is None else head.mirror_offset)
                self._sent |= {**manifest.replaced, **self._shelved}
                self._mirrored = set(self._shelved)
        self._shelf.keep_only(self._shelved)
        return manifest

    def _catch_up(self, mirror: Mirror, head: Head, likely_offset: int) -> Manifest:
        mirror.fetch(self._shelf, head.items, head.mirror_offset)
        manifest = Manifest.read(self._shelf, head)
        mirror.fetch(self._shelf, _without(manifest.items, self._shelved), likely_offset)
        items = {**manifest.items, **head.items}
        self._shelf.commit(head.encode(), _without(self._shelved, items))
        self._shelved = items
        return manifest

    def promise(self, snapshot: Snapshot) -> None:
        """Take over its files, to delete them in time even if it is never written."""
        self._promised.update(run.file for run in snapshot.runs())

    def write(self, snapshot: Snapshot) -> None:
        items = self._shelve(snapshot)
        if self._mirror is not None:
            self._send(self._mirror, {item: parts for item, parts in items.items() if item not in self._mirrored})
        replaced = _without(self._sent, items)
        manifest = Manifest(snapshot.metadata, _records(snapshot), items, replaced)
        item, offset = new_id(), 0 if self._mirror is None else self._mirror.next_offset()
        head = Head(item, self._shelf.append(item, 0, manifest.encode()), offset)
        self._shelved |= head.items
        items = {**items, **head.items}

        if self._mirror is not None:
            self._send(self._mirror, head.items)
            self._mirror.close_checkpoint(head.manifest_id, head.encode())
            self._mirrored = set(items)
        self._shelf.commit(head.encode(), _without(self._shelved, items))
        self._shelved = dict(items)
        if self._mirror is None:
            self._shelf.flush()
        else:
            self._mirror.delete(replaced)
            self._sent = dict(items)

    def _shelve(self, snapshot: Snapshot) -> Items:
        """Put on the shelf what it lacks. Nothing refers to that until the head is committed."""
        items: dict[bytes, int] = {}
        for run in snapshot.runs():
            if run.unwritten is not None:
                run.file.write([run.unwritten])
            items |= run.file.items
            for page in run.pages.values():
                items[page.id] = 1
                if page.id not in self._shelved:
                    self._shelf.put(page.id, 0, page.bits)
                    self._shelved[page.id] = 1
        for file in self._promised:
            self._shelved |= file.items
        self._promised.clear()
        return items

    def _send(self, mirror: Mirror, items: Items) -> None:
        self._sent |= items
        mirror.send(self._shelf, items)


def _without(items: Items, others: Items) -> Items:
    return {item: parts for item, parts in items.items() if item not in others}


def _records(snapshot: Snapshot) -> dict[int, dict[str, Any]]:
    def collection(record: dict[str, Any]) -> dict[str, Any]:
        return {**record, "runs": [run.record() for run in record["runs"]]}

    return {
        rank: {**scope, "collections": {name: collection(each) for name, each in scope["collections"].items()}}
        for rank, scope in snapshot.scopes.items()
    }
