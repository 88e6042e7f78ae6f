"""Rows as a table of text, laid out by whole columns."""

import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

import polars as pl

from rsqldb.common.types import SqlType
from rsqldb_engine.formats.json.writer import plain_text
from rsqldb_engine.jobs.handle import counted

_SAMPLE_ROWS = 100_000
_SAMPLE_TIME_S = 1.0
_WIDEST_PADDING = 200
_BETWEEN = " | "
_CONTROLS = [*range(0x20), *range(0x7F, 0xA0), *range(0x202A, 0x202F), *range(0x2066, 0x206A)]
_ESCAPES = {chr(code): ascii(chr(code))[1:-1] for code in _CONTROLS}


def table_lines(
    columns: Mapping[str, SqlType], frames: Iterator[pl.DataFrame], zone: str, endless: bool
) -> Iterator[bytes]:
    """The first rows set the widths, so that a long result need not be held. No value is ever cut."""
    texts = (_as_text(frame, columns, zone) for frame in frames)
    sample = _sample(texts, 0 if endless else _SAMPLE_TIME_S)
    header = pl.DataFrame({str(number): [name] for number, name in enumerate(columns)}).select(_escaped(pl.all()))
    widths = [min(int(_cells(column).to_numpy().max()), _WIDEST_PADDING) for column in pl.concat([header, *sample])]
    to_right = [type_.is_numeric for type_ in columns.values()]
    yield _laid_out(header, widths, to_right) + "-+-".join("-" * width for width in widths).encode() + b"\n"
    count = 0
    for text in chain(sample, texts):
        count += text.height
        yield _laid_out(text, widths, to_right)
    yield f"({counted(count, 'row')})\n".encode()


def _sample(texts: Iterator[pl.DataFrame], timeout_s: float) -> list[pl.DataFrame]:
    sample: list[pl.DataFrame] = []
    rows, deadline_s = 0, time.monotonic() + timeout_s
    for text in texts:
        sample.append(text)
        rows += text.height
        if rows >= _SAMPLE_ROWS or time.monotonic() >= deadline_s:
            break
    return sample


def _as_text(frame: pl.DataFrame, columns: Mapping[str, SqlType], zone: str) -> pl.DataFrame:
    return frame.select(
        _escaped(plain_text(pl.nth(number), type_.dtype, zone)).fill_null("NULL").alias(str(number))
        for number, type_ in enumerate(columns.values())
    )


def _escaped(text: pl.Expr) -> pl.Expr:
    return text.str.replace_many(_ESCAPES)


def _cells(text: pl.Series) -> pl.Series:
    """How wide a terminal shows each text: two cells for Chinese or an emoji, none for a combining mark."""
    if (characters := text.str.len_chars()).equals(text.str.len_bytes()):
        return characters.cast(pl.Int64)
    from rich.cells import cell_len

    foreign = text.filter(characters != text.str.len_bytes()).str.extract_all(r"[^ -~]").explode().unique()
    widths = characters.cast(pl.Int64)
    for change in (-1, 1):
        if odd := [character for character in foreign if cell_len(character) == 1 + change]:
            widths += text.str.count_matches(f"[{''.join(odd)}]").cast(pl.Int64) * change
    return widths


def _laid_out(text: pl.DataFrame, widths: Sequence[int], to_right: Sequence[bool]) -> bytes:
    padded = []
    for number, column in enumerate(text):
        length = (widths[number] - _cells(column)).clip(0) + column.str.len_chars()
        if to_right[number]:
            column = column.str.pad_start(length)
        elif number < text.width - 1:
            column = column.str.pad_end(length)
        padded.append(column)
    lines: str = pl.DataFrame(padded).select(pl.concat_str(pl.all(), separator=_BETWEEN).str.join("\n")).item()
    return f"{lines}\n".encode()
