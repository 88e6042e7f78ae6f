"""Finding the name that a user probably meant."""

from collections.abc import Iterable
from difflib import get_close_matches


def closest(name: object, known: Iterable[str]) -> str | None:
    """The known name that is most like it, whatever their case, if any is close."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    close = get_close_matches(str(name).casefold(), by_folded, n=1)
    return by_folded[close[0]] if close else None


def did_you_mean(name: object, known: Iterable[str], quote: str = "'") -> str:
    """The end of an error message that offers the closest known name, or nothing."""
    found = closest(name, known)
    return "" if found is None else f"; did you mean {quote}{found}{quote}?"
