"""The `Context` that the functions of `process` get beside a record."""

from datetime import UTC, datetime, timedelta
from typing import Any

_EPOCH = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)


class Context:
    """One key's state and timers. It is good only during the call that gets it."""

    __slots__ = ("_epoch", "_key", "_time_us", "_timers", "state")

    def __init__(self, key: dict[str, Any], epoch: datetime) -> None:
        self.state: Any = None
        """What the key remembers: None at first. Set it, or change it in place. None frees it."""
        self._key = key
        self._epoch = epoch
        self._time_us = 0
        self._timers: dict[str, int] = {}

    @property
    def key(self) -> dict[str, Any]:
        """The key's fields."""
        return self._key

    @property
    def time(self) -> datetime:
        """The time of the record, or that for which the timer was set."""
        return self._epoch + timedelta(microseconds=self._time_us)

    def set_timer(self, when: datetime | timedelta, name: str = "") -> None:
        """Have `on_timer` called for this key at a time, or so long after `time`. It replaces a timer of that name."""
        if not isinstance(name, str):
            raise TypeError(f"a timer's name must be text, not {name!r}")
        if isinstance(when, timedelta):
            when = self.time + when
        at_us = (when - (_EPOCH if when.tzinfo is None else _EPOCH.replace(tzinfo=UTC))) // _MICROSECOND
        self._timers[name] = max(at_us, self._time_us)

    def cancel_timer(self, name: str = "") -> None:
        """It need not be set."""
        self._timers.pop(name, None)
