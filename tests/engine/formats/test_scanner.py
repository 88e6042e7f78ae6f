"""The compiled scanner gives what the array operations give."""

import json
import mmap
import random
import shutil

import numpy as np
import polars as pl
import pytest

from rsqldb_engine import native
from rsqldb_engine.core.batch import INSTANT, TIMESTAMP
from rsqldb_engine.formats import registry
from rsqldb_engine.formats.json import members, parser
from rsqldb_engine.formats.spans import line_ends
from rsqldb_storage.common.values import Values
from tests.engine.formats.decoding import decode, reading, uncompiled

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="the scanner needs a C compiler")


def damaged(rng, text, letters):
    for _ in range(rng.choice([0, 0, 1, 1, 2, 3])):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice([*letters, ""]) + text[at + rng.randrange(2) :]
    return text


def differences(columns, messages, *options, **more):
    both = decode(columns, messages, *options, **more), uncompiled(columns, messages, *options, **more)
    return [case for case in zip(messages, *both, strict=True) if repr(case[1]) != repr(case[2])][:5]


def test_it_is_there_where_a_compiler_is():
    assert native.library is not None, "install the project again"


@pytest.mark.parametrize("seed", range(3))
def test_damaged_documents(seed):
    rng = random.Random(seed)
    names = [
        "a",
        "A",
        "b",
        "Über",
        "über",
        "a name of over sixteen letters",
        "a name of over fifteen letters",
        'q"',
        "",
    ]
    values = [0, -0.5, 1e300, 10**17, 10**18, -(10**19), "", "twelve bytes", "thirteen byte", "é\n", '\\"', None, False]
    values += [float("nan"), float("-inf"), [], {}, [1, [{"a": "]"}], None], {"A": 1, "a": {"b": 2}}, "300", "-7"]

    def message():
        pairs = [(rng.choice(names), rng.choice(values)) for _ in range(rng.randrange(5))]
        space, escaped = rng.choice(["", "", " ", "\t\n"]), rng.random() < 0.3
        spelled = [f"{space}:{space}".join(json.dumps(part, ensure_ascii=escaped) for part in pair) for pair in pairs]
        return damaged(rng, space + "{" + f",{space}".join(spelled) + "}" + space, '{}[]",: 01.eE+-\\\x00\rnN')

    messages = [message() for _ in range(6000)]
    row = pl.Struct({"a": pl.String, "b": pl.Int8})
    for columns in (
        dict.fromkeys(["a", "über", names[5], 'q"'], pl.String),
        {"a": pl.Int64, "A": pl.Int8},
        {"B": row, "Über": pl.List(pl.String)},
    ):
        for _ in range(2):  # The second time, the scanner has been told the names.
            assert differences(columns, messages) == []


@pytest.mark.parametrize(
    ("dtype", "zone", "unit"),
    [
        (TIMESTAMP, "UTC", "ms"),
        (INSTANT, "Europe/Berlin", "s"),
        (TIMESTAMP, "America/Havana", "us"),
        (INSTANT, "UTC", "ns"),
    ],
)
def test_timestamps(dtype, zone, unit):
    rng = random.Random(unit)

    def time():
        if rng.random() < 0.2:
            return str(rng.choice([1, -1]) * rng.randrange(10 ** rng.randrange(1, 20)))
        year = rng.choice([1, 1000, 1001, 1900, 1969, 2000, 2024, 2025, 9998, 9999])
        day = f"{year:04}-{rng.choice([2, 3, 10, rng.randrange(14)]):02}-{rng.choice([29, 30, rng.randrange(33)]):02}"
        clock = f"{rng.choice([2, rng.randrange(25)]):02}:{rng.randrange(61):02}:{rng.randrange(61):02}"
        fraction = ("." + str(rng.randrange(10**11)).zfill(11))[: rng.randrange(12)]
        offset = rng.choice(["", "", "Z", "+02:00", "-0930", "+23:59", "-24:00", "+01:60", "+02"])
        return day + rng.choice(" T") + clock + fraction + offset

    messages = [json.dumps({"t": damaged(rng, time(), "0159-:.TZ+ ") if n % 2 else time()}) for n in range(8000)]
    decoder = registry.decoder(reading({"t": dtype}, {"timestamp.unit": unit}, zone=zone))
    ours = decoder.decode(Values.from_list(messages))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "library", None)
        theirs = decoder.decode(Values.from_list(messages))
    assert 2000 < ours.frame.height < 7000
    assert ours.faults.rows() == theirs.faults.rows()
    assert ours.frame["t"].to_physical().to_list() == theirs.frame["t"].to_physical().to_list()


def test_names_in_other_scripts_need_the_slow_pass_once(monkeypatch):
    columns, message = {"价格": pl.Int32}, json.dumps({"名称": "x", "价格": 3})
    assert decode(columns, [message]) == [(3,)]
    monkeypatch.delattr(members, "find_items")
    assert decode(columns, [message]) == [(3,)]


def test_nothing_past_the_buffer_is_read(tmp_path):
    """The page after a mapped file's last is there, but a look at it ends the process."""
    path = tmp_path / "page"
    whole = '{"s": "a\\"b", "a rather long name": [-1.5e3, true], "t": "2025-01-01T00:00:00.5+01:00", "i": 12}'
    decoder = registry.decoder(reading({"s": pl.String, "t": TIMESTAMP, "i": pl.Int64}))
    for length in range(1, len(whole) + 1):
        path.write_bytes(bytes(2 * mmap.PAGESIZE))
        with path.open("r+b") as file:
            mapped = mmap.mmap(file.fileno(), 0)
            file.truncate(mmap.PAGESIZE)
        data = np.frombuffer(mapped, np.uint8)[mmap.PAGESIZE - length - 1 : mmap.PAGESIZE]
        data[:] = list(whole[:length].encode() + b"\n")
        assert line_ends(data, 0, len(data), ord("\n")).tolist() == [len(data)]
        assert decoder.decode(Values(data, np.array([0, len(data)]))).frame.height == (length == len(whole))


def test_a_large_input_says_once_that_the_scanner_is_missing(caplog):
    messages = [json.dumps({"a": "x" * (3 << 20)})]
    decode({"a": pl.String}, messages)
    uncompiled({"a": pl.String}, ["{}"])
    assert not caplog.records
    parser._warn_once.cache_clear()
    for _ in range(2):
        uncompiled({"a": pl.String}, messages)
    assert ["no C compiler" in message for message in caplog.messages] == [True]
