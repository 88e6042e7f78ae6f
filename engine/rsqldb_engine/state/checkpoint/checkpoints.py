"""Writes state checkpoints to the local store and the changelog, in a safe order, and recovers the last one."""

from dataclasses import dataclass
from typing import Any

from rsqldb_engine.state.backend.local_store import BlobWriter, Items, LocalStateStore
from rsqldb_engine.state.checkpoint.changelog import StateChangelog
from rsqldb_engine.state.checkpoint.manifest import Head, Manifest
from rsqldb_engine.state.runs.run_file import RunFile
from rsqldb_engine.state.runs.sorted_run import RunSnapshot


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
    """One job's state checkpoints."""

    def __init__(self, job: str, shelf: LocalStateStore, mirror: StateChangelog | None) -> None:
        self._job = job
        self._shelf = shelf
        self._mirror = mirror
        self._shelved: dict[bytes, int] = {}
        """The items that checkpoints have put in the local store, or taken over from spills, and not yet deleted."""
        self._sent: dict[bytes, int] = {}
        """The items that the changelog may have, in whole or in part."""
        self._mirrored: set[bytes] = set()
        """The items that the changelog surely has."""
        self._promised: set[RunFile] = set()

    def recover(self) -> Manifest | None:
        """Brings the local store in line with the changelog, which is the truth wherever it has a checkpoint."""
        encoded = self._shelf.head()
        head = None if encoded is None else Head.decode(encoded, self._job)
        manifest = None if head is None else Manifest.read(self._shelf, head)
        if head is not None and manifest is not None:
            self._shelved = {**manifest.items, **head.items}
        if self._mirror is not None:
            self._mirror.fence()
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

    def _catch_up(self, mirror: StateChangelog, head: Head, likely_offset: int) -> Manifest:
        mirror.fetch(self._shelf, head.items, head.mirror_offset)
        manifest = Manifest.read(self._shelf, head)
        mirror.fetch(self._shelf, _without(manifest.items, self._shelved), likely_offset)
        items = {**manifest.items, **head.items}
        self._shelf.commit(head.encode(), _without(self._shelved, items))
        self._shelved = items
        return manifest

    def promise(self, snapshot: Snapshot) -> None:
        """Takes over a snapshot's files, so that they are deleted in time even if it is never written."""
        self._promised.update(run.file for run in snapshot.runs())

    def write(self, snapshot: Snapshot) -> None:
        mirror = self._mirror
        items = self._store_runs(snapshot)
        offset = 0 if mirror is None else mirror.next_offset()
        replaced = _without(self._sent, items)
        draft = BlobWriter(self._shelf, self._send)
        try:
            draft.append(Manifest(snapshot.metadata, _records(snapshot), items, replaced).encode())
        finally:
            self._shelved |= draft.items
        head, items = Head(draft.id, draft.parts, offset), {**items, **draft.items}

        if mirror is not None:
            mirror.close_checkpoint(head.manifest_id, head.encode())
        self._mirrored = set(items)
        self._shelf.commit(head.encode(), _without(self._shelved, items))
        self._shelved = dict(items)
        if mirror is None:
            self._shelf.flush()
        else:
            mirror.delete(replaced)
        self._sent = dict(items)

    def _store_runs(self, snapshot: Snapshot) -> Items:
        """Writes the runs that the local store and the changelog lack. Nothing refers to them until a head does."""
        items: dict[bytes, int] = {}
        sent = set(self._mirrored)
        for run in snapshot.runs():
            if run.unwritten is not None and run.file.write_block(run.unwritten, self._send):
                sent.add(run.file.id)
            items |= run.file.items
            for page in run.pages.values():
                items[page.id] = 1
                if page.id not in self._shelved:
                    self._shelf.put(page.id, 0, page.bits)
                    self._shelved[page.id] = 1
        for file in self._promised:
            self._shelved |= file.items
        self._promised.clear()
        if self._mirror is not None:
            for item, parts in items.items():
                for part in range(0 if item in sent else parts):
                    self._send(item, part, self._shelf.read(item, part, part + 1))
        return items

    def _send(self, item: bytes, part: int, data: bytes) -> None:
        if self._mirror is not None:
            self._sent[item] = max(part + 1, self._sent.get(item, 0))
            self._mirror.put(item, part, data)


def _without(items: Items, others: Items) -> Items:
    return {item: parts for item, parts in items.items() if item not in others}


def _records(snapshot: Snapshot) -> dict[int, dict[str, Any]]:
    def collection(record: dict[str, Any]) -> dict[str, Any]:
        return {**record, "runs": [run.record() for run in record["runs"]]}

    return {
        rank: {**scope, "collections": {name: collection(each) for name, each in scope["collections"].items()}}
        for rank, scope in snapshot.scopes.items()
    }
