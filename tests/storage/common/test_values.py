import subprocess
import sys

import numpy as np
import pyarrow as pa
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rsqldb_storage.messages import Messages, Values

ITEMS = st.lists(st.sampled_from([None, b"", b"\n", b"a", b"ab", b"\0\xff", b"long" * 3000]), max_size=8)


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow])
@given(ITEMS, st.integers(0, 9), st.integers(0, 9), st.randoms())
def test_values_behave_as_a_list(items, start, length, rng):
    column = Values.from_list(items)
    rows = rng.choices(range(len(items)), k=len(items))
    assert column.to_list() == column.to_arrow().to_pylist() == [column[row] for row in range(len(items))] == items
    assert column.slice(start, start + length).to_list() == items[start : start + length]
    assert column.take(np.array(rows, np.int64)).to_list() == [items[row] for row in rows]
    assert Values.concat([column, column.slice(start, 9)]).to_list() == items + items[start:]
    assert Values.from_arrow(pa.array(items, pa.binary())[start:]).to_list() == items[start:]
    assert Values.from_arrow(pa.chunked_array([items, items], pa.binary_view())).to_list() == items * 2
    assert [column.equals(item).tolist() for item in (b"", b"a")] == [
        [i == item for i in items] for item in (b"", b"a")
    ]
    assert column.hashes().tolist() == [Values.from_list([item]).hashes()[0] for item in items]


def test_lines():
    assert [Values.from_lines(text).to_list() for text in (b"", b"a\n\nb", b"a\n")] == [[], [b"a", b"", b"b"], [b"a"]]
    assert [Values.from_list([item]).is_one_per_line() for item in ("a", "a\nb")] == [True, False]


def test_hashes_follow_their_definition_for_ever():
    def slow_hash(item):
        mixed = sum((byte + 1) * 0x9E3779B97F4A7C15**power for power, byte in enumerate(item + b"\n", 1)) % 2**64
        mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB % 2**64
        return mixed ^ mixed >> 31

    items = [b"", b"user-1", b"\xff" * 70]
    assert Values.from_list(items).hashes().tolist() == list(map(slow_hash, items))


def test_concat_fills_the_columns_that_some_parts_lack():
    assert Messages.concat([Messages.of("a"), Messages.of("b", "k")]).keys.to_list() == [None, b"k"]


def test_the_store_imports_no_heavy_library():
    code = "import sys, rsqldb_storage.store; assert not {'polars', 'pyarrow', 'rocksdict'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
