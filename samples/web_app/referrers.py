"""A function for SQL."""

from urllib.parse import urlsplit


def site_of(referrer: str | None) -> str:
    if not referrer:
        return "direct"
    if not (host := urlsplit(referrer).hostname):
        raise ValueError(f"{referrer} names no site")
    return host.removeprefix("www.")
