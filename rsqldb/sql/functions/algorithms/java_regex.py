"""Java's regular expressions and SQL's patterns, in the syntax that Polars takes."""

import re
from functools import lru_cache

import polars as pl

from rsqldb.common.errors import SqlError

_TOKEN = re.compile(r"\\Q.*?(?:\\E|\Z)|\\[pP]\{\w*\}|\\x\{\w*\}|\\0[0-7]{1,3}|\\.|\[\^?\]?|.", re.DOTALL)
_ASCII_CLASSES = {
    "d": "0-9",
    "w": "0-9A-Za-z_",
    "s": r"\t\n\x0B\f\r\x20",
    "h": r"\t\p{Zs}",
    "v": r"\n-\r\x85\u2028\u2029",
}
_POSIX_CLASSES = (
    "Lower",
    "Upper",
    "ASCII",
    "Alpha",
    "Digit",
    "Alnum",
    "Punct",
    "Graph",
    "Print",
    "Blank",
    "Cntrl",
    "XDigit",
    "Space",
)
_ESCAPES = {
    r"\b": r"(?-u:\b)",
    r"\B": r"\B",
    r"\e": r"\x1B",
    r"\R": r"(?:\r\n|[\n-\r\x85\u2028\u2029])",
    **{f"\\{letter}": f"[{members}]" for letter, members in _ASCII_CLASSES.items()},
    **{f"\\{letter.upper()}": f"[^{members}]" for letter, members in _ASCII_CLASSES.items()},
    **{f"\\p{{{name}}}": f"[[:{name.lower()}:]]" for name in _POSIX_CLASSES},
    **{f"\\P{{{name}}}": f"[[:^{name.lower()}:]]" for name in _POSIX_CLASSES},
}
_LACKING = {
    "lookahead and lookbehind": re.compile(r"\(\?<?[=!]"),
    "atomic groups": re.compile(r"\(\?>"),
    "possessive quantifiers": re.compile(r"[*+?}]\+"),
    "backreferences": re.compile(r"\\[1-9k]"),
    r"the anchors \G and \Z": re.compile(r"\\[GZ]"),
    "the flags d, u and U": re.compile(r"\(\?[a-zA-Z-]*[duU][a-zA-Z-]*[:)]"),
}


def literally(text: str) -> str:
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):X}}}" for c in text)


@lru_cache(maxsize=1024)
def from_java(pattern: str) -> str:
    parts, class_depth = [], 0
    for found in _TOKEN.finditer(pattern):
        token = found[0]
        for feature, start in _LACKING.items():
            if not class_depth and start.match(pattern, found.start()):
                raise SqlError(f"the pattern '{pattern}' cannot be used: {feature} are not supported")
        if token[0] == "[":
            class_depth += 1
        elif token == "]" and class_depth:
            class_depth -= 1
        parts.append(_translated(token))
    return _checked("(?R)" + "".join(parts), pattern)  # With R, a dot does not match a carriage return.


def _translated(token: str) -> str:
    if token.startswith(r"\Q"):
        return literally(token[2:].removesuffix(r"\E"))
    if token.startswith(r"\0") and len(token) > 2:
        return literally(chr(int(token[2:], 8)))
    if len(token) == 2 and token[0] == "\\" and not token[1].isalnum():
        return literally(token[1])
    return _ESCAPES.get(token, token)


def _checked(regex: str, written: str) -> str:
    try:
        pl.select(pl.lit("").str.contains(regex))
    except pl.exceptions.PolarsError as error:
        cause = re.search(r"^error: (.+)", str(error), re.MULTILINE)
        raise SqlError(f"the pattern '{written}' is not valid: {cause[1] if cause else 'it is too large'}") from None
    return regex


def group_count(regex: str) -> int:
    groups = pl.select(pl.lit("").str.extract_groups(f"(){regex}")).to_series()
    return len(groups.struct.fields) - 1


def like_translations(escape: str) -> dict[str, str]:
    """What each special piece of a LIKE pattern is in a regular expression; longer pieces first."""
    escaped = {escape + character: literally(character) for character in ("%", "_", escape)} if escape else {}
    return escaped | {"%": ".*", "_": "."} | {character: literally(character) for character in r"\.+*?()|[]{}^$"}


@lru_cache(maxsize=1024)
def from_like(pattern: str, escape: str) -> str:
    translations = like_translations(escape)
    pieces = re.findall(f"{re.escape(escape)}.?|." if escape else ".", pattern, re.DOTALL)
    if escape and any(piece[0] == escape and (len(piece) == 1 or piece not in translations) for piece in pieces):
        raise SqlError(f"in the pattern '{pattern}', {escape} must be followed by %, _ or {escape}")
    return _checked(f"(?s)^{''.join(translations.get(piece, piece) for piece in pieces)}$", pattern)


@lru_cache(maxsize=1024)
def from_similar(pattern: str, escape: str) -> str:
    parts = []
    for piece in re.findall(
        (f"{re.escape(escape)}.|" if escape else "") + r"\[(?:\[:\w+:\]|[^\]])+\]|.", pattern, re.DOTALL
    ):
        if piece[0] == escape:
            parts.append(literally(piece[1:]))
        elif piece[0] == "[":
            parts.append(re.sub(r"\[:\w+:\]", lambda name: name[0].lower(), piece.replace("\\", "\\\\")))
        else:
            parts.append({"%": ".*", "_": "."}.get(piece, literally(piece) if piece in "\\.^$" else piece))
    return _checked(f"(?s)^(?:{''.join(parts)})$", pattern)
