"""The quota on sessions' memory. Each user has their own, so that none can shut the others out."""

from dataclasses import dataclass

MAX_SESSION_BYTES = 16 << 20
MAX_USER_BYTES = 512 << 20

# About what Python takes for each.
SESSION_BYTES = 4096
SUBSCRIPTION_BYTES = 500
LEVEL_BYTES = 300
TOPIC_BYTES = 100


@dataclass
class MemoryQuota:
    """One user's quota."""

    used_bytes: int = 0

    def has_room(self, size_bytes: int) -> bool:
        return self.used_bytes + size_bytes <= MAX_USER_BYTES
