"""The engine on S3 or MinIO: an object for each record, and one for each shard's state.

A change puts its records under a new revision, then the state that names that revision, which commits them.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError

from rsqldb_storage.adapter import Adapter, EngineContext, ShardState
from rsqldb_storage.common.s3 import S3Keys, endpoint_of, open_bucket
from rsqldb_storage.engines.shelf import Shelf
from rsqldb_storage.engines.shelf_adapter import ShelfAdapter
from rsqldb_storage.engines.span_list import SpanList
from rsqldb_storage.errors import CorruptionError, SettingError, StorageError, UnavailableError
from rsqldb_storage.format import metadata
from rsqldb_storage.format.records import Checked, Record, Span, check
from rsqldb_storage.settings import check_number

_REFUSALS = re.compile(
    "NoSuchBucket|AccessDenied|InvalidAccessKeyId|SignatureDoesNotMatch|AuthorizationHeaderMalformed"
)


def open_engine(
    context: EngineContext,
    *,
    bucket: str,
    endpoint: str | None = None,
    region: str | None = None,
    prefix: str = "rsqldb",
    access_key_id: str | None = None,
    secret_access_key: str | None = None,
    timeout_s: int = 30,
) -> Adapter:
    check_number("timeout_s", timeout_s, 1, 3600)
    keys = S3Keys.from_environment()
    if access_key_id:  # The environment's session token belongs to other keys.
        keys = keys._replace(access_key=access_key_id, session_token=None)
    keys = keys._replace(secret_key=secret_access_key or keys.secret_key)
    if not (keys.access_key and keys.secret_key):
        raise SettingError(
            "the s3 engine needs `access_key_id` and `secret_access_key` under [message_storage.s3], "
            "or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in the environment"
        )
    if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII):
        raise SettingError(f"`bucket` under [message_storage.s3] must be a bucket's name alone, not {bucket!r}")
    if endpoint is not None and not re.fullmatch(r"https?://[!-~]+", endpoint):
        raise SettingError(f"`endpoint` under [message_storage.s3] must be like https://HOST:PORT, not {endpoint!r}")
    try:
        client = open_bucket(bucket, endpoint, region, keys, timedelta(seconds=timeout_s), prefix)
    except (BaseError, ValueError) as error:
        raise SettingError(f"[message_storage.s3] is not valid: {_summary(error)}") from None
    return ShelfAdapter(S3Shelf(client, f"the bucket {bucket} at {endpoint_of(endpoint, region)}"), context.clock)


@dataclass
class _Listing:
    revision: int = 0
    e_tag: str | None = None
    paths: SpanList[str] = field(default_factory=SpanList)


class S3Shelf(Shelf):
    def __init__(self, client: Any, place: str) -> None:
        self._client, self._place = client, place
        self._listings: dict[str, _Listing] = {}

    def shards(self) -> list[str]:
        with self._errors():
            return [path.removeprefix("shards/") for path in self._list("shards")]

    def load(self, shard: str) -> ShardState | None:
        with self._errors():
            paths = self._list(f"records/{shard}")  # First, since it also tells a missing bucket from a missing shard.
            try:
                reply = self._client.get(f"shards/{shard}")
            except FileNotFoundError:
                self._listings[shard] = _Listing()
                return None
            e_tag = reply.meta["e_tag"]
            saved = metadata.unpack(bytes(reply.bytes()), f"shards/{shard} in {self._place}")
            state, listing = ShardState.from_list(saved["state"]), _Listing(saved["revision"], e_tag)
            uncommitted, unused = [], []
            for revision, span, path in sorted(map(_parse, paths)):
                if revision > listing.revision:
                    uncommitted.append(path)
                else:
                    unused += listing.paths.put(span, path)
            if uncommitted:  # The request that would commit them may still be on its way; a new ETag makes it fail.
                self._commit(shard, state, listing, listing.revision)
            self._delete([*uncommitted, *unused, *listing.paths.drop_before(state.first_offset)])
        self._listings[shard] = listing
        return state

    def save(self, shard: str, state: ShardState, records: list[Record]) -> None:
        listing = self._listings[shard]
        revision = listing.revision + 1
        paths = [f"records/{shard}/{'_'.join(map(str, (revision, *record.span)))}" for record in records]
        with self._errors():
            for path, record in zip(paths, records, strict=True):
                self._client.put(path, record.joined(), use_multipart=False)
            self._commit(shard, state, listing, revision)
        pairs = zip(paths, records, strict=True)
        unused = [old for path, record in pairs for old in listing.paths.put(record.span, path)]
        with suppress(StorageError), self._errors():  # The next load deletes what is left.
            self._delete([*unused, *listing.paths.drop_before(state.first_offset)])

    def delete(self, shard: str) -> None:
        with self._errors():
            self._delete([*self._list(f"records/{shard}"), f"shards/{shard}"])
        self._listings.pop(shard, None)

    def spans(self, shard: str, offset: int, limit: int) -> list[Span]:
        return [span for span, _ in self._listings[shard].paths.after(offset, limit)]

    def records(self, shard: str, offset: int, limit: int) -> Iterator[Checked]:
        for _, path in self._listings[shard].paths.after(offset, limit):
            with self._errors():
                record = memoryview(self._client.get(path).bytes())
            yield check(record, f"{path} in {self._place}")

    def _commit(self, shard: str, state: ShardState, listing: _Listing, revision: int) -> None:
        data = metadata.pack({"state": state, "revision": revision, "nonce": secrets.token_bytes(8)})
        mode = "create" if listing.e_tag is None else {"e_tag": listing.e_tag}
        listing.e_tag = self._client.put(f"shards/{shard}", data, mode=mode)["e_tag"]
        listing.revision = revision

    def _list(self, folder: str) -> list[str]:
        return [item["path"] for page in self._client.list(folder, chunk_size=1000) for item in page]

    def _delete(self, paths: list[str]) -> None:
        if paths:
            self._client.delete(paths)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, FileNotFoundError) as error:
            refusal = _REFUSALS.search(str(error))
            if refusal or isinstance(error, PermissionDeniedError | UnauthenticatedError):
                raise StorageError(f"{self._place} refused: {refusal[0] if refusal else _summary(error)}") from error
            if isinstance(error, FileNotFoundError):
                raise CorruptionError(f"{self._place} has lost an object: {_summary(error)}") from error
            raise UnavailableError(f"{self._place} is not available: {_summary(error)}") from error


def _parse(path: str) -> tuple[int, Span, str]:
    numbers = re.fullmatch(r"(\d+)_(\d+)_(\d+)_(\d+)_(-?\d+)_(\d+)", path.rpartition("/")[2])
    if numbers is None:
        raise CorruptionError(f"the object {path} does not belong among a shard's records")
    revision, *span = map(int, numbers.groups())
    return revision, Span(*span), path


def _summary(error: Exception) -> str:
    return str(error).partition("\n")[0]
