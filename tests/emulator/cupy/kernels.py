"""Kernel launches, checked against the kernel's signature and CUDA's limits."""

import ctypes
import itertools
import math
import threading

import emulator_build
import numpy as np

from cupy.arrays import ndarray, submit
from cupy.cuda import CUDARuntimeError, runtime

_ONE_LAUNCH_AT_A_TIME = threading.Lock()
_MAX_GRID, _MAX_BLOCK = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
_MAX_PARAMETER_BYTES = 4096
_KINDS = {"p": "pointer", "i": "integer", "f": "float", "V": "struct"}


class _Entry(ctypes.Structure):
    _fields_ = [
        ("call", ctypes.c_void_p),
        ("signature", ctypes.POINTER(ctypes.c_int)),
        ("max_threads", ctypes.c_long),
    ]


class RawModule:
    def __init__(self, *, code, options):
        self._library = emulator_build.module(code)

    def compile(self):
        pass

    def get_function(self, name):
        return RawKernel(name, _Entry.in_dll(self._library, f"entry_{name}"))


class RawKernel:
    def __init__(self, name, entry):
        self.name, self._entry = name, entry
        self.max_dynamic_shared_size_bytes = 48 << 10
        codes = itertools.takewhile(bool, entry.signature)
        self.signature = [(_KINDS[chr(code & 255)], code >> 8) for code in codes]

    def __call__(self, grid, block, args, shared_mem=0):
        grid, block = (*grid, 1, 1)[:3], (*block, 1, 1)[:3]
        self._check_limits(grid, block, shared_mem)
        if len(args) != len(self.signature):
            raise TypeError(f"{self.name} takes {len(self.signature)} arguments, not {len(args)}")
        values = [self._value(position, arg) for position, arg in enumerate(args)]

        def launch():
            pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
            extents = (ctypes.c_uint * 6)(*grid, *block)
            run = emulator_build.runtime().emulator_launch
            run.restype = ctypes.c_char_p
            with _ONE_LAUNCH_AT_A_TIME:
                failure = run(ctypes.byref(self._entry), extents, pointers, int(shared_mem))
            if failure:
                raise CUDARuntimeError(f"{self.name}: {failure.decode()}")

        launch.__name__ = self.name
        submit(launch, [arg for arg in args if isinstance(arg, ndarray)])

    def _check_limits(self, grid, block, shared_bytes):
        extents = zip(grid + block, _MAX_GRID + _MAX_BLOCK, strict=True)
        if not all(1 <= n <= most for n, most in extents) or math.prod(block) > self._entry.max_threads:
            raise CUDARuntimeError(f"{self.name}: grid {grid} and block {block} are out of range")
        if (
            not shared_bytes
            <= self.max_dynamic_shared_size_bytes
            <= runtime.cudaDevAttrMaxSharedMemoryPerBlockOptin
        ):
            raise CUDARuntimeError(f"{self.name}: {shared_bytes} bytes of shared memory are too many")
        if sum(size for _, size in self.signature) > _MAX_PARAMETER_BYTES:
            raise CUDARuntimeError(f"{self.name}: the parameters exceed {_MAX_PARAMETER_BYTES} bytes")

    def _value(self, position, arg):
        """The argument's bytes. A uint64 may stand for a pointer."""
        expected = self.signature[position]
        if isinstance(arg, ndarray):
            kind, value = "pointer", np.array(arg.data.ptr, np.uint64)
        elif isinstance(arg, np.generic | np.ndarray) and arg.size == 1:
            value = np.array(arg)
            kind = _KINDS.get(value.dtype.kind, "integer")
            kind = "pointer" if value.dtype == np.uint64 and expected[0] == "pointer" else kind
        else:
            raise TypeError(f"{self.name}: argument {position} is an unsupported {type(arg).__name__}")
        if (kind, value.nbytes) != expected:
            raise TypeError(f"{self.name}: argument {position} is {(kind, value.nbytes)}, not {expected}")
        return value
