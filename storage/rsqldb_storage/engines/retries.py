"""The stamps that clients put on writes so as to retry them. Clients come and go, so shards forget these in time."""

from collections.abc import Mapping

from rsqldb_storage.messages import ProducerSequence

WRITER_PREFIX = "client "
"""Such a writer's epoch is the time of its last write, in epoch milliseconds."""

_KEPT_MS = 600_000
_KEPT_WRITERS = 32  # However old they seem, as a client's clock can be wrong.


def idle_writers(writers: Mapping[str, tuple[int, int]], stamp: ProducerSequence, now_ms: int) -> set[str]:
    """Those to forget as this stamp comes in."""
    if stamp.writer in writers or not stamp.writer.startswith(WRITER_PREFIX):
        return set()
    by_time = sorted((epoch, name) for name, (epoch, _) in writers.items() if name.startswith(WRITER_PREFIX))
    return {name for epoch, name in by_time[:-_KEPT_WRITERS] if epoch < now_ms - _KEPT_MS}
