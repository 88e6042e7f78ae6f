"""The callbacks by which the database sends notices and progress to whoever runs a script."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from rsqldb_engine.runtime.report import JobReport


class SessionListener(Protocol):
    """Receives a session's notices.

    Jobs call `on_notice` and `on_warning` from their own threads, also after their script.
    """

    def on_notice(self, text: str) -> None: ...

    def on_warning(self, text: str) -> None: ...

    def on_progress(self, label: str, report: Callable[[], JobReport]) -> AbstractContextManager[object]:
        """Held while the script waits for a job or a query."""
        return nullcontext()
