import polars as pl
import pytest

from rsqldb_engine.formats.protocols import FormatError
from tests.engine.formats.decoding import decode, encode
from tests.engine.formats.files import read_file

RAW = {"format": "raw"}


def test_a_message_is_its_text_or_its_bytes():
    messages = [b"a\nb", b"", None, b"\xff"]
    assert decode({"v": pl.Binary}, messages, RAW) == [(b"a\nb",), (b"",), None, (b"\xff",)]
    assert decode({"v": pl.String}, messages, RAW) == [
        ("a\nb",),
        ("",),
        None,
        "the text is not UTF-8; save it as UTF-8",
    ]
    assert decode({"v": pl.Int32}, ["3", "x"], RAW) == [(3,), "column v: 'x' is not an INT"]
    assert encode(pl.DataFrame({"v": [b"\xff", None]}), RAW).values.to_list() == [b"\xff", b""]


def test_the_lines_of_a_file_lose_their_ends(tmp_path):
    assert read_file(tmp_path, "\ufeffa\r\n\r\nb", {"v": pl.String}, RAW) == ([("a",), ("",), ("b",)], [])


def test_it_takes_one_column():
    with pytest.raises(FormatError, match="one column"):
        decode({"a": pl.String, "b": pl.String}, [], RAW, wanted=["a"])
