import os
import subprocess
import sys

import numpy as np
import pytest

from rsqldb_engine.kernels import Out, kernel, subroutine
from rsqldb_engine.kernels.intrinsics import (
    bytes_below,
    bytes_equal,
    copy_bytes,
    count_ones,
    leading_zeros,
    multiply_high,
    shift_right,
    trailing_zeros,
    word_at,
)
from rsqldb_storage.common.values import Bytes, Integers


@subroutine
def _halves(word: int) -> tuple[int, int]:
    return shift_right(word, 32), word & 0xFFFFFFFF


@kernel
def _probe(data: Bytes, copy: Out[Bytes], results: Out[Integers]) -> None:
    results[0], results[1] = _halves(word_at(data, 1))
    results[2], results[3] = bytes_equal(data, 2, 5), bytes_below(data, 2, 4)
    results[4], results[5], results[6] = trailing_zeros(40), leading_zeros(40), count_ones(40)
    results[7] = multiply_high(-1, 16)
    copy_bytes(copy, 1, data, 7, 2)


def test_intrinsics_on_a_read_only_array():
    copy, results = np.zeros(4, np.uint8), np.zeros(8, np.int64)
    _probe(np.frombuffer(bytes(range(40)), np.uint8), copy, results)
    assert results.tolist() == [0x08070605, 0x04030201, 0b1000, 0b11, 3, 58, 2, 15]
    assert copy.tolist() == [0, 7, 8, 0]


def test_another_type_is_refused_and_not_compiled():
    with pytest.raises(TypeError, match="No matching definition"):
        _probe(np.zeros(40, np.int32), np.zeros(4, np.uint8), np.zeros(8, np.int64))


PROGRAM = """
import sys
import numpy as np
from constants import STEP
from rsqldb_engine.kernels import kernel
from rsqldb_engine.kernels.intrinsics import word_at
from rsqldb_storage.common.values import Bytes

@kernel
def read(data: Bytes, at: int) -> int:
    return word_at(data, at) + STEP

assert "numba" not in sys.modules
print(read(np.zeros(16, np.uint8)[:8], int(sys.argv[1])))
"""


def test_the_cache_serves_until_a_constant_or_the_bounds_check_changes(tmp_path):
    def run(at, **settings):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
        environment |= {"XDG_CACHE_HOME": str(tmp_path / "user"), **settings}
        done = subprocess.run(
            [sys.executable, "-B", tmp_path / "program.py", str(at)], env=environment, capture_output=True, text=True
        )
        return done.stdout.strip(), done.stderr

    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "constants.py").write_text("STEP = 1")
    (tmp_path / "__pycache__").touch()  # As in a read-only package, no folder can be made beside the source.
    result, said = run(0)
    assert (result, said.startswith("Compiling for this machine")) == ("1", True)
    assert list((tmp_path / "user").rglob("*.nbc"))
    assert run(0) == ("1", "")
    for suffix in ("nbc", "nbi"):
        next((tmp_path / "user").rglob(f"*.{suffix}")).write_bytes(b"")
        assert run(0)[0] == "1"
    assert run(0) == ("1", "")
    (tmp_path / "constants.py").write_text("STEP = 2")
    assert run(0)[0] == "2"
    assert "IndexError" in run(1, NUMBA_BOUNDSCHECK="1")[1]
    result, said = run(0, XDG_CACHE_HOME=str(tmp_path / "__pycache__"))
    assert (result, "set NUMBA_CACHE_DIR" in said) == ("2", True)
