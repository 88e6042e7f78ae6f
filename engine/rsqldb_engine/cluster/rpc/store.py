"""The RPC by which workers reach the coordinator's store: one port for each attempt of a job.

Only a caller with the attempt's secret gets in, and the port closes with the attempt. So a worker that was given up for
dead can write nothing when it wakes.
"""

import hmac
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from rsqldb_engine.cluster.rpc import codec
from rsqldb_storage.errors import Error, ExpiredError, UnavailableError
from rsqldb_storage.protocol import JobStore
from rsqldb_storage.store import FetchResult, Watch

_SECRET_BYTES = 32
_HANDSHAKE_TIMEOUT_S = 10.0
_POLL_INTERVAL_S = 0.2


Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_METHODS: set[str] = set()
"""Those that the client forwards, and so the only ones that the server calls."""


def _forwarded(
    method: Callable[Concatenate[JobStore, Parameters], Result],
) -> Callable[Concatenate["StoreRpcClient", Parameters], Result]:
    def forward(client: "StoreRpcClient", /, *arguments: Parameters.args, **named: Parameters.kwargs) -> Result:
        result: Result = client.call(method.__name__, *arguments, **named)
        return result

    _METHODS.add(method.__name__)
    return forward


class RpcEndpoint(NamedTuple):
    """The address and the secret of a `StoreRpcServer`."""

    host: str
    port: int
    secret: bytes
    stores: int


def await_page(store: JobStore, topic: str, shard: int, offset: int) -> FetchResult:
    """What a shard still has from an offset on. It waits a moment for the first message, and may then give none."""
    if isinstance(store, StoreRpcClient):
        page: FetchResult = store.call("await_page", topic, shard, offset)
        return page
    with store.watch([topic]) as watch:
        while True:
            try:
                page = store.read(topic, shard, offset, max_bytes=32 << 20)
            except ExpiredError as trimmed:
                offset = trimmed.first_offset
                continue
            if page.next_offset > offset or not watch.wait(_POLL_INTERVAL_S):
                return page


class StoreRpcServer:
    """Serves the coordinator's stores to its workers."""

    def __init__(self, stores: Sequence[JobStore], host: str) -> None:
        self._stores = stores
        try:
            self._listener = socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0])
        except OSError as error:
            raise UnavailableError(f"cannot listen for workers at {host}: {error.strerror}") from None
        self.endpoint = RpcEndpoint(
            host, self._listener.getsockname()[1], secrets.token_bytes(_SECRET_BYTES), len(stores)
        )
        self._serving: dict[socket.socket, threading.Thread] = {}
        self._writers: set[tuple[int, str, str]] = set()
        """The store, topic and name of each that a worker has opened."""
        self._lock = threading.Lock()
        self._closed = False
        threading.Thread(target=self._accept, name="store rpc", daemon=True).start()

    def close(self) -> None:
        """Once it returns, no call of a worker's is under way, and a broker holds none of their writers."""
        with self._lock:
            self._closed, serving = True, dict(self._serving)
            for connection in (self._listener, *serving):
                _shut_down(connection)
        self._listener.close()
        for thread in serving.values():
            thread.join()
        writers, self._writers = self._writers, set()
        for number, topic, writer in writers:
            with suppress(Error):  # The attempt may be ending because the broker is down.
                self._stores[number].end_writer(topic, writer)

    def _accept(self) -> None:
        while not self._closed:
            try:
                connection, _ = self._listener.accept()
            except OSError:  # As for want of file descriptors. A worker would wait in the port's queue for ever.
                time.sleep(_POLL_INTERVAL_S)
                continue
            with self._lock:
                if self._closed:
                    return connection.close()
                thread = threading.Thread(target=self._serve, args=[connection], name="store rpc", daemon=True)
                self._serving[connection] = thread
                thread.start()
        return None

    def _serve(self, connection: socket.socket) -> None:
        try:
            with suppress(OSError):
                connection.settimeout(_HANDSHAKE_TIMEOUT_S)
                if hmac.compare_digest(codec.receive_bytes(connection, _SECRET_BYTES), self.endpoint.secret):
                    connection.settimeout(None)
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    while (request := codec.receive(connection)) and not self._closed:
                        codec.send(connection, self._answer(*request))
        finally:
            with self._lock, connection:
                del self._serving[connection]

    def _answer(
        self, number: int, method: str, arguments: tuple[Any, ...], named: dict[str, Any]
    ) -> tuple[Any, codec.EncodedError | None]:
        try:
            if method == "await_page":
                return await_page(self._stores[number], *arguments), None
            if method not in _METHODS:
                raise Error(f"a worker asked the store for {method}; do all nodes have the same release of RSQLDB?")
            result = getattr(self._stores[number], method)(*arguments, **named)
            if method == "writer_name":
                self._writers.add((number, arguments[0], result))
            return result, None
        except Error as error:
            return None, codec.encode_error(error)


