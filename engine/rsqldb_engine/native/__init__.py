"""The compiled loops, which an installation has if a C compiler was at hand."""

import ctypes
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_PATH = Path(__file__).with_name("libnative.so")
_TYPES = frozenset(map(np.dtype, (np.uint8, np.int64, np.uint64)))

library = ctypes.CDLL(str(_PATH)) if _PATH.exists() else None


def call(name: str, *arguments: NDArray[Any] | int) -> int:
    """A function of the C files. It runs without the interpreter's lock."""
    assert library is not None
    result: int = getattr(library, name)(*map(_as_word, arguments))
    return result


def _as_word(argument: NDArray[Any] | int) -> ctypes.c_void_p | ctypes.c_int64:
    if not isinstance(argument, np.ndarray):
        return ctypes.c_int64(argument)
    assert argument.flags.c_contiguous
    assert argument.dtype in _TYPES
    return ctypes.c_void_p(argument.ctypes.data)
