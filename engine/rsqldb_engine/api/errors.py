"""The error for a pipeline that is built or used wrongly."""

from collections.abc import Iterable

from rsqldb_storage.common.suggestions import closest
from rsqldb_storage.errors import Error


class PipelineError(Error):
    """A pipeline cannot be built or run as it was asked."""


def unknown(kind: str, name: object, known: Iterable[str]) -> PipelineError:
    known = list(known)
    near = closest(name, known)
    advice = f"did you mean {near!r}?" if near else f"there are: {', '.join(known) or 'none'}"
    return PipelineError(f"there is no {kind} {name!r}; {advice}")
