"""Compiling CPU loops with Numba, and keeping their code between runs.

Numba's own cache looks only at a function's own file, so it keeps old code when a callee or a constant
elsewhere changes, and it fails where nothing can be written. Ours names each file by a digest of all that
went into the code: the files of the functions that it reaches, the constants that they read, the argument
types and the processor. So an entry is never stale, and processes that compile at once do not collide.
"""

import functools
import hashlib
import inspect
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching, compiler, serialize
from numba.core.runtime import rtsys

from cudamatrix.cache import cache_folder

_VERSIONS = sys.version, numba.__version__, llvmlite.__version__, np.__version__
_LIBRARIES = {"llvmlite", "numba", "numpy", *sys.stdlib_module_names}  # their versions stand for their files


def jit(**options: Any) -> Any:
    """A decorator like `numba.njit`. The function releases the GIL, and its code is kept between runs."""

    def decorate(function: FunctionType) -> Callable[..., Any]:
        compiled = numba.njit(nogil=True, **options)(function)
        compiled._cache = _Cache(function, options)
        _digest(function.__code__.co_filename)  # now, while the file is the one that was imported
        return compiled

    return decorate


class _Cache(caching.NullCache):
    """What a Numba dispatcher asks of its cache. An entry that cannot be read or written costs only time."""

    def __init__(self, function: FunctionType, options: dict[str, Any]) -> None:
        self._function, self._options = function, options

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's own cache loads the whole compiler, which is slow. Only code that hashes strings needs that.
        rtsys.initialize(context)
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            if path := self._path(signature, context.codegen()):
                return compiler.CompileResult._rebuild(context, *pickle.loads(path.read_bytes()))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if not result.library.has_dynamic_globals and (path := self._path(signature, result.codegen)):
            partial = path.with_name(uuid.uuid4().hex)
            with suppress(OSError):
                try:
                    partial.write_bytes(serialize.dumps(result._reduce()))
                    partial.replace(path)
                finally:
                    partial.unlink(missing_ok=True)

    def _path(self, signature: Any, codegen: Any) -> Path | None:
        function, arguments = self._function, [*map(_type_name, getattr(signature, "args", signature))]
        settings = numba.config.BOUNDSCHECK, int(numba.config.OPT), sorted(self._options.items(), key=str)
        key = _VERSIONS, codegen.magic_tuple(), _text(settings), arguments, [*_inputs(function, set())]
        name = (
            f"{function.__module__}.{function.__name__}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}"
        )
        return (folder := code_folder()) and folder / name


@functools.cache
def code_folder() -> Path | None:
    return cache_folder("NUMBA_CACHE_DIR", "numba")


def _inputs(value: Any, seen: set[int], names: tuple[str, ...] = ()) -> Iterator[str]:
    """Texts that change whenever `value` would compile to other code. names: the attributes in use."""
    options = getattr(value, "targetoptions", None)
    value = inspect.unwrap(value) if callable(value) else value
    if isinstance(value, ModuleType):
        if value.__name__.partition(".")[0] not in _LIBRARIES:
            for index, name in enumerate(names):
                if name in vars(value):
                    yield from _inputs(vars(value)[name], seen, names[:index] + names[index + 1 :])
    elif not isinstance(value, FunctionType | type):
        yield _text(value)
    elif value.__module__.partition(".")[0] not in _LIBRARIES and id(value) not in seen:
        seen.add(id(value))
        yield f"{value.__qualname__} {_text(options)}"
        if isinstance(value, type):
            yield _text(getattr(value, "_fields", None))
            return
        yield f"{value.__code__.co_firstlineno} {_digest(value.__code__.co_filename)}"
        names = tuple(dict.fromkeys(_names(value.__code__)))
        used = [value.__globals__[name] for name in names if name in value.__globals__]
        for item in *used, *(value.__defaults__ or ()), *(c.cell_contents for c in value.__closure__ or ()):
            yield from _inputs(item, seen, names)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _text(value: Any) -> str:
    """A constant, in a form that is the same in every process."""
    if isinstance(value, np.ndarray):
        return f"{value.dtype} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
    if isinstance(value, tuple | list):
        return f"{getattr(value, '_fields', '')}{[*map(_text, value)]}"
    if isinstance(value, set | frozenset | dict):
        return str(sorted(map(_text, value.items() if isinstance(value, dict) else value)))
    return type(value).__name__ if " at 0x" in repr(value) else repr(value)


def _type_name(kind: Any) -> str:
    """Numba's name for a named tuple leaves out its fields."""
    if isinstance(kind, numba.types.BaseTuple):
        return f"{kind}{getattr(kind, 'fields', '')}{[*map(_type_name, kind)]}"
    return str(kind)


@functools.cache
def _digest(file: str) -> str:
    """A function with no file is compiled again by each process."""
    return hashlib.sha256(Path(file).read_bytes()).hexdigest() if os.path.isfile(file) else uuid.uuid4().hex
