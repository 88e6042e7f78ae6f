"""A record's headers, to and from a message's tag, index keys and headers.

A message's headers are a JSON object of strings. Kafka's may be binary, null or repeated: then the object has them as
text, as far as that goes, and one more entry with their exact bytes.
"""

import base64
import json
from contextlib import suppress
from typing import NamedTuple, TypeAlias

from rsqldb_server.protocols.common.rows import INDEX_KEYS_HEADER, PRIVATE_MARK, TAG_HEADER, pack_headers
from rsqldb_storage.common import varints

TAG, INDEX_KEYS, EXACT = TAG_HEADER.encode(), INDEX_KEYS_HEADER.encode(), PRIVATE_MARK + "kafka.headers"

MAX_HEADERS = 10_000  # Of a record. One can take two bytes, and next to nothing if it is compressed.

Pairs: TypeAlias = list[tuple[bytes, bytes | None]]


class RecordHeaders(NamedTuple):
    """A record's headers as a message's tag, index keys and headers."""

    tag: bytes | None
    headers: bytes | None
    index_keys: bytes | None


def from_wire(section: bytes) -> RecordHeaders:
    """From the end of a record: a count, and so many headers. Raises ValueError if it is anything else."""
    pairs = parse(section)
    tag, index_keys = _pop(pairs, TAG), _pop(pairs, INDEX_KEYS)
    texts = _as_text(pairs)
    if _as_pairs(texts) != pairs:
        texts[EXACT] = base64.b64encode(varints.write(len(pairs)) + _join(pairs)).decode()
    return RecordHeaders(tag, pack_headers(texts), index_keys)


def to_wire(tag: bytes | None, headers: bytes | None, index_keys: bytes | None) -> tuple[int, bytes]:
    """How many headers the record has, and those."""
    pairs = _stored_pairs(headers) if headers else []
    pairs += [(name, text) for name, text in ((TAG, tag), (INDEX_KEYS, index_keys)) if text is not None]
    return len(pairs), _join(pairs)


def _stored_pairs(headers: bytes) -> Pairs:
    try:
        texts = json.loads(headers)
    except (ValueError, RecursionError):
        texts = None
    if not isinstance(texts, dict):  # SQL can write any text there, and one such message must not stop a consumer.
        return [(b"rsqldb.headers", headers)]
    if isinstance(texts.get(EXACT), str):
        with suppress(ValueError):
            exact = parse(base64.b64decode(texts[EXACT]))
            if _as_text(exact) == _public(texts):  # Or else a query has changed them since.
                return exact
    return _as_pairs(_public(texts))


def _pop(pairs: Pairs, wanted: bytes) -> bytes | None:
    for index, (name, value) in enumerate(pairs):
        if name == wanted and value is not None:
            return pairs.pop(index)[1]
    return None


def _as_text(pairs: Pairs) -> dict[str, str]:
    return _public({name.decode(): (value or b"").decode(errors="replace") for name, value in pairs})


def _public(texts: dict[str, str]) -> dict[str, str]:
    return {name: text for name, text in texts.items() if not name.startswith(PRIVATE_MARK)}


def _as_pairs(texts: dict[str, str]) -> Pairs:
    def encoded(text: object) -> bytes:
        return (text if isinstance(text, str) else json.dumps(text)).encode(errors="replace")

    return [(encoded(name), None if text is None else encoded(text)) for name, text in texts.items()]


def parse(section: bytes) -> Pairs:
    pairs: Pairs = []
    try:
        count, at = varints.read(section, 0)
        if count > MAX_HEADERS:
            raise ValueError(f"a record may have {MAX_HEADERS} headers, and one has {count}")
        for _ in range(count):
            name, at = varints.read_bytes(section, at)
            value, at = varints.read_bytes(section, at)
            if name is None or name.decode(errors="ignore").encode() != name:
                raise ValueError("a header's name must be UTF-8 text")
            pairs.append((name, value))
    except IndexError:
        raise ValueError("the headers run past the end of their record") from None
    if count < 0 or at != len(section):
        raise ValueError("the headers do not end with their record")
    return pairs


def _join(pairs: Pairs) -> bytes:
    parts = []
    for name, value in pairs:
        parts += [varints.write(len(name)), name, varints.write(-1 if value is None else len(value)), value or b""]
    return b"".join(parts)
