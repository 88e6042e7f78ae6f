"""The server's side of SCRAM-SHA-256 (RFC 5802 and 7677), without channel binding.

libpq sends an empty user name in it, which SCRAM libraries refuse. Tokens are ASCII, so they need no SASLprep.
"""

import hashlib
import hmac
import re
import secrets
from base64 import b64encode

from rsqldb_server.protocols.common.connection import MalformedError

MECHANISM = "SCRAM-SHA-256"

_ITERATIONS = 4096
_CLIENT_FIRST = re.compile(rb"(?P<header>[ny],,)(?P<bare>n=[^,]*,r=(?P<nonce>[!-+\--~]+)(?:,.*)?)", re.DOTALL)


class ScramExchange:
    """One login. `challenge` is the server's first message."""

    def __init__(self, password: str, client_first: bytes) -> None:
        if not (first := _CLIENT_FIRST.fullmatch(client_first)):
            raise MalformedError("the first message of SCRAM is malformed")
        self._password, self._salt = password.encode(), secrets.token_bytes(16)
        nonce = first["nonce"] + b64encode(secrets.token_bytes(18))
        self.challenge = b"r=%b,s=%b,i=%d" % (nonce, b64encode(self._salt), _ITERATIONS)
        self._final_head = b"c=%b,r=%b" % (b64encode(first["header"]), nonce)
        self._transcript = b",".join([first["bare"], self.challenge, self._final_head])

    def verify(self, client_final: bytes) -> bytes | None:
        """The server's last message, or None if the client does not know the password."""
        salted = hashlib.pbkdf2_hmac("sha256", self._password, self._salt, _ITERATIONS)
        client_key = _signed(salted, b"Client Key")
        signature = _signed(hashlib.sha256(client_key).digest(), self._transcript)
        proof = bytes(one ^ other for one, other in zip(client_key, signature, strict=True))
        if not hmac.compare_digest(client_final, b"%b,p=%b" % (self._final_head, b64encode(proof))):
            return None
        return b"v=" + b64encode(_signed(_signed(salted, b"Server Key"), self._transcript))


def _signed(key: bytes, data: bytes) -> bytes:
    return hmac.digest(key, data, "sha256")
