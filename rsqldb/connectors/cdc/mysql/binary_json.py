"""MySQL's binary JSON as the text that MySQL prints for it. The format is described in its source, `json_binary.h`."""

import base64
import json
import struct

_SCALARS = {5: "<h", 6: "<H", 7: "<i", 8: "<I", 9: "<q", 10: "<Q", 11: "<d"}
_LITERAL, _STRING = 4, 12
_LITERALS = ("null", "true", "false")
_TIMESTAMP, _DATE, _TIME, _DATETIME, _DECIMAL = 7, 10, 11, 12, 246
_LEFTOVER_BYTES = (0, 1, 1, 2, 2, 3, 3, 4, 4, 4)


def json_text(data: bytes) -> str:
    return _value(data[0], data, 1) if data else "null"


def _value(kind: int, data: bytes, at: int) -> str:
    if kind < _LITERAL:
        return _container(data, at, is_object=kind < 2, is_large=kind % 2 == 1)
    if kind == _LITERAL:
        return _LITERALS[data[at]]
    if kind in _SCALARS:
        return repr(struct.unpack_from(_SCALARS[kind], data, at)[0]).replace("e+", "e").replace("e-0", "e-")
    if kind == _STRING:
        return _quoted(_sized(data, at))
    return _opaque(data[at], _sized(data, at + 1))


def _container(data: bytes, start: int, *, is_object: bool, is_large: bool) -> str:
    """A count and a size, an entry for each key, and one for each value. Offsets count from the start."""
    size = 4 if is_large else 2

    def number(at: int, length: int = size) -> int:
        return int.from_bytes(data[at : at + length], "little")

    count = number(start)
    keys_at = start + 2 * size
    values_at = keys_at + is_object * count * (size + 2)
    members = []
    for place in range(count):
        entry = values_at + place * (size + 1)
        is_inline = _LITERAL <= data[entry] <= (8 if is_large else 6)
        text = _value(data[entry], data, entry + 1 if is_inline else start + number(entry + 1))
        if is_object:
            key = start + number(entry := keys_at + place * (size + 2))
            text = f"{_quoted(data[key : key + number(entry + size, 2)])}: {text}"
        members.append(text)
    return f"{{{', '.join(members)}}}" if is_object else f"[{', '.join(members)}]"


def _sized(data: bytes, at: int) -> bytes:
    size = shift = 0
    while True:
        size, shift, at = size | (data[at] & 127) << shift, shift + 7, at + 1
        if data[at - 1] < 128:
            return data[at : at + size]


def _quoted(text: bytes) -> str:
    return json.dumps(text.decode(errors="replace"), ensure_ascii=False)


def _opaque(column_type: int, data: bytes) -> str:
    """A value of an SQL type that JSON lacks."""
    if column_type == _DECIMAL:
        return _decimal(data[0] - data[1], data[1], data[2:])
    if column_type not in (_TIMESTAMP, _DATE, _TIME, _DATETIME):
        return f'"base64:type{column_type}:{base64.b64encode(data).decode()}"'
    packed = int.from_bytes(data, "little", signed=True)
    whole, micros = divmod(abs(packed), 1 << 24)
    rest = f"{whole >> 6 & 63:02}:{whole & 63:02}.{micros:06}"
    if column_type == _TIME:
        return f'"{"-" * (packed < 0)}{whole >> 12:02}:{rest}"'
    date = f"{(whole >> 22) // 13:04}-{(whole >> 22) % 13:02}-{whole >> 17 & 31:02}"
    return f'"{date}"' if column_type == _DATE else f'"{date} {whole >> 12 & 31:02}:{rest}"'


def _decimal(whole: int, scale: int, data: bytes) -> str:
    is_negative = data[0] < 128
    data = bytes(byte ^ 255 * is_negative for byte in bytes([data[0] ^ 128]) + data[1:])
    digits = ""
    for count in filter(None, [whole % 9, *[9] * (whole // 9 + scale // 9), scale % 9]):
        size = _LEFTOVER_BYTES[count]
        digits, data = digits + f"{int.from_bytes(data[:size]):0{count}}", data[size:]
    return f"{'-' * is_negative}{int(digits[:whole] or 0)}{'.' * (scale > 0)}{digits[whole:]}"