class StoreRpcClient:
    """A worker's `JobStore`: one of the coordinator's stores. Each call has a connection to itself."""

    topic = _forwarded(JobStore.topic)
    has_topic = _forwarded(JobStore.has_topic)
    topics = _forwarded(JobStore.topics)
    create_topic = _forwarded(JobStore.create_topic)
    drop_topic = _forwarded(JobStore.drop_topic)
    write = _forwarded(JobStore.write)
    flush = _forwarded(JobStore.flush)
    writer_name = _forwarded(JobStore.writer_name)
    end_writer = _forwarded(JobStore.end_writer)
    is_taken_over = _forwarded(JobStore.is_taken_over)
    last_stamp = _forwarded(JobStore.last_stamp)
    read = _forwarded(JobStore.read)
    read_by_key = _forwarded(JobStore.read_by_key)
    bounds = _forwarded(JobStore.bounds)
    shard_bounds = _forwarded(JobStore.shard_bounds)
    distance = _forwarded(JobStore.distance)
    offset_for_time = _forwarded(JobStore.offset_for_time)
    trim = _forwarded(JobStore.trim)
    committed_offsets = _forwarded(JobStore.committed_offsets)
    group_offsets = _forwarded(JobStore.group_offsets)
    commit_offsets = _forwarded(JobStore.commit_offsets)
    hold = _forwarded(JobStore.hold)
    holds = _forwarded(JobStore.holds)
    release = _forwarded(JobStore.release)

    def __init__(self, endpoint: RpcEndpoint, number: int) -> None:
        self._number = number
        self._endpoint = endpoint
        self._idle: list[socket.socket] = []
        self._busy: set[socket.socket] = set()
        self._lock = threading.Lock()
        self._closed = False

    def watch(self, topics: Iterable[str], on_change: Callable[[], None] | None = None) -> Watch:
        raise Error("a worker cannot watch a topic; the job's coordinator does that")

    def call(self, method: str, /, *arguments: Any, **named: Any) -> Any:
        with self._connection() as connection:
            codec.send(connection, (self._number, method, arguments, named))
            result, error = codec.receive(connection)
        if error is not None:
            raise codec.decode_error(error)
        return result

    def own_host(self) -> str:
        with self._connection() as connection:
            return str(connection.getsockname()[0])

    def close(self) -> None:
        """Calls that are under way fail. Each closes its own socket, or it could go on with the number of another."""
        with self._lock:
            self._closed = True
            for connection in self._busy:
                _shut_down(connection)
            while self._idle:
                self._idle.pop().close()

    @contextmanager
    def _connection(self) -> Iterator[socket.socket]:
        try:
            with self._lock:
                idle = self._idle.pop() if self._idle else None
            connection, is_reusable = idle or self._connect(), False
            try:
                with self._lock:
                    if self._closed:
                        raise ConnectionAbortedError("its run has ended")
                    self._busy.add(connection)
                yield connection
                is_reusable = True
            finally:
                self._put_back(connection, is_reusable)
        except OSError as error:
            host, port = self._endpoint[:2]
            raise UnavailableError(f"a worker cannot reach its job at {host}, port {port}: {error}") from None

    def _connect(self) -> socket.socket:
        connection = socket.create_connection(self._endpoint[:2], _HANDSHAKE_TIMEOUT_S)
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):  # The call that follows meets the same error, and closes it.
            connection.sendall(self._endpoint.secret)
        return connection

    def _put_back(self, connection: socket.socket, is_reusable: bool) -> None:
        with self._lock:
            self._busy.discard(connection)
            if is_reusable and not self._closed:
                self._idle.append(connection)
            else:
                connection.close()


def _shut_down(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
