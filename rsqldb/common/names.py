"""Matches a name that a user writes to a column or a field."""

from collections.abc import Collection


def match_name(written: str, known: Collection[str]) -> str | None:
    """The name that is spelled exactly so, or else the first that differs only in letter case."""
    if written in known:
        return written
    folded = written.casefold()
    return next((name for name in known if name.casefold() == folded), None)
