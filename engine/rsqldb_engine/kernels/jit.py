"""The decorators that turn an annotated function into machine code when it is first needed."""

import hashlib
import inspect
import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property, update_wrapper
from importlib import import_module
from pathlib import Path
from pickle import UnpicklingError
from types import CodeType, FunctionType
from typing import Annotated, Any, TypeAlias, TypeVar, cast, get_args, get_origin, get_type_hints

import numpy as np

_T = TypeVar("_T")
_F = TypeVar("_F", bound=Callable[..., Any])

Out: TypeAlias = Annotated[_T, "written"]
"""Marks an array that the function writes to."""

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
"""Without Numba's runtime, passing an array counts no references, and nothing can be allocated."""

_loading = threading.RLock()


def kernel(function: _F) -> _F:
    """A compiled function that Python calls."""
    return cast(_F, Kernel(function))


def subroutine(function: _F) -> _F:
    """A compiled function that only compiled code calls. It is inlined, so a large one should have few callers."""
    return cast(_F, _Subroutine(function))


def import_numba() -> None:
    """For whoever may call a kernel from an exit handler. If Numba is first imported there, its own never run."""
    import_module("numba")


def checks_bounds() -> bool:
    return os.environ.get("NUMBA_BOUNDSCHECK", "0") != "0"


class Compiled:
    """A function for Numba, which is not imported until the function is needed."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        update_wrapper(cast(Any, self), function)

    def __reduce__(self) -> str:
        return self.function.__qualname__

    def signature(self) -> Any:
        hints = get_type_hints(self.function, include_extras=True)
        return _numba_type(hints["return"])(
            *(_numba_type(hints[name]) for name in inspect.signature(self.function).parameters)
        )

    @cached_property
    def fingerprint(self) -> bytes:
        """A hash of all that the machine code depends on.

        Numba's cache looks at the function's own file alone. It would miss a change to a subroutine or a constant of
        another file, as after an upgrade.
        """
        digest = hashlib.sha256(_file_hash(__file__) + _file_hash(self.function.__code__.co_filename))
        for name in sorted(_names_in(self.function.__code__)):
            match self.function.__globals__.get(name):
                case Compiled() as callee:
                    digest.update(callee.fingerprint)
                case np.ndarray() as table:
                    digest.update(table.tobytes())
                case int() | float() | tuple() | np.generic() as constant:
                    digest.update(repr(constant).encode())
                case type() as enumeration if issubclass(enumeration, int):
                    digest.update(repr(getattr(enumeration, "__members__", None)).encode())
        return digest.digest()


class _Subroutine(Compiled):
    @cached_property
    def _numba_type_(self) -> Any:
        """Numba asks for this when it compiles a caller."""
        import numba

        options: dict[str, Any] = {**_OPTIONS, "forceinline": True, "no_cpython_wrapper": True}
        self._dispatcher = numba.njit(self.signature(), **options)(self.function)  # Its type refers to it weakly.
        return numba.typeof(self._dispatcher)  # type: ignore[no-untyped-call]


class Kernel(Compiled):
    _dispatcher: Callable[..., Any] | None = None

    def __call__(self, *arguments: Any) -> Any:
        return (self._dispatcher or self.load())(*arguments)

    def load(self) -> Callable[..., Any]:
        """Read the machine code from the cache, or compile it."""
        with _loading:
            if self._dispatcher is None:
                self._dispatcher = self._compile()
            return self._dispatcher

    def _compile(self) -> Callable[..., Any]:
        import numba
        from numba.core import event

        class Announcer(event.Listener):
            def on_start(self, event: Any) -> None:
                _announce_compiling(is_cached=dispatcher.stats.cache_path is not None)

            def on_end(self, event: Any) -> None:
                pass

        # The cache's files are named after the function, so the name tells its versions apart.
        renamed = FunctionType(self.function.__code__, self.function.__globals__)
        renamed.__qualname__ += f"_{self.fingerprint.hex()[:12]}{'_checked' * checks_bounds()}"
        options: dict[str, Any] = _OPTIONS
        dispatcher: Any = numba.njit(**options)(renamed)
        # Numba tries NUMBA_CACHE_DIR, the package's folder and the user's cache folder. It raises if none is writable.
        with suppress(RuntimeError):
            dispatcher.enable_caching()
        with event.install_listener("numba:compile", Announcer()):
            try:
                _compile(dispatcher, self.signature())
            except (EOFError, UnpicklingError):  # A power cut has left a file of the cache unfinished.
                dispatcher.recompile()  # It empties the cache.
                _compile(dispatcher, self.signature())
        dispatcher.disable_compile()
        return cast(Callable[..., Any], dispatcher)


def _compile(dispatcher: Any, signature: Any) -> None:
    try:
        dispatcher.compile(signature)
    except OSError:
        if not dispatcher.signatures:  # Otherwise only saving it has failed, as on a full disk.
            raise


@cache
def _announce_compiling(*, is_cached: bool) -> None:
    later = "The code is cached, so later runs do not wait."
    advice = "To keep the code for later runs, set NUMBA_CACHE_DIR to a folder that can be written."
    logging.getLogger("rsqldb.kernels").warning(
        "Compiling for this machine, which takes a few seconds. %s", later if is_cached else advice
    )


def _numba_type(annotation: Any, is_written: bool = False) -> Any:
    import numba

    types: Any = numba.types
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _numba_type(arguments[0], is_written=True)
    if origin is np.ndarray:
        return types.Array(_numba_type(get_args(arguments[1])[0]), 1, "C", readonly=not is_written)
    if origin is tuple:
        return types.Tuple([_numba_type(argument) for argument in arguments])
    if annotation is type(None):
        return types.void
    return numba.from_dtype(np.dtype(annotation))


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


@cache
def _file_hash(path: str) -> bytes:
    return hashlib.sha256(Path(path).read_bytes()).digest()
