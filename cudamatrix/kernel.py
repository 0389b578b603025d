"""Compiling `.cu` files at run time, and launching their kernels.

Headers are pasted into the source and defines are put ahead of it, so that the text alone keys CuPy's disk
cache. NVRTC compiles for the card in hand and flushes subnormal floats to zero.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from struct import pack
from typing import Any

import numpy as np

KERNELS = Path(__file__).parent / "kernels"

Define = int | float | str
Extent = int | tuple[int, ...]
Struct = np.ndarray  # of one opaque element

_MAX_COMPILERS = 12
_INCLUDE = re.compile(r'^#include "(.+)".*$', re.MULTILINE)
_C_TYPES = {"float32": "float", "float64": "double", "bfloat16": "bf16", "int32": "int", "int64": "long long"}
_CODES = {int: "i", bool: "i", np.int32: "i", np.int64: "i", float: "f", np.uint64: "Q", type(None): "Q"}
_SCALARS: dict[type, Callable[[Any], Any]] = {
    int: np.int32,
    bool: np.int32,
    float: np.float32,
    type(None): lambda _: np.uint64(0),
}


class Kernel:
    """A `__global__` function. Calling it queues a launch on the current stream, once it is compiled."""

    def __init__(self, get_module: Callable[[], Any], name: str) -> None:
        import cupy

        self._get_module, self._name = get_module, name
        self._current_gpu = cupy.cuda.runtime.getDevice
        self._allowed_shared_bytes: dict[int, int] = {}

    @functools.cached_property
    def _function(self) -> Any:
        return self._get_module().get_function(self._name)

    def __call__(self, grid: Extent, block: Extent, *args: Any, shared_bytes: int = 0) -> None:
        """Launch, unless the grid is empty.

        Python's int and bool are passed as `int`, and float as `float`. NumPy scalars and records are passed
        by value as they are typed, device arrays and `CuMatrix` as pointers, and None as a null pointer.
        """
        grid = grid if isinstance(grid, tuple) else (grid,)
        block = block if isinstance(block, tuple) else (block,)
        if 0 in grid:
            return
        if shared_bytes and shared_bytes > self._allowed_shared_bytes.get(gpu := self._current_gpu(), 0):
            self._function.max_dynamic_shared_size_bytes = self._allowed_shared_bytes[gpu] = shared_bytes
        self._function(grid, block, tuple(map(_argument, args)), shared_mem=shared_bytes)


def _argument(value: Any) -> Any:
    if convert := _SCALARS.get(type(value)):
        return convert(value)
    if isinstance(value, np.void):
        return np.asarray(value)
    value = getattr(value, "array", value)
    if isinstance(value, np.ndarray) and (value.size != 1 or value.dtype.type is not np.void):
        raise TypeError(f"a kernel was given a host array of shape {value.shape}; upload it first")
    return value


def struct(*members: Any) -> Struct:
    """A C struct to pass by value, of int, float, pointers, and other structs that hold pointers.

    A pointer is a device array, a `CuMatrix`, None, or an address as `np.uint64`.
    """
    layout, values = "", []
    for value in members:
        if code := _CODES.get(type(value)):
            value = value or 0
        elif type(value) is np.ndarray:
            code, value = f"0Q{value.nbytes}s", value.tobytes()
        else:
            code, value = "Q", getattr(value, "array", value).data.ptr
        layout += code
        values.append(value)
    packed = pack(layout + "0Q" * ("Q" in layout), *values)
    return np.frombuffer(packed, _opaque(len(packed)))


@functools.cache
def _opaque(size: int) -> np.dtype:
    """A launch takes several times as long for a record whose fields CuPy can see."""
    return np.dtype((np.void, size))


@functools.cache
def load_kernel(path: Path, name: str, **defines: Define) -> Kernel:
    """The `extern "C"` kernel `name` of a `.cu` file, compiled once for each set of `defines`.

    That happens in the background, so kernels that are all loaded before the first is called compile at once.
    """
    return Kernel(_compile(kernel_source(path, **defines)).result, name)


@functools.cache
def _compile(source: str) -> Future[Any]:
    import cupy

    def on(gpu: int) -> Any:
        cupy.cuda.runtime.setDevice(gpu)
        module = cupy.RawModule(code=source, options=nvrtc_options(source))
        module.compile()
        return module

    return _compilers().submit(on, cupy.cuda.runtime.getDevice())


def nvrtc_options(source: str) -> tuple[str, ...]:
    """Warpgroup products need an architecture of their own."""
    return ("--std=c++17", *["-arch=sm_90a"] * ("wgmma" in source))


@functools.cache
def _compilers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_COMPILERS), "nvrtc")


def kernel_source(path: Path, **defines: Define) -> str:
    """The whole text that is compiled. Headers are sought beside the file, then in `cudamatrix/kernels`."""
    values = {name: int(value) if isinstance(value, bool) else value for name, value in defines.items()}
    return "".join(f"#define {name} {values[name]}\n" for name in sorted(values)) + _with_headers(path)


@functools.cache
def _with_headers(path: Path) -> str:
    pasted: set[Path] = set()

    def expand(file: Path) -> str:
        if file in pasted:
            return ""
        pasted.add(file)
        text = file.read_text(encoding="utf-8").replace("#pragma once", "")

        def paste(include: re.Match[str]) -> str:
            beside = file.parent / include[1]
            header = expand(beside if beside.exists() else KERNELS / include[1])
            next_line = text.count("\n", 0, include.end()) + 2
            return f'{header}\n#line {next_line} "{file.name}"'

        return f'#line 1 "{file.name}"\n' + _INCLUDE.sub(paste, text)

    return expand(path)


@functools.cache
def c_type(dtype: Any) -> str:
    """The kernels' name for an element type, to pass as a define."""
    return _C_TYPES[np.dtype(dtype).name]


def vector_width(*arrays: Any, limit: int = 4) -> int:
    """The largest power of two up to `limit` such that every row of each device array is made of whole,
    aligned groups of that many elements: the N with which `load` and `store` may walk them. None is skipped.
    """
    counts = limit
    for item in arrays:
        if item is not None:
            array = getattr(item, "array", item)
            offsets = array.data.ptr
            if not array.flags.c_contiguous:
                for size, stride in zip(array.shape[:-1], array.strides, strict=False):
                    offsets |= stride if size > 1 else 0
            counts |= array.shape[-1] | offsets // array.itemsize
    return counts & -counts


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
