"""Pauses a job when too large a share of its input is rejected."""

from collections import deque

from rsqldb_engine.core.errors import PauseError

JUDGED_MESSAGES = 1_000
"""The ratio is that of the latest steps which hold this many, so that a long good past hides nothing."""
LEAST_MESSAGES = 10
"""Fewer count as this many, so that a job's first message is not all of its input."""


class RejectLimit:
    def __init__(self, ratio: float) -> None:
        self._ratio = ratio
        self._steps: deque[list[int]] = deque([[0, 0]])
        """The messages and the rejects of each."""
        self._messages = self._rejected = 0

    def add_step(self, messages: int) -> None:
        if not messages:
            return
        self._steps.append([messages, 0])
        self._messages += messages
        while self._messages - self._steps[0][0] >= JUDGED_MESSAGES:
            old_messages, old_rejected = self._steps.popleft()
            self._messages -= old_messages
            self._rejected -= old_rejected

    def add_rejects(self, rejected: int, example: str) -> None:
        self._steps[-1][1] += rejected
        self._rejected += rejected
        if self._rejected / max(self._messages, LEAST_MESSAGES) > self._ratio:
            raise PauseError(
                f"{self._rejected:,} rejects in its last {self._messages:,} messages are more than "
                f"'on-error.max-ratio' = '{self._ratio:g}' allows, so it stopped before the step that had\n  {example}"
            )
