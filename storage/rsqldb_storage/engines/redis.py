"""The engine on Redis: a hash of all states and, for each shard, a sorted set of spans and a hash of records."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from rsqldb_storage.adapter import Adapter, EngineContext, ShardState
from rsqldb_storage.engines.shelf import Shelf, one_reply
from rsqldb_storage.engines.shelf_adapter import ShelfAdapter
from rsqldb_storage.errors import SettingError, StorageError, UnavailableError
from rsqldb_storage.format import metadata
from rsqldb_storage.format.records import Checked, Record, Span, check
from rsqldb_storage.settings import check_number

logger = logging.getLogger("rsqldb.storage")

# The script changes nothing unless the state is the one that we last saw, so a late or repeated request is harmless.
# It deletes first: Redis lets a script that has begun to write go on past maxmemory, so a full server can be trimmed.
_SAVE = """
local shard, expected, state, first = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local current = redis.call('HGET', KEYS[1], shard) or ''
if current ~= expected then return current == state and 1 or 0 end
local function drop(low, high)
    for _, span in ipairs(redis.call('ZRANGEBYSCORE', KEYS[2], '(' .. low, high)) do
        redis.call('ZREM', KEYS[2], span)
        redis.call('HDEL', KEYS[3], span)
    end
end
drop(0, first)
for i = 5, #ARGV, 4 do
    drop(ARGV[i], ARGV[i + 1])
    redis.call('HSET', KEYS[3], ARGV[i + 2], ARGV[i + 3])
    redis.call('ZADD', KEYS[2], ARGV[i + 1], ARGV[i + 2])
end
redis.call('HSET', KEYS[1], shard, state)
return 1
"""


def open_engine(context: EngineContext, *, url: str, prefix: str = "rsqldb", timeout_s: int = 30) -> Adapter:
    check_number("timeout_s", timeout_s, 1, 3600)
    try:
        client = redis.Redis.from_url(
            url, socket_timeout=timeout_s, socket_connect_timeout=timeout_s, retry=Retry(NoBackoff(), 1)
        )
    except ValueError:  # Its text could hold the password.
        raise SettingError("`url` under [message_storage.redis] must be like redis://:PASSWORD@HOST:PORT/0") from None
    return ShelfAdapter(RedisShelf(client, prefix), context.clock)


class RedisShelf(Shelf):
    def __init__(self, client: Any, prefix: str) -> None:
        self._client, self._prefix = client, prefix
        address = client.connection_pool.connection_kwargs
        self._server = f"Redis at {address.get('path') or address.get('host')}:{address.get('port', 6379)}"
        self._states_key = f"{prefix}:shards"
        self._seen: dict[str, bytes] = {}
        self._save = client.register_script(_SAVE)
        self._check_eviction()
        with self._errors(), suppress(redis.ResponseError):  # Hosted servers often forbid CONFIG.
            settings = client.config_get("append*")
            if (settings.get("appendonly"), settings.get("appendfsync")) != ("yes", "always"):
                logger.warning(
                    "%s can lose acknowledged messages if it crashes: set `appendonly yes` and `appendfsync always`.",
                    self._server,
                )

    def shards(self) -> list[str]:
        with self._errors():
            return [shard.decode() for shard in self._client.hkeys(self._states_key)]

    def load(self, shard: str) -> ShardState | None:
        with self._errors():
            data = self._seen[shard] = self._client.hget(self._states_key, shard) or b""
        return ShardState.unpack(data, f"a shard's state in {self._server}") if data else None

    def save(self, shard: str, state: ShardState, records: list[Record]) -> None:
        # The CRCs tell apart two writes that lead to the same state.
        data = metadata.pack([*state, [bytes(record.buffers[0][:4]) for record in records[-1:]]])
        arguments: list[object] = [shard, self._seen.get(shard, b""), data, state.first_offset]
        for record in records:
            arguments += [record.span.start, record.span.end, record.span.packed(), record.joined()]
        with self._errors():
            if not self._save([self._states_key, *self._keys(shard)], arguments):
                raise UnavailableError(f"the shard changed in {self._server} behind this store's back")
        self._seen[shard] = data

    def delete(self, shard: str) -> None:
        with self._errors():
            self._client.unlink(*self._keys(shard))
            self._client.hdel(self._states_key, shard)
        self._seen.pop(shard, None)

    def spans(self, shard: str, offset: int, limit: int) -> list[Span]:
        with self._errors():
            members = self._client.zrangebyscore(self._keys(shard)[0], f"({offset}", "+inf", start=0, num=limit)
        return [Span.unpack(member) for member in members]

    def records(self, shard: str, offset: int, limit: int) -> Iterator[Checked]:
        spans, key = one_reply(self.spans(shard, offset, limit)), self._keys(shard)[1]
        with self._errors():
            records = self._client.hmget(key, [span.packed() for span in spans]) if spans else []
        for span, record in zip(spans, records, strict=True):
            yield check(record or b"", f"offset {span.start} of {key} in {self._server}")

    def close(self) -> None:
        self._client.close()

    def _check_eviction(self) -> None:
        """Our keys never expire, so only the `allkeys` policies evict them. INFO works where CONFIG is forbidden."""
        with self._errors(), suppress(redis.ResponseError):
            memory = self._client.info("memory")
            if memory.get("maxmemory") and (policy := memory.get("maxmemory_policy", "")).startswith("allkeys"):
                raise SettingError(
                    f"{self._server} would delete messages when its memory is full, as its maxmemory-policy is "
                    f"{policy}; set `maxmemory-policy noeviction`"
                )

    def _keys(self, shard: str) -> tuple[str, str]:
        return f"{self._prefix}:{shard}:spans", f"{self._prefix}:{shard}:records"

    @contextmanager
    def _errors(self) -> Iterator[None]:
        passing = (redis.ConnectionError, redis.TimeoutError, redis.OutOfMemoryError, redis.ReadOnlyError)
        try:
            yield
        except redis.RedisError as error:
            is_passing = isinstance(error, passing) or "MISCONF" in str(error)  # MISCONF: its disk is full.
            if is_passing and not isinstance(error, redis.AuthenticationError):
                raise UnavailableError(f"{self._server} is not available: {error}") from error
            raise StorageError(f"{self._server} refused: {error}") from error
