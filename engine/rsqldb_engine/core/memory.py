"""The memory budget of the process, which its jobs and queries share."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rsqldb_engine.core.errors import JobError

MIN_LIMIT_BYTES = 256 << 20
MAX_PIECE_BYTES = 32 << 20

_RESERVED_BYTES = 224 << 20
"""For the interpreter, its libraries and the write buffers of the store."""
_STATE_SHARE = 0.3
"""Of the rest. Merges and checkpoints hold copies of state, and steps need room for their rows."""


class MemoryLimitError(JobError):
    """A job or query needs more memory at once than the process may use."""


class MemoryShare:
    """One job's or query's account in the budget."""

    def __init__(self, budget: "MemoryBudget", on_pressure: Callable[[], None]) -> None:
        self._budget = budget
        self.on_pressure = on_pressure
        """Is called, from any thread, when it holds more than its allowance."""
        self.wanted_bytes = 0
        """The size of its state."""
        self.held_bytes = 0
        """How much of that is in memory."""

    def allowance_bytes(self) -> int:
        return self._budget.state_allowance_bytes(self)

    def close(self) -> None:
        self._budget.release(self)


class MemoryBudget:
    """Divides a limit among the state of jobs and queries, and bounds what each step may hold.

    State gets max-min fair shares: small states stay in memory whole, and large ones split what is left.
    """

    def __init__(self) -> None:
        self._limit_bytes: int | None = None
        self._lock = threading.Lock()
        self._shares: set[MemoryShare] = set()
        self._wanted_bytes = 0

    @property
    def limit_bytes(self) -> int:
        if self._limit_bytes is None:
            self._limit_bytes = max(machine_bytes() // 2, MIN_LIMIT_BYTES)
        return self._limit_bytes

    def set_limit(self, limit_bytes: int | None) -> None:
        """None stands for the default: half of what the machine or the process's cgroup has."""
        self._limit_bytes = limit_bytes

    @property
    def state_bytes(self) -> int:
        """How much state may be in memory, over all jobs and queries."""
        return int(max(self.limit_bytes - _RESERVED_BYTES, self.limit_bytes // 8) * _STATE_SHARE)

    @property
    def piece_bytes(self) -> int:
        """About how much an operator outputs at a time."""
        return min(self.limit_bytes // 64, MAX_PIECE_BYTES)

    @property
    def held_bytes(self) -> int:
        with self._lock:
            return sum(share.held_bytes for share in self._shares)

    def open_share(self, on_pressure: Callable[[], None] = lambda: None) -> MemoryShare:
        share = MemoryShare(self, on_pressure)
        with self._lock:
            self._shares.add(share)
        return share

    def release(self, share: MemoryShare) -> None:
        with self._lock:
            self._shares.discard(share)
            self._wanted_bytes -= share.wanted_bytes
            share.wanted_bytes = 0

    def want(self, share: MemoryShare, size_bytes: int) -> None:
        with self._lock:
            self._wanted_bytes += size_bytes - share.wanted_bytes
            share.wanted_bytes = size_bytes

    def state_allowance_bytes(self, share: MemoryShare) -> int:
        """How much state one share may keep in memory now. Others that hold more than that are told to spill."""
        room_bytes = self.state_bytes
        with self._lock:
            if self._wanted_bytes <= room_bytes:
                return room_bytes - self._wanted_bytes + share.wanted_bytes
            shares = sorted(self._shares, key=lambda each: each.wanted_bytes)
        for smaller, each in enumerate(shares):
            if each.wanted_bytes > (level_bytes := room_bytes // (len(shares) - smaller)):
                break
            room_bytes -= each.wanted_bytes
        for each in shares:
            if each is not share and each.held_bytes > level_bytes:
                each.on_pressure()
        return level_bytes

    def require(self, size_bytes: int, what: str) -> None:
        """Raises unless so much may be held at once, by something that cannot spill."""
        if size_bytes > self.limit_bytes // 4:
            raise MemoryLimitError(
                f"{what} would take more than {self.limit_bytes // 4 >> 20:,} MiB at once, which is a quarter of the "
                "memory limit; make it smaller, or raise the limit (--memory-limit, or memory_limit)"
            )


def machine_bytes(root: Path = Path("/")) -> int:
    """The machine's memory, or the lowest limit of the cgroups that the process is in."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError):  # Only Linux has cgroups.
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controllers)
            for each in (Path(group), *Path(group).parents) if name else ():
                file = root / "sys/fs/cgroup" / controllers / each.relative_to("/") / str(name)
                with suppress(OSError, ValueError):  # A group may be hidden from a container, or have the limit "max".
                    limits.append(int(file.read_text()))
    return min(limits)


BUDGET = MemoryBudget()
