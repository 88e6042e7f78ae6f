"""What a running job offers its sources and sinks: its identity, and a way to wait for a system that is down."""

import logging
import re
import threading
from collections.abc import Callable
from itertools import count
from typing import TypeVar

from rsqldb_engine.core.errors import JobError
from rsqldb_engine.core.topic_names import internal_topic
from rsqldb_storage.errors import BrokerDownError
from rsqldb_storage.protocol import JobStore

T = TypeVar("T")

FIRST_RETRY_S = 0.1
LONGEST_RETRY_S = 10.0
FIRST_CONTACT_RETRIES = 5

_log = logging.getLogger("rsqldb.jobs")


class RemoteDownError(BrokerDownError):
    """An outside database or service is out of reach, or has asked to be tried again later."""

    def __init__(self, text: str, retry_after_s: float = 0) -> None:
        super().__init__(text)
        self.retry_after_s = retry_after_s


class StoppedError(JobError):
    """The job was told to stop while a source or sink waited. Its next run finishes the step."""


def source_topic(purpose: str, job: str, rank: int) -> str:
    """For what a source keeps in order to replay a job's steps. It is dropped with the job's state."""
    return internal_topic(f"source-{rank}-{purpose}", job)


def drop_source_topics(store: JobStore, job: str) -> None:
    for topic in store.topics(internal=True):
        found = re.match(r"sys\.source-(\d+)-(\w+)\.", topic.name)
        if found and topic.name == source_topic(found[2], job, int(found[1])):
            store.drop_topic(topic.name, missing_ok=True)


class JobContext:
    def __init__(
        self, name: str = "", *, durable: bool = False, follows: bool = False, stopping: threading.Event | None = None
    ) -> None:
        self.name = name
        self.durable = durable
        """The job has checkpoints, so it may read its input again, and write its last steps again."""
        self.history = ("", 0)
        """For a durable job: its id, which is new if it starts afresh, and how often it has been rebuilt or rewound."""
        self.checkpointed_step = 0
        """No step up to this one will be replayed."""
        self.stopping = stopping or threading.Event()
        self._can_be_stopped = stopping is not None
        self._waits_for_first_contact = durable and follows
        self._outages: dict[object, RemoteDownError] = {}

    @property
    def outage(self) -> RemoteDownError | None:
        """What the job is waiting for. Safe from any thread."""
        return next(iter(self._outages.copy().values()), None)

    def report_outage(self, connector: object, error: RemoteDownError | None) -> None:
        """Show the job as retrying, until the same connector reports None."""
        if error is None:
            self._outages.pop(connector, None)
        else:
            self._outages[connector] = error

    def sleep(self, seconds: float) -> None:
        if self.stopping.wait(seconds):
            raise StoppedError(f"job '{self.name}' was stopped")

    def waits(self, was_reached: bool) -> bool:
        """Whether the job waits for a system that is down, however long that takes.

        One that has never answered may as well be a wrong address, so only a durable job that follows waits for that.
        """
        return self._can_be_stopped and (was_reached or self._waits_for_first_contact)

    def retry(
        self, action: Callable[[], T], was_reached: Callable[[], bool], first_retries: int = FIRST_CONTACT_RETRIES
    ) -> T:
        """Repeat an action, with exponential back-off, for as long as it raises `RemoteDownError`.

        After `first_retries` it goes on only if the job `waits`.
        """
        try:
            for failures in count():
                try:
                    return action()
                except RemoteDownError as error:
                    if failures >= first_retries and not self.waits(was_reached()):
                        raise JobError(str(error)) from None
                    pause_s = max(min(FIRST_RETRY_S * 2 ** min(failures, 20), LONGEST_RETRY_S), error.retry_after_s)
                    self.report_outage(action, error)
                    _log.warning("job '%s' will try again in %.1f s: %s", self.name, pause_s, error)
                    self.sleep(pause_s)
            raise AssertionError
        finally:
            self.report_outage(action, None)
