"""Whoever runs a script, as the database sees them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from rsqldb_engine.runtime.report import JobReport


class SessionListener(Protocol):
    """Jobs call `note` and `warn` from their own threads, also after their script has ended."""

    def on_notice(self, text: str) -> None: ...

    def on_warning(self, text: str) -> None: ...

    def on_progress(self, label: str, report: Callable[[], JobReport]) -> AbstractContextManager[object]:
        """Held while the script waits for a job or a query."""
        return nullcontext()
