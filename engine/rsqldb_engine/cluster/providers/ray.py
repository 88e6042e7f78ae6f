"""Workers as Ray actors. Ray places them, notices their death and starts them again."""

import importlib
import logging
import os
import socket
import threading
from concurrent.futures import Future, wait
from typing import Any
from urllib.parse import urlsplit

from rsqldb_engine.cluster.worker import MAX_CALLS, Worker
from rsqldb_engine.cluster.worker_pool import WorkerHandle
from rsqldb_engine.core.errors import JobError
from rsqldb_engine.core.thread_pool import ThreadPool
from rsqldb_engine.runtime.options import TopologyFactory
from rsqldb_storage.errors import UnavailableError

os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")  # It would take SIGTERM for a crash.
try:
    import ray

    from rsqldb_engine.cluster.providers.pickling import serialized
except ImportError:
    raise JobError("a job with workers needs Ray: pip install 'rsqldb[ray]'") from None

_CONNECT_TIMEOUT_S = 5.0
_QUIT_TIMEOUT_S = 5.0
_LOADED_LATE = ("pyarrow.compute", "rocksdict")
"""Modules that load lazily. A worker loads them at once, or all others would wait for it in the middle of a step."""
_ALLOCATORS = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    "_RJEM_MALLOC_CONF": "narenas:1,oversize_threshold:0,dirty_decay_ms:5000",
}
"""For glibc and for Polars's jemalloc: let each step use the memory that the last has freed, on whichever of Ray's
threads. Faulting in fresh pages takes a fifth of a worker's time otherwise."""

_lock = threading.Lock()
_joined: list[str] = []
"""The address of the cluster that this process has joined. Ray allows one."""


class RayCluster:
    """The `WorkerProvider` that starts Ray actors."""

    def __init__(self, address: str | None) -> None:
        """With no address, the program must have joined a cluster itself."""
        self._address = address

    def start_worker(self) -> WorkerHandle:
        self._join()
        options: dict[str, Any] = {
            "num_cpus": 1,
            "max_restarts": -1,
            "max_concurrency": MAX_CALLS,
            "scheduling_strategy": "SPREAD",
            "runtime_env": {"env_vars": _ALLOCATORS},
        }
        return _Actor(ray.remote(**options)(_ActorWorker).remote())

    def own_host(self) -> str:
        self._join()
        return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]

    def serialize(self, factory: TopologyFactory) -> TopologyFactory:
        return serialized(factory)

    def _join(self) -> None:
        with _lock:
            if not ray.is_initialized():
                _joined[:] = [_init(self._address)]
            elif _joined and self._address not in (None, *_joined):
                raise JobError(f"this process is on the Ray cluster at {_joined[0]}, and cannot join {self._address}")


def _init(address: str | None) -> str:
    if address is None:
        raise JobError("a job with workers needs a Ray cluster: SET 'ray.address' = 'HOST:6379', or set RAY_ADDRESS")
    if address != "auto":
        _check_reachable(address)
    try:
        with ThreadPool(1) as aside:  # On the main thread, Ray would take over SIGTERM.
            aside.submit(ray.init, address, log_to_driver=False, logging_level=logging.ERROR).result()
    except (OSError, RuntimeError, ValueError) as error:
        raise UnavailableError(f"cannot join the Ray cluster at {address}: {error}") from None
    return address


def _check_reachable(address: str) -> None:
    """Fails quickly if nothing listens at the address. Ray itself would go on trying for many minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not parts.port or parts.path:
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), _CONNECT_TIMEOUT_S).close()
    except ValueError:
        raise JobError(f"a Ray address is HOST:PORT, such as 10.0.0.5:6379, or auto; not '{address}'") from None
    except OSError as error:
        raise UnavailableError(f"no Ray cluster answers at {address}: {error.strerror or error}") from None


class _ActorWorker(Worker):
    def __init__(self) -> None:
        super().__init__()
        for name in _LOADED_LATE:
            importlib.import_module(name)


class _Actor:
    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def ask(self, method: str, *arguments: Any) -> Future[Any]:
        if not ray.is_initialized():  # The call would start a cluster of its own.
            raise UnavailableError("this process has left its Ray cluster")
        # A ping waits for a restart. Any other call belongs to a run that the restarted worker does not know.
        remote = getattr(self._handle, method).options(max_task_retries=-1 if method == "ping" else 0)
        answer: Future[Any] = Future()
        remote.remote(*arguments).future().add_done_callback(lambda call: _pass_on(call, answer))
        return answer

    def stop_worker(self, *, gracefully: bool) -> None:
        if ray.is_initialized():
            if gracefully:
                wait([self.ask("quit")], _QUIT_TIMEOUT_S)
            ray.kill(self._handle)


def _pass_on(call: Future[Any], answer: Future[Any]) -> None:
    error = call.exception()
    if error is None:
        answer.set_result(call.result())
    elif isinstance(error, ray.exceptions.RayTaskError):
        answer.set_exception(error)
    else:
        cause = str(error).strip().rpartition("\n")[2] or type(error).__name__
        answer.set_exception(UnavailableError(f"a worker was lost: {cause}"))
