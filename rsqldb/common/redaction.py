"""Keeps the secrets in options out of listings, errors and logs."""

import re

MASK = "******"

_KEY = (
    r"password|passwd|secret|token|credential|jaas|(?:access|api|private)[._-]?key|auth[._-]?params"
    r"|key\.pem|keystore\.key|user[._-]info|oauthbearer\.config|'header\."
)
_OPTION = re.compile(
    rf"""(?:{_KEY})[\w.-]{{0,60}}['"`]?\s{{0,200}}=\s*"""
    r"""(?:'((?:[^']|'')*+)|"((?:[^"]|"")*+)|`((?:[^`]|``)*+)|([^\s,;)]*[^\s,;)']))""",
    re.IGNORECASE,
)
_URL_PASSWORD = re.compile(r"""://[^\s/:@'"]{0,200}:([^\s/'"]{1,500})@""")


def hide_secrets(text: str, *, keep_length: bool = False) -> str:
    """Masks the value of any `key = value` whose key sounds secret, and the password of any URL."""

    def masked(found: re.Match[str]) -> str:
        start, end = (at - found.start() for at in found.span(found.lastindex or 0))
        mask = re.sub(".", "*", found[0][start:end]) if keep_length else MASK
        return found[0][:start] + mask + found[0][end:]

    return _URL_PASSWORD.sub(masked, _OPTION.sub(masked, text))


def hide_secrets_of(script: str, message: str) -> str:
    """For a message about a script, which may quote a value without its key."""
    secrets = {
        found[found.lastindex or 0] for pattern in (_OPTION, _URL_PASSWORD) for found in pattern.finditer(script)
    }
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) > 3 and secret in message:  # A shorter one would match the message's own words.
            message = message.replace(secret, MASK)
    return message
