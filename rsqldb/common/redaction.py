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
_URL_PARAMETER = re.compile(r"[?&]\w{0,20}password=((?:[^&'\s]|'')++)", re.IGNORECASE)
_WEBHOOK_PATH = re.compile(
    r"""['"`]url['"`]\s{0,200}=\s{0,200}'https?://[^/?'\s]{0,1000}[/?]((?:[^']|'')++)""", re.IGNORECASE
)
_SECRETS = (_WEBHOOK_PATH, _URL_PARAMETER, _OPTION, _URL_PASSWORD)


def hide_secrets(text: str, *, keep_length: bool = False) -> str:
    """Masks the value of any `key = value` whose key sounds secret, any URL's password, and a webhook's path."""

    def masked(found: re.Match[str]) -> str:
        start, end = (at - found.start() for at in found.span(found.lastindex or 0))
        mask = re.sub(".", "*", found[0][start:end]) if keep_length else MASK
        return found[0][:start] + mask + found[0][end:]

    for pattern in _SECRETS:
        text = pattern.sub(masked, text)
    return text


def hide_secrets_of(script: str, message: str) -> str:
    """For a message about a script, which may quote a value without its key."""
    secrets = {found[found.lastindex or 0] for pattern in _SECRETS for found in pattern.finditer(script)}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) > 3 and secret in message:  # A shorter one would match the message's own words.
            message = message.replace(secret, MASK)
    return message
