"""Confluent's schema registry and its wire format: a zero byte, a schema's id in four bytes, and the payload."""

from collections.abc import Mapping

HEADER_BYTES = 5
FORMATS = ("avro-confluent", "protobuf")
"""Those that can ask a registry. Each has the options below, after its own name."""
URL, SUBJECT, USER_INFO, TOKEN = "url", "subject", "basic-auth.user-info", "bearer-auth.token"
CREDENTIAL_SOURCES = {
    "basic-auth.credentials-source": ("user_info", "url"),
    "bearer-auth.credentials-source": ("static_token",),
}


def option_names(format_name: str) -> frozenset[str]:
    return frozenset(f"{format_name}.{name}" for name in (URL, SUBJECT, USER_INFO, TOKEN, *CREDENTIAL_SOURCES))


def registry_urls(options: Mapping[str, str], prefix: str) -> list[str]:
    """The addresses of one registry, in the order in which to try them."""
    text = options.get(f"{prefix}.{URL}")
    return [] if text is None else [url.strip() for url in text.split(",")]
