"""The coordinator's side of its workers: starting them, calling them, and detecting that one has failed."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any, Protocol

from rsqldb_engine.cluster.rpc import codec
from rsqldb_engine.cluster.rpc.store import StoreRpcServer
from rsqldb_engine.cluster.worker import MAX_CALLS, Worker
from rsqldb_engine.core.thread_pool import ThreadPool
from rsqldb_engine.runtime.options import TopologyFactory
from rsqldb_storage.errors import UnavailableError
from rsqldb_storage.store import Store

HIRING_TIMEOUT_S = 60.0
_POLL_INTERVAL_S = 0.25

_log = logging.getLogger("rsqldb.jobs")


class WorkerHandle(Protocol):
    """A handle on one worker, wherever it runs."""

    def ask(self, method: str, *arguments: Any) -> Future[Any]:
        """Call a method of `Worker`. If the worker is lost, that ends in `UnavailableError`, or not at all."""

    def stop_worker(self, *, gently: bool) -> None: ...


class WorkerProvider(Protocol):
    """Starts workers: on Ray, or as threads."""

    def start_worker(self) -> WorkerHandle: ...

    def own_host(self) -> str:
        """The address at which they reach this process."""

    def serialize(self, recipe: TopologyFactory) -> TopologyFactory:
        """The topology factory in a form that can be sent to them."""


class LocalWorkerHandle:
    """A worker that runs on threads of this process."""

    def __init__(self) -> None:
        self._worker = Worker()
        self._pool = ThreadPool(MAX_CALLS, "worker")

    def ask(self, method: str, *arguments: Any) -> Future[Any]:
        return self._pool.submit(getattr(self._worker, method), *arguments)

    def stop_worker(self, *, gently: bool) -> None:
        self._worker.quit()
        self._pool.shutdown(wait=False)


class LocalWorkerProvider:
    """Workers in this process. They finish the logged steps of those that a job is no longer to have."""

    def start_worker(self) -> WorkerHandle:
        return LocalWorkerHandle()

    def own_host(self) -> str:
        return "127.0.0.1"

    def serialize(self, recipe: TopologyFactory) -> TopologyFactory:
        return recipe


class WorkerPool:
    """A job's workers, which outlast its attempts."""

    def __init__(self) -> None:
        self._hands: dict[int, tuple[WorkerProvider, WorkerHandle]] = {}
        self._lock = threading.Lock()

    def ensure_started(
        self, agencies: Mapping[int, WorkerProvider], is_called_off: Callable[[], bool]
    ) -> dict[int, WorkerHandle]:
        """Starts these workers, and returns once each answers. Running workers from the same provider stay."""
        for member, (provider, _) in self._hands.copy().items():
            if agencies.get(member, provider) is not provider:
                self.stop_worker(member)
        with self._lock:
            self._hands |= {
                at: (provider, provider.start_worker()) for at, provider in agencies.items() if at not in self._hands
            }
            hands = {member: self._hands[member][1] for member in agencies}
        pings, deadline_s = {at: hand.ask("ping") for at, hand in hands.items()}, time.monotonic() + HIRING_TIMEOUT_S
        while wait(pings.values(), _POLL_INTERVAL_S).not_done and time.monotonic() < deadline_s and not is_called_off():
            pass
        if absent := [member for member, ping in pings.items() if not ping.done() or ping.exception()]:
            faults = [ping.exception() for ping in pings.values() if ping.done() and ping.exception()]
            for member in absent:
                self.stop_worker(member, gently=False)
            cause = faults[0] if faults else "each needs a free CPU in the Ray cluster"
            raise UnavailableError(f"{len(absent)} of {len(hands)} workers did not start: {cause}")
        return hands

    def keep_only(self, workers: int) -> None:
        for member in self._hands.copy():
            if member > workers:
                self.stop_worker(member)

    def stop_worker(self, member: int, *, gently: bool = True) -> None:
        """It never fails, as the other workers must go too, and the job must come to its end."""
        with self._lock:
            hired = self._hands.pop(member, None)
        try:
            if hired:
                hired[1].stop_worker(gently=gently)
        except Exception as fault:
            _log.warning("worker %d did not leave cleanly: %s", member, fault)


class WorkerSession:
    """The RPC session with some workers for one attempt or one migration.

    Once it is closed, they cannot reach the topics.
    """

    def __init__(
        self,
        worker_pool: WorkerPool,
        hands: Mapping[int, WorkerHandle],
        stores: Sequence[Store],
        host: str,
        silence_s: Callable[[], float],
    ) -> None:
        self._worker_pool = worker_pool
        self._hands = hands
        self._silence_s = silence_s
        self._gateway = StoreRpcServer(stores, host)
        self._fault: BaseException | None = None

    def join(self, recipe: TopologyFactory) -> None:
        self.call_all("join", recipe).wait()

    def call_all(self, method: str, *arguments: Any) -> "PendingReplies":
        return self.ask_each(method, dict.fromkeys(self._hands, arguments))

    def ask_each(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> "PendingReplies":
        entrance = self._gateway.entrance
        return PendingReplies(
            self, {at: self._hands[at].ask("call", entrance, method, *each) for at, each in arguments.items()}
        )

    def close(self) -> None:
        self._fault = self._fault or UnavailableError("the run has ended")
        self._gateway.close()

    def fail(self, fault: BaseException) -> None:
        """The others may be waiting for the one that failed, so the first fault ends every wait."""
        self._fault = self._fault or fault

    def check(self, member: int, pings: dict[int, tuple[float, Future[Any]]]) -> None:
        """A worker that is merely busy still answers a ping."""
        if self._fault is not None:
            raise self._fault
        now_s, silence_s = time.monotonic(), self._silence_s()
        asked_s, ping = pings.setdefault(member, (now_s, _ANSWERED))
        if ping.done() and now_s - asked_s > _POLL_INTERVAL_S:
            pings[member] = now_s, self._hands[member].ask("ping")
        elif not ping.done() and now_s - asked_s > silence_s:
            self.fail(UnavailableError(f"worker {member} has been silent for {silence_s:g} s, and is replaced"))
            self._worker_pool.stop_worker(member, gently=False)


_ANSWERED: Future[Any] = Future()
_ANSWERED.set_result(None)


class PendingReplies:
    """The replies to a call that was sent to all workers."""

    def __init__(self, shift: WorkerSession, calls: Mapping[int, Future[Any]]) -> None:
        self._shift = shift
        self._results: dict[int, Future[Any]] = {member: Future() for member in calls}
        self._pings: dict[int, tuple[float, Future[Any]]] = {}
        for member, call in calls.items():
            call.add_done_callback(lambda call, member=member: self._note(member, call))  # type: ignore[misc]

    def check(self) -> None:
        """Raises if they will not all come."""
        for member, result in self._results.items():
            if not result.done() or result.exception():
                self._shift.check(member, self._pings)

    def wait(self) -> dict[int, Any]:
        while wait(self._results.values(), _POLL_INTERVAL_S, FIRST_EXCEPTION).not_done:
            self.check()
        self.check()
        return {member: result.result() for member, result in self._results.items()}

    def _note(self, member: int, call: Future[Any]) -> None:
        result, fault = (None, None) if call.exception() else call.result()
        if error := call.exception() or (fault and codec.from_fault(fault)):
            self._shift.fail(error)
            self._results[member].set_exception(error)
        else:
            self._results[member].set_result(result)
