"""The `Idempotency-Key` header: a script that is sent again under the same key changes nothing a second time."""

import hashlib
import time
from dataclasses import dataclass

from rsqldb.common.metadata_table import MetadataTable
from rsqldb.common.serde import stored
from rsqldb.session.script import Script
from rsqldb_server.errors import HttpError
from rsqldb_storage.protocol import JobStore

KEPT_S = 24 * 3600
MAX_KEYS = 10_000
_PREFIX = "key-"


@stored("Completed")
@dataclass(frozen=True)
class _Completed:
    digest: str
    """Of the script and its variables."""
    time_s: int


def request_id_of(user: str | None, key: str) -> str:
    """Each user has keys of their own."""
    return _PREFIX + _digest((user, key))


def is_keyed(script: Script) -> bool:
    return (script.request_id or "").startswith(_PREFIX)


class CompletedRequests:
    """The keys whose scripts have run to their end, oldest first."""

    def __init__(self, store: JobStore | None) -> None:
        self._table: MetadataTable[_Completed] = MetadataTable(store, "sys.requests", [_Completed])

    def __contains__(self, script: Script) -> bool:
        found = self._table.records.get(str(script.request_id))
        if found is None or time.time() - found.time_s > KEPT_S:
            return False
        if found.digest != _content_digest(script):
            raise HttpError(422, "this Idempotency-Key was used for another script")
        return True

    def add(self, script: Script) -> None:
        records, now_s = self._table.records, int(time.time())
        changes: dict[str, _Completed | None] = {}
        for request_id, completed in records.items():
            if now_s - completed.time_s <= KEPT_S and len(records) - len(changes) < MAX_KEYS:
                break
            changes[request_id] = None
        self._table.write(changes | {str(script.request_id): _Completed(_content_digest(script), now_s)})


def _content_digest(script: Script) -> str:
    return _digest((script.text, script.parts, sorted(script.variables.items())))


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode(errors="replace")).hexdigest()[:32]
