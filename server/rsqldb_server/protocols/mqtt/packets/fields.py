"""Reads a packet's fields, one after another."""

from rsqldb_server.protocols.common.connection import MalformedError
from rsqldb_storage.common import varints

MAX_ITEMS = 10_000
"""Of one packet's filters, or its properties."""

CONNECT, PUBLISH, SUBSCRIBE, UNSUBSCRIBE = 0x10, 0x30, 0x82, 0xA2
_DISCONNECT, _AUTH = 0xE0, 0xF0
_ACKNOWLEDGEMENTS = (0x40, 0x50, 0x62, 0x70)
_PING = 0xC0

_USER_PROPERTY, _SUBSCRIPTION_ID = 0x26, 0x0B
_TEXT_PROPERTIES, _BINARY_PROPERTIES = (0x03, 0x08, 0x15, 0x1C, 0x1F), (0x09, 0x16)
_PROPERTY_BYTES = {0x01: 1, 0x02: 4, 0x11: 4, 0x17: 1, 0x18: 4, 0x19: 1, 0x21: 2, 0x22: 2, 0x23: 2, 0x27: 4}


class Fields:
    """A reader of the bytes after a packet's length. It raises MalformedError or ValueError."""

    def __init__(self, frame: bytes) -> None:
        self._frame, self._at = frame, 2
        while frame[self._at - 1] & 0x80:
            self._at += 1

    @property
    def are_left(self) -> bool:
        return self._at < len(self._frame)

    def take(self, count: int) -> bytes:
        self._at += count
        if self._at > len(self._frame):
            raise MalformedError(f"a packet of type {self._frame[0] >> 4} ends too soon")
        return self._frame[self._at - count : self._at]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size))

    def binary(self) -> bytes:
        return self.take(int.from_bytes(self.take(2)))

    def text(self) -> str:
        return self.binary().decode()

    def rest(self) -> bytes:
        return self._frame[self._at :]

    def filters(self, option_bytes: int) -> list[tuple[str, int]]:
        """All that are left, each with its options."""
        found: list[tuple[str, int]] = []
        while self.are_left:
            if len(found) == MAX_ITEMS:
                raise ValueError(f"it has over {MAX_ITEMS:,} filters")
            found.append((self.text(), self.number(option_bytes)))
        return found

    def skip_properties(self) -> None:
        """Those that a client may send."""
        end, count = self._varying_number() + self._at, 0
        while self._at < end:
            kind, count = self.number(1), count + 1
            if count > MAX_ITEMS:
                raise ValueError(f"it has over {MAX_ITEMS:,} properties")
            if kind == _USER_PROPERTY:
                self.text(), self.text()
            elif kind in _TEXT_PROPERTIES:
                self.text()
            elif kind in _BINARY_PROPERTIES:
                self.binary()
            elif kind == _SUBSCRIPTION_ID:
                self._varying_number()
            elif kind in _PROPERTY_BYTES:
                self.take(_PROPERTY_BYTES[kind])
            else:
                raise ValueError(f"no client sends the property {kind}")
        if self._at > end:
            raise ValueError("its properties overrun their length")

    def _varying_number(self) -> int:
        try:
            number, self._at = varints.read_unsigned(self._frame, self._at, max_bytes=4)
        except IndexError:
            raise MalformedError(f"a packet of type {self._frame[0] >> 4} ends too soon") from None
        return number


def vet(frame: bytes) -> None:
    """Validates a packet of version 5 before `mqtt5` reads it, as that panics on bad UTF-8 and limits no count."""
    first, fields = frame[0], Fields(frame)
    if first & 0xF0 == PUBLISH:
        fields.text()
        fields.take(2 if first & 0x06 else 0)
        fields.skip_properties()
    elif first in _ACKNOWLEDGEMENTS or first in (_DISCONNECT, _AUTH):
        if len(fields.rest()) > (head_bytes := 3 if first in _ACKNOWLEDGEMENTS else 1):
            fields.take(head_bytes)
            fields.skip_properties()
    elif first in (SUBSCRIBE, UNSUBSCRIBE):
        fields.take(2)
        fields.skip_properties()
        fields.filters(int(first == SUBSCRIBE))
    elif first == CONNECT:
        _vet_connect(fields)
    elif first != _PING:
        raise ValueError("its flags are wrong, or no client sends it")


def _vet_connect(fields: Fields) -> None:
    _, _, flags, _ = fields.text(), fields.number(1), fields.number(1), fields.number(2)
    fields.skip_properties()
    fields.text()
    if flags & 0x04:
        fields.skip_properties()
        fields.text(), fields.binary()
    if flags & 0x80:
        fields.text()
