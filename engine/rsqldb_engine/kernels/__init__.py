"""Kernels: loops over flat arrays, written in Python and compiled by Numba.

    @kernel
    def running_sums(values: Integers, sums: Out[Integers]) -> int:
        total = 0
        for row in range(len(values)):
            total += values[row]
            sums[row] = total
        return total

A kernel stands in the module that uses it, and may call `@subroutine` functions and those of `kernels.intrinsics`.

- Its annotations are its one signature: `int`, `float`, `bool`, numpy scalars, tuples of those, and contiguous arrays
  of one dimension. An array is read-only unless it is marked `Out`.
- It cannot allocate. The caller passes the arrays for the results.
- It runs without the interpreter's lock, and checks no bounds unless NUMBA_BOUNDSCHECK=1 is set.
- Integers wrap around. Never mix `np.uint64` with `int` in one operation, as Numba makes that a float.

Numba is imported at the first call of any kernel. A kernel is compiled at its own first call, and cached on disk.
`python -m rsqldb_engine.kernels` compiles them all.
"""

from rsqldb_engine.kernels.jit import Out, kernel, subroutine

__all__ = ["Out", "kernel", "subroutine"]
