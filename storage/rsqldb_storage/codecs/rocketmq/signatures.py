"""ACL: a request is signed with an HMAC of its fields' values, in the order of their names, and of its body."""

from __future__ import annotations

import base64
import hmac

from rsqldb_storage.codecs.rocketmq.frames import Command

ACCESS_KEY, SIGNATURE = "AccessKey", "Signature"


def sign(request: Command, access_key: str, secret_key: str) -> None:
    request.fields[ACCESS_KEY] = access_key
    request.fields[SIGNATURE] = _signature(request, secret_key).decode()


def is_signed_with(request: Command, secret_key: str) -> bool:
    return hmac.compare_digest(request.fields.get(SIGNATURE, "").encode(), _signature(request, secret_key))


def _signature(request: Command, secret_key: str) -> bytes:
    values = "".join(value for name, value in sorted(request.fields.items()) if name != SIGNATURE)
    return base64.b64encode(hmac.digest(secret_key.encode(), values.encode() + request.body, "sha1"))
