"""Tracks each follower's progress, and lets a write wait for it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import NamedTuple


class FollowerProgress(NamedTuple):
    confirmed: int
    at_s: float


class Quorum:
    """The followers' progress. A write is confirmed once any one follower has it."""

    def __init__(self) -> None:
        self.timeout_s = 5.0
        """How long a write waits for a follower, and how long a silent one counts as present."""
        self.followers: dict[str, FollowerProgress] = {}
        self.confirmed = 0
        self._changed = threading.Condition()

    def hear(self, url: str, confirmed: int) -> None:
        with self._changed:
            self.followers = {**self.followers, url: FollowerProgress(confirmed, time.monotonic())}
            self.confirmed = max(self.confirmed, confirmed)
            self._changed.notify_all()

    def forget_followers(self) -> None:
        with self._changed:
            self.followers = {}
            self._changed.notify_all()

    def present(self) -> dict[str, int]:
        since_s = time.monotonic() - self.timeout_s
        return {url: heard.confirmed for url, heard in self.followers.items() if heard.at_s > since_s}

    def wait(self, condition: Callable[[], object], timeout_s: float) -> bool:
        with self._changed:
            return bool(self._changed.wait_for(condition, timeout_s))

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()
