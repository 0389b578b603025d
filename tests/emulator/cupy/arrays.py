"""Device arrays: NumPy arrays inside, but never mistaken for them."""

import ctypes
import functools
import operator
import weakref
from typing import ClassVar

import numpy as np

from cupy.cuda import CUDARuntimeError, Device, get_current_stream

_GUARD = 512  # bytes on each side, and the alignment
_DESCRIPTIONS = {"shape", "dtype", "strides", "size", "ndim", "itemsize", "nbytes", "flags"}
_VIEWS = {"view", "reshape", "ravel", "transpose", "swapaxes", "squeeze"}
_MOVES = {"getitem", "setitem", "astype", "copy", "fill", "ascontiguousarray", "full", "zeros_like", *_VIEWS}


class Allocation:
    """Bytes that start as all ones, between guards."""

    by_address: ClassVar = weakref.WeakValueDictionary()

    def __init__(self, size):
        self.buffer = np.full(size + 3 * _GUARD, 0xFF, np.uint8)
        start = _GUARD + -self.buffer.ctypes.data % _GUARD
        self.bytes = self.buffer[start : start + size]
        self._guards = self.buffer[:start], self.buffer[start + size :]
        self.address = self.buffer.ctypes.data + start
        self.by_address[self.address] = self

    def view(self, shape, dtype):
        return self.bytes.view(dtype).reshape(shape)

    def is_overrun(self):
        return any(guard.tobytes().strip(b"\xff") for guard in self._guards)


def submit(work, arrays):
    """Queue work on the current stream. As on a GPU, a captured step keeps addresses, not their arrays."""
    addresses = [array.allocation.address for array in arrays]

    def checked_work():
        allocations = [Allocation.by_address.get(address) for address in addresses]
        if None in allocations:
            raise CUDARuntimeError("a captured step uses an array that has been freed")
        work()
        if any(allocation.is_overrun() for allocation in allocations):
            raise CUDARuntimeError(f"{work.__name__} wrote outside an allocation")

    get_current_stream().submit(checked_work)


class Pointer:
    device_id = 0

    def __init__(self, array):
        self._array = array
        self.ptr = array.host.ctypes.data

    def memset_async(self, value, size):
        address = self.ptr
        submit(lambda: ctypes.memset(address, value, size), [self._array])

    def copy_from_host_async(self, address, size):
        get_current_stream().refuse_in_capture("a copy from the host")
        ctypes.memmove(self.ptr, address, size)


class ndarray:
    device = Device()
    __array_ufunc__ = None

    def __init__(self, shape, dtype, allocation):
        self.host, self.allocation = allocation.view(shape, dtype), allocation

    @classmethod
    def over(cls, host, allocation):
        array = cls.__new__(cls)
        array.host, array.allocation = host, allocation
        return array

    def __getattr__(self, name):
        if name in _DESCRIPTIONS:
            return getattr(self.host, name)
        if name.startswith("_") or name in ("ctypes", "array"):
            raise AttributeError(name)
        member = getattr(np.ndarray, name)
        if callable(member):
            return functools.partial(compute, member, self)
        return ndarray.over(getattr(self.host, name), self.allocation)

    @property
    def data(self):
        return Pointer(self)

    def get(self, out=None):
        get_current_stream().refuse_in_capture("a copy to the host")
        if out is None:
            return self.host.copy()
        assert (out.shape, out.dtype) == (self.shape, self.dtype)
        out[...] = self.host
        return out

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        key = tuple(asarray(part) if isinstance(part, np.ndarray) else part for part in key)
        return compute(operator.getitem, self, key if any(part is ... for part in key) else (*key, ...))

    def __setitem__(self, key, value):
        compute(operator.setitem, self, asarray(key) if isinstance(key, np.ndarray) else key, value)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __len__(self):
        return len(self.host)

    def __float__(self):
        return float(self.item())

    def __int__(self):
        return int(self.item())

    def __bool__(self):
        return bool(self.item())

    def __repr__(self):
        return f"device {self.host!r}"

    def __dlpack__(self, **options):
        return self

    def __dlpack_device__(self):
        return 2, 0


def _operator(name):
    return lambda *operands: compute(getattr(np.ndarray, name), *operands)


_BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or"]
for _name in [*(side + name for name in _BINARY for side in ("", "r", "i")), "neg", "abs", "invert"]:
    setattr(ndarray, f"__{_name}__", _operator(f"__{_name}__"))
for _name in ["eq", "ne", "lt", "le", "gt", "ge"]:
    setattr(ndarray, f"__{_name}__", _operator(f"__{_name}__"))


def compute(function, *args, **kwargs):
    """Apply a NumPy function to device arrays. Only taking a view is allowed in a capture."""
    name, inputs = function.__name__, []

    def unwrap(value):
        if isinstance(value, np.ndarray):
            raise TypeError(f"{name} was given a NumPy array among device arrays")
        if isinstance(value, list | tuple):
            return type(value)(map(unwrap, value))
        if not isinstance(value, ndarray):
            return value
        if value.dtype.name == "bfloat16" and name not in _MOVES:
            raise TypeError(f"{name} on a bfloat16 array: convert it first")
        inputs.append(value)
        return value.host

    with np.errstate(all="ignore"):
        result = function(*unwrap(args), **{key: unwrap(value) for key, value in kwargs.items()})
    if isinstance(result, np.ndarray) and inputs and result.base is inputs[0].allocation.buffer:
        if name not in _MOVES:
            get_current_stream().refuse_in_capture(f"the CuPy expression {name}")
        return ndarray.over(result, inputs[0].allocation)
    get_current_stream().refuse_in_capture(f"the CuPy expression {name}")
    return asarray(result) if isinstance(result, np.ndarray | np.generic) else result


def empty(shape, dtype=float):
    allocation = Allocation(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    return ndarray(shape, dtype, allocation)


def zeros(shape, dtype=float):
    array = empty(shape, dtype)
    array.data.memset_async(0, array.nbytes)
    return array


def asarray(data, dtype=None):
    data = getattr(data, "array", data)
    if isinstance(data, ndarray):
        return data.astype(dtype or data.dtype, copy=False)
    get_current_stream().refuse_in_capture("a copy from the host")
    host = np.asarray(data, dtype)
    array = empty(host.shape, host.dtype)
    array.host[...] = host
    return array


def asnumpy(array):
    return array.get() if isinstance(array, ndarray) else np.asarray(array)


def from_dlpack(tensor):
    return tensor.__dlpack__()
