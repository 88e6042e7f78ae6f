"""Faults in how a pipeline is put together or used."""

from collections.abc import Iterable
from difflib import get_close_matches

from rsqldb_storage.errors import Error


class PipelineError(Error):
    """A pipeline cannot be built or run as it was asked."""


def unknown(kind: str, name: object, known: Iterable[str]) -> PipelineError:
    known = list(known)
    near = get_close_matches(str(name), known, 1)
    advice = f"did you mean {near[0]!r}?" if near else f"there are: {', '.join(known) or 'none'}"
    return PipelineError(f"there is no {kind} {name!r}; {advice}")
